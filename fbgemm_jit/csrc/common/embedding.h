// The arguments of every embedding kernel. embedding/structs.py declares them for Python.
#pragma once

#include "common/cache_entry.h"
#include "common/call.h"

// The template sets this for a module that has tables in host memory, in a cache or in files.
#ifndef FJ_PLACED
#define FJ_PLACED false
#endif

namespace fj {

constexpr bool kPlaced = FJ_PLACED;

enum class Pooling { sum, mean, none, max };

// Whether a later value takes the place of the largest so far. The first of equals stays, and so
// does the first NaN, as in torch.max.
template <class T>
FJ_INLINE auto displaces(T value, T largest) {
  return (value > largest) | ((value != value) & (largest == largest));
}

// The padding of a table that has none, and what a remapping turns padding into.
constexpr int64_t kNoPadding = -1, kRemappedPadding = -2;

constexpr int kMaxStates = 8;

// embedding/faults.py puts it into words.
struct Fault {
  int64_t feature;
  int64_t position;  // in the ids, or in the offsets
  int64_t value;
  int64_t previous;  // the offset before a bad one
  int64_t id_count;
  int64_t bag;  // that a bad offset ends, within its feature
};

struct Feature {
  int64_t table;
  int64_t rows;           // or -1 while its ids are keys, of which any is valid
  int64_t dim;            // 0 leaves the feature to the kernel for another format
  int64_t first_weight;   // of the table, and
  int64_t row_stride;     // between its rows, both in the format's stored type
  int64_t first_element;  // of the table, in per-element states
  int64_t first_row;      // of the table, in per-row states
  int64_t column;         // of the feature, in a pooled output
  int64_t own_column;     // the same, counting only the columns that this kernel reads
  int64_t leads;          // whether this is its table's first feature
  int64_t next;           // its table's next feature, or -1
  int64_t sums;           // whether a kernel for means leaves its bags as sums
  int64_t padding;        // the id that is in no bag, and gets no gradient
  int64_t counts_uses;    // whether a row's gradient is divided by its number of uses
  double max_norm;        // of the rows that are looked up, or infinity
  double norm_type;

  FJ_INLINE bool is_padding(int64_t id) const { return id == padding && padding != kNoPadding; }

  template <class Ids>
  FJ_INLINE int64_t count_unpadded(const Ids& ids, int64_t begin, int64_t end) const {
    int64_t count = end - begin;
    if (padding == kNoPadding) return count;
    for (int64_t p = begin; p < end; ++p) count -= ids[p] == padding;
    return count;
  }
};

// Where a feature's bags for one rank start, and their part of the output, when batch sizes differ.
struct FeatureStart {
  int64_t bag;
  int64_t element;
};

struct Batch {
  const Feature* features;
  int64_t feature_count;
  int64_t total_rows;
  int64_t max_dim;
  int64_t skip_bad_ids;
  Integers ids;
  int64_t id_count;
  Integers offsets;
  int64_t bag_count;
  const float* sample_weights;
  int64_t batch_size;
  const FeatureStart* starts;  // feature_count * ranks + 1 of them, or null
  int64_t ranks;

  FJ_INLINE int64_t first_bag(int64_t f) const {
    return starts ? starts[f * ranks].bag : f * batch_size;
  }

  // Where the gradient of a maximum goes, in a matrix with a row for each id and one for no id.
  FJ_INLINE int64_t winner(uint32_t p, int64_t column) const {
    return int64_t(uint64_t(p) * uint32_t(max_dim)) + column;
  }

  // Every offset lies between its predecessor and the end, the first is 0 and the last is the end.
  FJ_INLINE bool is_bad_offset(int64_t i) const {
    const int64_t offset = offsets[i];
    return (i ? offset < offsets[i - 1] : offset != 0) || uint64_t(offset) > uint64_t(id_count) ||
           (i == bag_count && offset != id_count);
  }
};

// The output of a lookup, or its gradient.
struct Matrix {
  void* data;
  int64_t stride;
};

// A feature's part of a Matrix, for one rank.
template <class T>
struct Block {
  T* data;
  int64_t stride;
  int64_t first_item;

  FJ_INLINE T* operator[](int64_t item) const { return data + (item - first_item) * stride; }
};

// An item is what makes one row of a Block: a bag, or a single id if there is no pooling.
template <Pooling kPooling>
struct Items {
  static constexpr bool kPooled = kPooling != Pooling::none;
  const Batch& batch;

