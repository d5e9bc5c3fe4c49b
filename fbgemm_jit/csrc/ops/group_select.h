// Selects rows from each tensor of a list. ops/index_select.py has the message.
#pragma once

#include "ops/row_copy.h"
#include "ops/segments.h"
#include "ops/upload.h"

namespace fj::ops {

struct Member {
  int64_t number, first_row;  // among the rows of all results
  Integers indices;
  Transfer rows;

  FJ_INLINE Problem check(int64_t i) const {
    const bool fits = uint64_t(indices[i]) < uint64_t(rows.source_rows);
    return fits ? Problem{} : Problem{1, {number, i, indices[i], rows.source_rows}};
  }
};

// An array of `count` words for each field, since Python lists those quickest.
struct Members {
  enum Field {
    kFirstRow,
    kIndices,
    kIndexBytes,
    kSource,
    kRows,
    kTarget,
    kCount,
    kRowBytes,
    kFields
  };
  int64_t count;
  const int64_t* words;

  FJ_INLINE int64_t get(Field field, int64_t m) const { return words[field * count + m]; }

  FJ_INLINE Member operator[](int64_t m) const {
    const auto address = [&](Field field) { return reinterpret_cast<char*>(get(field, m)); };
    return {
        m,
        get(kFirstRow, m),
        {address(kIndices), get(kIndexBytes, m) == 8},
        {address(kSource), get(kRows, m), address(kTarget), get(kCount, m), get(kRowBytes, m), 0}};
  }
};

// For `map`.
struct CheckMember {
  int64_t count;
  Member member;

  FJ_INLINE int64_t work() const { return count; }
  FJ_INLINE Problem operator()(int64_t i) const { return member.check(i); }
};

// For `map`, on a GPU. An item is one lane of a row of a result.
struct CopyMemberRows {
  int64_t count, lane_bits;
  Members members;

  FJ_INLINE Problem operator()(int64_t item) const {
    const int64_t lanes = 1 << lane_bits, lane = item & (lanes - 1), row = item >> lane_bits;
    const auto has_begun = [&](int64_t m) { return members.get(Members::kFirstRow, m) <= row; };
    const Member member = members[last_where(members.count, has_begun)];
    const int64_t i = row - member.first_row, bytes = member.rows.row_bytes;
    const Problem problem = member.check(i);
    const auto* source = reinterpret_cast<const uint8_t*>(member.rows.source);
    uint8_t* const to = reinterpret_cast<uint8_t*>(member.rows.target) + i * bytes;
    if (!problem.check) copy_row(to, source + member.indices[i] * bytes, bytes, lane, lanes);
    for (int64_t at = lane; problem.check && at < bytes; at += lanes) to[at] = 0;
    return problem;
  }
};

struct SelectFromGroup {
  Members members;   // in the host's memory
  int64_t* scratch;  // a GPU's, for a copy of them

  template <class Steps>
  void operator()(Steps& steps) const {
#ifdef __CUDACC__
    int64_t rows = 0, bytes = 0, lane_bits = 1;
    for (int64_t m = 0; m < members.count; ++m) {
      const Transfer each = members[m].rows;
      rows += each.target_rows, bytes += each.target_rows * each.row_bytes;
    }
    while (lane_bits < 5 && (rows * int64_t(sizeof(RowPiece)) << lane_bits) < bytes) ++lane_bits;
    Upload{Members::kFields * members.count, members.words, {scratch, true}}(steps);
    steps.map(CopyMemberRows{rows << lane_bits, lane_bits, {members.count, scratch}});
#else
    for (int64_t m = 0; m < members.count; ++m) {
      const Member member = members[m];
      const int64_t count = member.rows.target_rows;
      steps.map(CheckMember{count, member});
      steps.gather(ChosenRows{count, member.indices}, member.rows);
    }
#endif
  }
};

}  // namespace fj::ops
