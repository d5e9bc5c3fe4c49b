// Pooled lookups in tables of one column. ops/tbe/unary.py has the messages.
#pragma once

#include "ops/checks.h"
#include "ops/elements.h"

namespace fj::ops {

enum UnaryCheck { kNotInTable = kOwnChecks };

struct UnaryTables {
  int64_t tasks, rows, tables, batch, ids;
  Integers first_rows, offsets, indices;
  const void* weight;
  void* result;
};

// For `map`, over the result. Neighbours read the same table of the same task.
template <class Element, class Sum>
struct SumUnary : UnaryTables {
  int64_t count;

  FJ_INLINE int64_t work() const { return 8 * (count + tasks * ids); }

  FJ_INLINE static Span within(Integers bounds, int64_t i, int64_t most) {
    const int64_t first = lesser(greater(bounds[i], 0), most);
    return {first, lesser(greater(bounds[i + 1], first), most)};
  }

  FJ_INLINE Problem operator()(int64_t i) const {
    const int64_t task = i / (tables * batch), bag = i % (tables * batch), t = bag / batch;
    const Span table = within(first_rows, t, rows), bounds = within(offsets, bag, ids);
    const Element* column = static_cast<const Element*>(weight) + task * rows + table.first;
    const int64_t size = table.end - table.first;
    Problem problem{};
    Sum sum = 0;
    for (int64_t p = bounds.first; p < bounds.end; ++p) {
      const int64_t index = indices[p];
      if (uint64_t(index) >= uint64_t(size)) {
        problem = {kNotInTable, {p, index, t, size}};
        break;
      }
      sum += Sum(column[index]);
    }
    static_cast<Element*>(result)[(task * batch + bag % batch) * tables + t] = Element(sum);
    return problem;
  }
};

struct LookUpUnary {
  UnaryTables all;
  int64_t kind;

  template <class Steps>
  void operator()(Steps& steps) const {
    const int64_t bags = all.tables * all.batch;
    steps.map(CheckOffsets{bags + 1, all.offsets, all.ids, nullptr});
    with_real(kind, [&](auto element) {
      using Element = decltype(element);
      if constexpr (sizeof element == 8) {
        steps.map(SumUnary<Element, double>{all, all.tasks * bags});
      } else {
        steps.map(SumUnary<Element, float>{all, all.tasks * bags});
      }
    });
  }
};

}  // namespace fj::ops