  FJ_INLINE int64_t count() const { return kPooled ? batch.bag_count : batch.id_count; }
  FJ_INLINE int64_t first_id(int64_t item) const { return kPooled ? batch.offsets[item] : item; }

  FJ_INLINE int64_t length(int64_t item) const { return first_id(item + 1) - first_id(item); }

  FJ_INLINE int64_t item_of(int64_t p) const {
    return kPooled ? last_where(count(), [&](int64_t item) { return first_id(item) <= p; }) : p;
  }

  // What each id of a bag counts for.
  static FJ_INLINE float share(const Feature& feature, int64_t length) {
    return kPooling == Pooling::mean && !feature.sums ? 1.0f / float(greater(length, 1)) : 1.0f;
  }

  FJ_INLINE int64_t first_of(int64_t f) const {
    return kPooled ? batch.first_bag(f) : batch.offsets[batch.first_bag(f)];
  }

  FJ_INLINE int64_t feature_of(int64_t item) const {
    return last_where(batch.feature_count, [&](int64_t f) { return first_of(f) <= item; });
  }

  // The one of feature f that has this item.
  template <class T>
  FJ_INLINE Block<T> block(const Matrix& matrix, int64_t f, int64_t item) const {
    T* data = static_cast<T*>(matrix.data);
    if (!kPooled) return {data, matrix.stride, 0};
    if (!batch.starts) return {data + batch.features[f].column, matrix.stride, first_of(f)};
    const FeatureStart* start = start_of_block(f, item);
    return {data + start->element, batch.features[f].dim, start->bag};
  }

  FJ_INLINE bool has_ranks() const { return kPooled && __builtin_expect(batch.ranks > 1, false); }

  // Of any item of feature f, given any of that feature's blocks.
  template <class T>
  FJ_INLINE T* row(const Matrix& matrix, int64_t f, const Block<T>& known, int64_t item) const {
    if (!has_ranks()) return known[item];
    const FeatureStart* start = start_of_block(f, item);
    return static_cast<T*>(matrix.data) + start->element + (item - start->bag) * known.stride;
  }

  FJ_INLINE const FeatureStart* start_of_block(int64_t f, int64_t item) const {
    const FeatureStart* own = batch.starts + f * batch.ranks;
    return own + last_where(batch.ranks, [&](int64_t rank) { return own[rank].bag <= item; });
  }
};

// Where an update saves the rows of a file. embedding/store/journal.py keeps it.
struct Journal {
  char* records;
  int64_t record_bytes;
  int64_t capacity;
  int64_t tag;
  int64_t used;
};

// Where one table lies, if tables are placed. embedding/launcher.py lists these.
struct TableAddresses {
  void* weights;
  float* states[kMaxStates];
  int64_t rows;
  int64_t next_of_rule;  // the tables that share a rule form a ring
  // For a cached table:
  CacheEntry* entries;
  char* slots;
  int64_t slot_bytes;
  // For a file that is not full, a bit for each block of rows that has its values:
  const uint8_t* filled;
  int64_t block_shift;
  // For a file that updates write to:
  Journal* journal;
  // For a table in a file, the size of a row and of each of its states:
  int64_t file_row_bytes[1 + kMaxStates];

  FJ_INLINE bool is_filled(uint64_t row) const {
    const uint64_t block = row >> block_shift;
    return !filled || filled[block / 8] >> block % 8 & 1;
  }
};

struct Storage {
  void* weights;
  const TableAddresses* tables;
  const double* hyperparameters;  // the gradient's bound, then the optimizer's own
  int64_t* step;                  // the number of updates so far
  const int64_t* seed;            // or, for quantized tables, what fp8_bias.h reads
  float* states[kMaxStates];

  FJ_INLINE float max_gradient() const { return float(hyperparameters[0]); }

  // The rule's values for the coming update.
  template <class Rule>
  FJ_INLINE typename Rule::Step prepare() const {
    return Rule::prepare(hyperparameters + 1, double(*step + 1), states);
  }
};

// The one place that knows where a row and its state live.
struct RowAddress {
  const Storage& storage;
  const Feature& feature;
  int64_t row;

  FJ_INLINE int64_t first_element() const { return feature.first_element + row * feature.dim; }

  template <class T>
  FJ_INLINE T* weights() const {
    if (is_cached() && table().entries[row].is_held()) {
      return reinterpret_cast<T*>(table().slots + table().entries[row].slot() * table().slot_bytes);
    }
    return first_weights<T>() + row * feature.row_stride;
  }

