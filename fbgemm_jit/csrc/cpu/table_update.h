// The backward pass for one table: list its ids, sort them by row, and update each row once. A
// thread that has a table to itself sorts only the ids that unsorted_update.h leaves.
#pragma once

#include "cpu/batch.h"
#include "cpu/journal.h"
#include "cpu/occurrence.h"
#include "cpu/radix_sort.h"
#include "cpu/rule_row.h"
#include "cpu/unsorted_update.h"

namespace fj::cpu {

template <class Config>
class TableUpdate {
  using Rule = typename Config::Rule;
  using Gradient = const typename Config::Output::Stored;
  using Width = typename Config::Width;
  static constexpr bool kScaled = kIsScaled<Config>;
  using Unsorted = UnsortedUpdate<Config>;
  using Record = Occurrence<kScaled>;

 public:
  // `lead` is the table's first feature.
  TableUpdate(const Call& call, int64_t lead) : call_(call), items_{call.batch}, lead_(lead) {
    for (int64_t f = lead; f >= 0; f = call.batch.features[f].next) {
      const int64_t begin = items_.first_of(f), end = items_.first_of(f + 1);
      item_count_ += end - begin;
      id_count_ += items_.first_id(end) - items_.first_id(begin);
    }
  }

  int64_t id_count() const { return id_count_; }
  int64_t work() const { return id_count_ * (table().dim + 16); }

  int64_t scratch_bytes(int64_t workers) const {
    Arena sorted;
    sorted.take<Record>(id_count_);
    Arena unsorted = sorted;
    lay_out(workers, sorted);
    if (may_skip_sort(workers)) Unsorted(table(), id_count_, item_count_, unsorted);
    return greater(sorted.used, unsorted.used);
  }

  // A sparse gradient's rows go to the result from `first_slot` on.
  void run(const typename Rule::Step& step, const Team& team, char* scratch,
           int64_t first_slot) const {
    Arena arena{scratch};
    Record* records = arena.take<Record>(id_count_);
    int64_t count = id_count_;
    if (Arena rest = arena; may_skip_sort(team.size)) {
      count = Unsorted(table(), id_count_, item_count_, rest)
                  .run(call_, lead_, step, first_slot, records);
      if (!count) return;
    } else {
      list_occurrences(team, records);
    }
    const Scratch parts = lay_out(team.size, arena);
    Record* spare = parts.spare;
    // A skipped id is listed as the row past the last.
    const uint32_t largest_row = table().rows - !call_.batch.skip_bad_ids;
    radix_sort(records, spare, count, largest_row, team, parts.counters);
    const int64_t valid = first_at_least(records, count, table().rows);
    const int64_t copied = copied_floats(count);
    const Block<const float> gradients =
        table_gradient(team, copied ? parts.gradient_copy : nullptr);
    // A small copy is still in the cache, so prefetching it would only cost.
    const bool is_cached = copied && copied <= 1 << 16;
    if (!Rule::kPerOccurrence) sum_pieces(team, records, valid, gradients, parts.piece_sums);
    if constexpr (kSquaresItems) square_items(team, gradients, parts.squares);

    team.split(valid, [&](int64_t begin, int64_t end, int64_t worker) {
      // A row belongs to the task in which its first occurrence lies.
      const auto boundary = [&](int64_t i) {
        return i == 0 ? 0 : first_at_least(records, valid, int64_t(records[i - 1].row) + 1);
      };
      begin = boundary(begin), end = boundary(end);
      if (begin == end) return;
      update_rows(step, records, begin, end, gradients, is_cached, parts.piece_sums, parts.squares,
                  reinterpret_cast<uint32_t*>(spare + begin),
                  parts.row_buffers + worker * row_vectors(), first_slot);
    });
  }

 private:
  struct Scratch {
    Record* spare;
    float* gradient_copy;
    Floats* piece_sums;
    float* squares;
    uint32_t* counters;
    Floats* row_buffers;
  };

