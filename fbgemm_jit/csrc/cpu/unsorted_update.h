// The backward pass for one table, in the batch's order. Each gradient is read once. A row that is
// used once is updated there and then, and one that recurs gets a sum, or is left for a sort. The
// additions come in the same order as after a sort, so the bits are the same.
#pragma once

#include "cpu/journal.h"
#include "cpu/occurrence.h"
#include "cpu/repeats.h"
#include "cpu/rule_row.h"

namespace fj::cpu {

template <class Config>
class UnsortedUpdate {
  using Step = typename Config::Rule::Step;
  using Gradient = const typename Config::Output::Stored;
  using Use = Repeats::Use;
  using Record = Occurrence<kIsScaled<Config>>;
  using Width = typename Config::Width;
  // Whether the rows that are used once can all take their bag's gradient as it is.
  static constexpr bool kSharesGradient = !kIsScaled<Config> && !Config::Weights::kIsScaled;
  // The sums and the filter have to stay in a cache.
  static constexpr int64_t kSumBytes = 4 << 20, kFilterWords = 1 << 17;

 public:
  static bool suits(const Storage& storage, const Feature& table, int64_t ids, int64_t items) {
    if (Config::Rule::kPerOccurrence) return false;
    if (Repeats::is_dense(table.rows, ids)) return table.rows <= most_slots(table, ids);
    // A short list sorts in the first-level cache, and with an id to a bag no gradient is shared.
    const bool shares = ids >= 2 * items;
    if (Config::kSparse || (ids <= 4096 && !shares)) return false;
    // In a file or a very large table, sorted rows share the work of translating their addresses.
    const int64_t bytes = table.rows * table.row_stride * sizeof(typename Config::Weights::Stored);
    if (bytes > 1 << 29 && ids > bytes >> 18) return false;
    if (JournalWriter<Config>::journal_of(storage, table)) return false;
    // With uniform ids, either the sums are few, or the sort is left with a small part of the ids.
    const int64_t slots_if_uniform = lesser(ids * ids / (2 * table.rows), ids / 2);
    return (slots_if_uniform * sum_bytes(table) <= kSumBytes / 2 ||
            (shares && 2 * ids <= table.rows)) &&
           Repeats::filter_words(table.rows, ids) <= kFilterWords;
  }

  UnsortedUpdate(const Feature& table, int64_t ids, int64_t items, Arena& arena)
      : uses_(table.rows, ids, most_slots(table, ids), arena),
        // A sort may have to copy every item's gradient, however few ids it is left with.
        cheap_slots_(greater(kSumBytes / 4 / sum_bytes(table), items / 4)) {
    const int64_t slots = most_slots(table, ids), stride = vectors(table);
    buffers_ = arena.take<Floats>(2 * stride);
    terms_ = arena.take<uint32_t>(slots);
    latest_ = arena.take<Floats>(slots * stride);
    earlier_ = arena.take<Floats>(ids > kPiece ? slots * stride : 0);
  }

  // `lead` is the table's first feature. If too many rows recur for each to have a sum, their uses
  // are listed in `left` instead. Gives the number of those.
  int64_t run(const Call& call, int64_t lead, const Step& step, int64_t first_slot, Record* left) {
    uses_.find(call.batch, lead, cheap_slots_);
    return update_rows(call, lead, step, first_slot, left) - left;
  }

 private:
  static FJ_INLINE int64_t vectors(const Feature& table) { return Width::vectors(table.dim); }
  static int64_t sum_bytes(const Feature& table) { return vectors(table) * sizeof(Floats); }
  static int64_t most_slots(const Feature& table, int64_t ids) {
    return lesser(lesser(table.rows, ids), kSumBytes / sum_bytes(table));
  }

  __attribute__((noinline, cold)) static void end_piece(Floats* latest, Floats* earlier,
                                                        int64_t vectors, bool is_first) {
    for (int64_t v = 0; v < vectors; ++v) {
      earlier[v] = is_first ? latest[v] : earlier[v] + latest[v];
      latest[v] = Floats{};
    }
  }

