// Saves each row of a file before it changes, so that an update that was killed can be undone.
// embedding/store/journal.py reads the records.
#pragma once

#include "common/embedding.h"
#include "cpu/columns.h"

namespace fj::cpu {

// Writes one thread's records. It does nothing for a table that has no journal.
template <class Config>
class JournalWriter {
  using Rule = typename Config::Rule;
  using Weights = typename Config::Weights;

 public:
  // Takes the room for `rows` records.
  FJ_INLINE JournalWriter(const Storage& storage, const Feature& table, int64_t rows) {
    if (Journal* journal = journal_of(storage, table)) {
      size_ = journal->record_bytes, tag_ = journal->tag;
      next_ = journal->records + size_ * __atomic_fetch_add(&journal->used, rows, __ATOMIC_RELAXED);
    }
  }

  // Empties a table's journal, and tells whether it has room for an update with so many ids.
  static bool begin(const Storage& storage, const Feature& table, int64_t id_count) {
    Journal* journal = journal_of(storage, table);
    if (journal) journal->used = 0;
    return !journal || journal->capacity >= lesser(id_count, table.rows);
  }

  FJ_INLINE void save(const RowAddress& address) {
    if (!kPlaced || !next_) return;
    using Stored = typename Weights::Stored;
    const int64_t dim = address.feature.dim;
    char* to = next_;
    prefetch<Level::first>(uintptr_t(to) + 8 * size_, size_);
    const auto put = [&](const auto* from, int64_t count) {
      memcpy(to, from, count * sizeof *from);
      to += count * sizeof *from;
    };
    put(address.weights<Stored>(), Weights::kIsScaled ? address.feature.row_stride : dim);
    FJ_UNROLL
    for (int i = 0; i < kMaxStates; ++i) {
      if (Rule::kRowStates >> i & 1) put(&address.row_state(i), 1);
      if (Rule::kElementStates >> i & 1) put(address.element_state(i), dim);
    }
    next_ += size_;
    const uint32_t row = uint32_t(address.row);
    memcpy(next_ - sizeof tag_ - sizeof row, &row, sizeof row);
    // A kill falls between two instructions, so only the compiler could change the order.
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    memcpy(next_ - sizeof tag_, &tag_, sizeof tag_);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
  }

  static FJ_INLINE Journal* journal_of(const Storage& storage, const Feature& table) {
    return kPlaced ? storage.tables[table.table].journal : nullptr;
  }

 private:
  char* next_ = nullptr;
  int64_t size_ = 0, tag_ = 0;
};

}  // namespace fj::cpu