  // A row that is used once has its item's norm, which is then found once for all its ids.
  static constexpr bool kSquaresItems = Config::kSquares && !kScaled;

  const Feature& table() const { return call_.batch.features[lead_]; }
  bool may_skip_sort(int64_t workers) const {
    return workers == 1 && Unsorted::suits(call_.storage, table(), id_count_, item_count_);
  }
  int64_t padded_dim() const { return round_up(table().dim, kLanes); }
  // Between rows that different threads write.
  int64_t row_vectors() const {
    return round_up(table().dim * sizeof(float), kCacheLine) / sizeof(Floats);
  }

  // A gradient that is read many times is first copied together: its rows lie a whole output row
  // apart, where they compete for the same cache sets. A wider row takes more uses to repay that.
  // The copy also converts and clips.
  int64_t copied_floats(int64_t uses) const {
    const bool copies = uses >= greater(2, table().dim / 32) * item_count_ || table().next >= 0 ||
                        items_.has_ranks() || sizeof(Gradient) != sizeof(float) ||
                        call_.storage.max_gradient() < kInfinity;
    return copies ? item_count_ * padded_dim() : 0;
  }

  Scratch lay_out(int64_t workers, Arena& arena) const {
    return {arena.take<Record>(id_count_),
            arena.take<float>(copied_floats(id_count_)),
            arena.take<Floats>(divide_up(id_count_, kPiece) * row_vectors()),
            arena.take<float>(kSquaresItems ? item_count_ : 0),
            arena.take<uint32_t>(workers * kSortCounters),
            arena.take<Floats>(workers * row_vectors())};
  }

  static int64_t first_at_least(const Record* sorted, int64_t count, int64_t row) {
    return last_where(count + 1, [&](int64_t i) { return sorted[i - 1].row < row; });
  }

  // Calls visit(f, begin, end, item shift, id shift) on ranges of items, or else of ids. Adding the
  // shifts to an item and to an id's position numbers them within the table.
  template <class Visit>
  void for_each_range(const Team& team, bool of_ids, const Visit& visit) const {
    int64_t items_before = 0, ids_before = 0;
    for (int64_t f = lead_; f >= 0; f = call_.batch.features[f].next) {
      const int64_t first = items_.first_of(f), count = items_.first_of(f + 1) - first;
      const int64_t first_id = items_.first_id(first);
      const int64_t ids = items_.first_id(first + count) - first_id;
      const int64_t start = of_ids ? first_id : first;
      team.split(of_ids ? ids : count, [&](int64_t begin, int64_t end, int64_t) {
        visit(f, start + begin, start + end, items_before - first, ids_before - first_id);
      });
      items_before += count, ids_before += ids;
    }
  }

  void list_occurrences(const Team& team, Record* records) const {
    const auto list = [&](int64_t f, int64_t begin, int64_t end, int64_t item_shift,
                          int64_t id_shift) {
      const Batch batch = call_.batch;
      const Items<Config::kPooling> items{batch};
      const uint64_t rows = table().rows;
      [[maybe_unused]] const float bound = call_.storage.max_gradient();
      Record* record = records + (begin + id_shift);
      for_each_item<Config::kPooling>(
          batch, begin, end, [&](int64_t item, int64_t p, int64_t stop) {
            [[maybe_unused]] const float share = items.share(batch.features[f], items.length(item));
            for (; p < stop; ++p, ++record) {
              const uint64_t id = batch.ids[p];
              record->row = uint32_t(id < rows ? id : rows);
              record->item = uint32_t(item + item_shift);
              if constexpr (kScaled) {
                const float weight = Config::kWeighted ? batch.sample_weights[p] : 1;
                record->scale = rule_math::weight_of_clipped(weight, bound) * share;
              }
            }
          });
    };
    for_each_range(team, true, list);
  }