  __attribute__((flatten, noinline)) Record* update_rows(const Call& call, int64_t lead,
                                                         const Step step, int64_t first_slot,
                                                         Record* left) const {
    // Local copies, which no store to a row can alias.
    const Batch batch = call.batch;
    const Storage storage = call.storage;
    const Feature table = copy_feature<Width>(batch.features[lead]);
    const Repeats uses = uses_;
    Floats *const latest = latest_, *const earlier = earlier_;
    uint32_t* const terms = terms_;

    const Items<Config::kPooling> items{batch};
    const int64_t stride = vectors(table), distance = prefetch_distance(table.dim * sizeof(float));
    const float bound = storage.max_gradient();
    const uint64_t noise_key = table_noise_key(*storage.seed, *storage.step, table.table);
    JournalWriter<Config> journal(storage, table, uses.single_count + uses.slot_count);
    const auto update_row = [&](int64_t row, Floats* total, int64_t near, int64_t far) {
      if (!Config::kSparse) {
        // A rule is too long for the processor to reach the next row's loads by itself.
        prefetch_rule_row<Config, Level::second, true>({storage, table, far});
        prefetch_rule_row<Config, Level::first>({storage, table, near});
      }
      journal.save({storage, table, row});
      const uint32_t row_key = row_noise_key(noise_key, uint32_t(row), 0);
      use_gradient<Config>(call, step, {storage, table, row}, far, total, row_key,
                           first_slot + row);
    };

    prefetch_first_rows<Config>(storage, table, lesser(distance, uses.single_count),
                                [&](int64_t i) { return uses.singles[i].target; });
    memset(latest, 0, uses.slot_count * stride * sizeof(Floats));
    memset(terms, 0, uses.slot_count * sizeof(uint32_t));
    const Use *single = uses.singles, *repeat = uses.repeats;
    uint32_t item_in_table = 0;
    for (int64_t f = lead; f >= 0; f = batch.features[f].next) {
      const int64_t first = items.first_of(f), end = items.first_of(f + 1);
      if (first == end) continue;
      const Block<Gradient> gradients = items.template block<Gradient>(call.matrix, f, first);
      const int64_t ids = items.first_id(end) - items.first_id(first);
      const int64_t items_ahead = 2 + distance * (end - first) / greater(ids, end - first);
      for (int64_t item = first; item < end; ++item, ++item_in_table) {
        Gradient* const from = items.row(call.matrix, f, gradients, item);
        prefetch_row<typename Config::Output, Width>(
            uintptr_t(from) + items_ahead * gradients.stride * sizeof(Gradient), table.dim);
        Floats in_registers[2][Width::kVectors];
        Floats* const gradient = Width::kMost ? in_registers[0] : buffers_;
        Floats* const total = Width::kMost ? in_registers[1] : buffers_ + stride;
        for_each_slice<Width>(table.dim, [&](Slice at) {
          Floats value = load<typename Config::Output>(from + at.column, at.count);
          if (bound < kInfinity) value = rule_math::clip(value, spread(bound));
          gradient[at.vector] = kSharesGradient ? value + 0.0f : value;  // as a sum would be
        });
        const int64_t stop = items.first_id(item + 1);
        const float share = items.share(batch.features[f], items.length(item));
        const auto scale_of = [&](int64_t position) {
          const float weight = Config::kWeighted ? batch.sample_weights[position] : 1;
          return rule_math::weight_of_clipped(weight, bound) * share;
        };
        const auto add = [&](int64_t position, Floats* to, bool is_first) {
          const Floats scale = spread(scale_of(position));
          for_each_slice<Width>(table.dim, [&](Slice at) {
            const int64_t v = at.vector;
            const Floats sum = is_first ? Floats{} : to[v];
            to[v] = kIsScaled<Config> ? multiply_add(scale, gradient[v], sum) : sum + gradient[v];
          });
        };
        const auto add_to_slot = [&](int64_t position, int64_t slot, uint64_t later_slot) {
          const int64_t bytes = stride * sizeof(Floats), at = slot * stride;
          prefetch<Level::first>(uintptr_t(latest) + later_slot * bytes, bytes);
          const uint32_t before = terms[slot]++;
          if (__builtin_expect(before >= kPiece && before % kPiece == 0, false)) {
            end_piece(latest + at, earlier + at, stride, before == kPiece);
          }
          add(position, latest + at, false);
        };
        if (uses.is_dense()) {
          for (int64_t p = items.first_id(item); p < stop; ++p) {
            const uint64_t row = batch.ids[p],
                           later = batch.ids[lesser(p + 16, batch.id_count - 1)];
            if (row < uint64_t(table.rows)) add_to_slot(p, row, later);
          }
          continue;
        }
        for (; !uses.slot_count && repeat->position < stop; ++repeat, ++left) {
          left->row = uint32_t(batch.ids[repeat->position]), left->item = item_in_table;
          if constexpr (kIsScaled<Config>) left->scale = scale_of(repeat->position);
        }
        for (; repeat->position < stop; ++repeat) {
          add_to_slot(repeat->position, repeat->target, repeat[16].target);
        }
        for (; !Config::kSparse && single->position < stop; ++single) {
          if (!kSharesGradient) add(single->position, total, true);
          update_row(single->target, kSharesGradient ? gradient : total, single[2].target,
                     single[distance].target);
        }
      }
    }

    prefetch_first_rows<Config>(storage, table, lesser(distance, uses.slot_count),
                                [&](int64_t slot) { return uses.row_of(slot); });
    for (int64_t slot = 0; slot < uses.slot_count; ++slot) {
      if (!terms[slot]) continue;
      Floats* const total = latest + slot * stride;
      for (int64_t v = 0; terms[slot] > kPiece && v < stride; ++v) {
        total[v] += earlier[slot * stride + v];
      }
      const auto ahead = [&](int64_t by) {
        return uses.row_of(lesser(slot + by, uses.slot_count - 1));
      };
      update_row(uses.row_of(slot), total, ahead(2), ahead(distance));
    }
    return left;
  }

  Repeats uses_;
  int64_t cheap_slots_;
  // Each slot has the sum of its latest piece, and of its earlier ones if it has any.
  Floats *latest_, *earlier_, *buffers_;
  uint32_t* terms_;
};

}  // namespace fj::cpu