  // The same for a prefetch, in integers, since the row is not checked yet.
  template <class T>
  FJ_INLINE uintptr_t likely_weights() const {
    if (is_cached() && uint64_t(row) < uint64_t(feature.rows)) return uintptr_t(weights<T>());
    return uintptr_t(first_weights<T>()) + uintptr_t(row) * feature.row_stride * sizeof(T);
  }

  FJ_INLINE void note_change() const {
    if (is_cached()) table().entries[row].note_change();
  }

  template <class T = float>
  FJ_INLINE T* element_state(int i) const {
    if (kPlaced) return reinterpret_cast<T*>(table().states[i]) + row * feature.dim;
    return reinterpret_cast<T*>(storage.states[i]) + first_element();
  }

  template <class T = float>
  FJ_INLINE T& row_state(int i) const {
    if (kPlaced) return reinterpret_cast<T*>(table().states[i])[row];
    return reinterpret_cast<T*>(storage.states[i])[feature.first_row + row];
  }

  FJ_INLINE const TableAddresses& table() const { return storage.tables[feature.table]; }
  FJ_INLINE bool is_cached() const { return kPlaced && table().entries; }

  template <class T>
  FJ_INLINE T* first_weights() const {
    if (kPlaced) return static_cast<T*>(table().weights);
    return static_cast<T*>(storage.weights) + feature.first_weight;
  }
};

// Calls visit(values, count) on the arrays that hold a per-row state of this pass's rule.
template <class Visit>
FJ_INLINE void for_each_row_state(const Batch& batch, const Storage& storage, int state,
                                  const Visit& visit) {
  if (!kPlaced) return visit(storage.states[state], batch.total_rows);
  int64_t f = 0;
  while (f + 1 < batch.feature_count && !batch.features[f].dim) ++f;
  if (!batch.features[f].dim) return;
  int64_t t = batch.features[f].table;
  do {
    visit(storage.tables[t].states[state], storage.tables[t].rows);
    t = storage.tables[t].next_of_rule;
  } while (t != batch.features[f].table);
}

// Which elements of the weights a slot of a sparse gradient is for.
struct Extent {
  int64_t first_element;
  int64_t dim;
};

// The first i in [begin, end) for which test(i) holds, or `end`.
struct SerialSearch {
  template <class Test>
  FJ_INLINE int64_t operator()(int64_t begin, int64_t end, const Test& test) const {
    while (begin < end && !test(begin)) ++begin;
    return begin;
  }
};

// The slow path, taken once a fault is known: reports the first one, whatever the threads saw.
template <class Search = SerialSearch>
FJ_INLINE Status describe_fault(const Batch& batch, Fault& fault, const Search& first_where = {}) {
  const auto is_bad_offset = [&](int64_t i) { return batch.is_bad_offset(i); };
  if (const int64_t i = first_where(0, batch.bag_count + 1, is_bad_offset); i <= batch.bag_count) {
    const int64_t bag = greater(i - 1, 0);
    const int64_t f = Items<Pooling::sum>{batch}.feature_of(bag);
    fault = {f, i, batch.offsets[i], batch.offsets[bag], batch.id_count, bag - batch.first_bag(f)};
    return kBadOffset;
  }
  const Items<Pooling::none> ids{batch};
  for (int64_t f = 0; f < batch.feature_count; ++f) {
    if (batch.features[f].rows < 0) continue;
    const uint64_t rows = batch.features[f].rows;
    const int64_t end = ids.first_of(f + 1);
    const auto is_bad_id = [&](int64_t p) { return uint64_t(batch.ids[p]) >= rows; };
    if (const int64_t p = first_where(ids.first_of(f), end, is_bad_id); p < end) {
      fault = {f, p, batch.ids[p], 0, 0, 0};
      return kBadId;
    }
  }
  return kOk;
}

// The rule of a lookup that pools rows as they are stored.
struct UnscaledLookup {
  static constexpr bool kScalesLookup = false;
  static constexpr uint32_t kRowStates = 0;
  struct Step {};
  static FJ_INLINE Step prepare(const double*, double, float* const*) { return {}; }
  static FJ_INLINE float lookup_scale(const Step&, const RowAddress&) { return 1; }
};

// `Runtime` is the backend's way to run work: a team of threads, or a stream.
template <class Runtime>
struct Call {
  Batch batch;
  Storage storage;
  Matrix matrix;
  // The per-sample weights' gradient; for a sparse gradient, an Extent for each id; or, if wanted,
  // the winner of each maximum.
  void* result;
  // The step that the lookup saw, for the per-sample weights' gradient.
  const int64_t* lookup_step;
  Runtime runtime;
};

}  // namespace fj