  // The gradient in fp32, indexed by an occurrence's item.
  Block<const float> table_gradient(const Team& team, float* copy) const {
    if (!copy) {
      const auto block = items_.template block<const float>(call_.matrix, lead_, 0);
      return {block[items_.first_of(lead_)], block.stride, 0};
    }
    for_each_range(
        team, false, [&](int64_t f, int64_t begin, int64_t end, int64_t item_shift, int64_t) {
          const Block<Gradient> block = items_.template block<Gradient>(call_.matrix, f, begin);
          const Floats bound = spread(call_.storage.max_gradient());
          const int64_t dim = Width::kIsExact ? Width::kMost : table().dim, stride = padded_dim();
          for (int64_t item = begin; item < end; ++item) {
            Gradient* from = items_.row(call_.matrix, f, block, item);
            float* to = copy + (item + item_shift) * stride;
            prefetch(uintptr_t(from) + 8 * block.stride * sizeof(Gradient), dim * sizeof(Gradient));
            for_each_slice<Width>(dim, [&](Slice at) {
              const Floats value = load<typename Config::Output>(from + at.column, at.count);
              store<float32>(to + at.column, rule_math::clip(value, bound));
            });
          }
        });
    return {copy, padded_dim(), 0};
  }

  void square_items(const Team& team, const Block<const float>& gradients, float* squares) const {
    team.split(item_count_, [&](int64_t begin, int64_t end, int64_t) {
      for (int64_t item = begin; item < end; ++item) {
        squares[item] = scaled_squares<Config>(call_.storage, table().dim, [&](Slice at) {
          return load<float32>(gradients[item] + at.column, at.count);
        });
      }
    });
  }

  // Adds up in the order of the batch, so the sum does not depend on the threads.
  template <int kMaxVectors>
  static FJ_INLINE void sum_gradients(const Record* begin, const Record* end,
                                      const Record* prefetch_end,
                                      const Block<const float>& gradients, int64_t dim,
                                      Floats* total) {
    for_each_tile<Width, kMaxVectors>(dim, [&](auto tile) {
      constexpr int kVectors = decltype(tile)::kVectors, kNear = 3, kFar = 16;
      Floats sums[kVectors] = {};
      const Record* record = begin;
      do {
        if (prefetch_end - record > kFar) {
          const auto ahead = [&](int by) {
            return uintptr_t(gradients[record[by].item] + tile.column);
          };
          prefetch<Level::second>(ahead(kFar), kVectors * sizeof(Floats));
          prefetch<Level::first>(ahead(kNear), kVectors * sizeof(Floats));
        }
        const float* gradient = gradients[record->item] + tile.column;
        FJ_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Floats value = load<float32>(gradient + v * kLanes, tile.lanes(v));
          if constexpr (kScaled) {
            sums[v] = multiply_add(spread(record->scale), value, sums[v]);
          } else {
            sums[v] += value;
          }
        }
      } while (++record < end);
      FJ_UNROLL
      for (int v = 0; v < kVectors; ++v) total[tile.column / kLanes + v] = sums[v];
    });
  }

  // Sums all pieces of each hot row but its last. A piece has the number of the one multiple of
  // kPiece among its positions.
  void sum_pieces(const Team& team, const Record* records, int64_t count,
                  const Block<const float>& gradients, Floats* sums) const {
    const auto sum_piece = [&](int64_t number, int64_t) __attribute__((flatten)) {
      const int64_t at = number * kPiece, row = records[at].row, half = kPiece / 2;
      if (records[greater(at - half, 0)].row != row &&
          records[lesser(at + half, count - 1)].row != row)
        return;
      const int64_t begin = at - (at - first_at_least(records, count, row)) % kPiece,
                    end = begin + kPiece;
      if (end >= count || records[end].row != row) return;
      sum_gradients<2>(records + begin, records + end, records + end, gradients, table().dim,
                       sums + number * row_vectors());
    };
    team.run(count > kPiece ? divide_up(count, kPiece) : 0, sum_piece);
  }

  // Of the row whose records start at `position`.
  __attribute__((noinline)) const Floats* add_up_pieces(Floats* sums, int64_t position,
                                                        int64_t pieces) const {
    const int64_t stride = row_vectors();
    sums += divide_up(position, kPiece) * stride;
    for (int64_t piece = 1; piece < pieces; ++piece) {
      for (int64_t v = 0; v < padded_dim() / kLanes; ++v) sums[v] += sums[piece * stride + v];
    }
    return sums;
  }

  // Updates the rows of records [first, last). `starts` has room for as many numbers, and one more.
  __attribute__((flatten, noinline)) void update_rows(
      const typename Rule::Step step, const Record* records, int64_t first, int64_t last,
      const Block<const float> gradients, bool is_cached, Floats* piece_sums, const float* squares,
      uint32_t* starts, Floats* row_buffer, int64_t first_slot) const {
    // Local copies, which no store to a row can alias.
    const Storage storage = call_.storage;
    const Feature feature = copy_feature<Width>(table());
    const uint64_t noise_key = Config::kStochasticRounding
                                   ? table_noise_key(*storage.seed, *storage.step, feature.table)
                                   : 0;

    // Knowing where each row's run starts lets us prefetch whole rows ahead, however long the runs.
    int64_t runs = 1;
    starts[0] = uint32_t(first);
    for (int64_t i = first + 1; i < last;) {
      const int64_t stop = lesser(i + 256, last);
      if (records[stop - 1].row == records[i - 1].row) i = stop;  // within a hot row
      for (; i < stop; ++i) {
        starts[runs] = uint32_t(i);
        runs += records[i].row != records[i - 1].row;
      }
    }
    starts[runs] = uint32_t(last);

    const Record* prefetch_end = is_cached ? records : records + last;
    const int64_t distance = prefetch_distance(feature.dim * sizeof(float));
    JournalWriter<Config> journal(storage, feature, runs);
    prefetch_first_rows<Config>(storage, feature, lesser(distance, runs),
                                [&](int64_t run) { return records[starts[run]].row; });
    for (int64_t run = 0; run < runs; ++run) {
      const auto ahead = [&](int64_t by) {
        return RowAddress{storage, feature, records[starts[lesser(run + by, runs - 1)]].row};
      };
      if (!Config::kSparse) {
        // A rule is too long for the processor to reach the next row's loads by itself.
        prefetch_rule_row<Config, Level::second, true>(ahead(distance));
        prefetch_rule_row<Config, Level::first>(ahead(2));
      }
      const Record *begin = records + starts[run], *end = records + starts[run + 1];
      const RowAddress address{storage, feature, begin->row};
      if (kSquaresItems && end - begin == 1) {
        const int64_t slot = slot_of(call_.batch, address, first_slot + starts[run]);
        static_cast<float*>(call_.result)[slot] = squares[begin->item];
        continue;
      }
      journal.save(address);
      const Record* from = begin;
      do {
        const Record* to = Rule::kPerOccurrence ? from + 1 : end;
        Floats in_registers[Width::kVectors];
        Floats* total = Width::kMost ? in_registers : row_buffer;
        const int64_t pieces = uint64_t(to - from - 1) / kPiece;
        sum_gradients<8>(from + pieces * kPiece, to, prefetch_end, gradients, feature.dim, total);
        if (__builtin_expect(pieces, 0)) {
          const Floats* earlier = add_up_pieces(piece_sums, starts[run], pieces);
          for_each_slice<Width>(feature.dim,
                                [&](Slice at) { total[at.vector] += earlier[at.vector]; });
        }
        const uint32_t row_key = row_noise_key(noise_key, begin->row, uint32_t(from - begin));
        use_gradient<Config>(call_, step, address, ahead(distance).row, total, row_key,
                             first_slot + starts[run]);
        from = to;
      } while (from < end);
    }
  }

  const Call& call_;
  const Items<Config::kPooling> items_;
  const int64_t lead_;
  int64_t item_count_ = 0, id_count_ = 0;
};

}  // namespace fj::cpu
