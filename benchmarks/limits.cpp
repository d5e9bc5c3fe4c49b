// Moves the bytes that a lookup or an update has to move, and does nothing else: no offsets,
// checks, sorting or arithmetic. ROW_BYTES is a constant, since a loop over a row's lines is far
// slower unless unrolled.
#include "cpu/simd.h"
#include "cpu/team.h"

using namespace fj;
using namespace fj::cpu;

// Such a row is fetched sooner in parts than at once.
constexpr bool kIsLong = ROW_BYTES > 16 * kCacheLine;

// Each row comes with its share of a matrix, which is taken in order: the output is written, and
// the gradient read. An update stores the row and its state again, as they were.
template <bool kUpdates>
void touch(const uintptr_t* rows, const uintptr_t* states, int64_t count, int64_t begin,
           int64_t end, Words* matrix, int64_t matrix_bytes, int64_t ahead) {
  Words seen{};
  const int64_t share = (matrix_bytes / sizeof(Words) << 16) / count;
  int64_t next = begin * share >> 16;
  for (int64_t i = begin; i < end; ++i) {
    const int64_t far = lesser(i + ahead, count - 1);
    if (!kIsLong) prefetch<Level::second>(rows[far], ROW_BYTES);
    if (ROW_BYTES % kCacheLine) prefetch<Level::second>(rows[far] + ROW_BYTES - 1, 1);
    if (kUpdates) {
      prefetch<Level::second>(states[far], 1);
      volatile uint32_t& state = *reinterpret_cast<uint32_t*>(states[i]);
      state = state;
    }
    // A word of each line is enough to move the line.
    FJ_UNROLL
    for (int64_t at = 0; at < ROW_BYTES + (ROW_BYTES % kCacheLine ? kCacheLine - 4 : 0);
         at += kCacheLine) {
      volatile uint32_t& word = *reinterpret_cast<uint32_t*>(rows[i] + lesser(at, ROW_BYTES - 4));
      if (kIsLong) prefetch<Level::second>(rows[far] + lesser(at, ROW_BYTES - 4), 1);
      const uint32_t value = word;
      if (kUpdates) word = value;
    }
    for (; next < (i + 1) * share >> 16; ++next) {
      prefetch<Level::second>(uintptr_t(matrix + next) + 32 * kCacheLine, 1);
      if (kUpdates) {
        seen = static_cast<volatile Words*>(matrix)[next];
      } else {
        matrix[next] = seen;
      }
    }
  }
}

// A lookup of long rows. It takes one part of several rows in turn, so more pages are in flight.
void read_across(const uintptr_t* rows, int64_t count, int64_t begin, int64_t end, Words* matrix,
                 int64_t matrix_bytes, int64_t ahead) {
  constexpr int64_t kRows = 16, kPart = 16 * kCacheLine;
  const int64_t share = (matrix_bytes / sizeof(Words) << 16) / count;
  int64_t next = begin * share >> 16;
  for (int64_t first = begin; first < end; first += kRows) {
    const int64_t stop = lesser(first + kRows, end);
    FJ_UNROLL
    for (int64_t part = 0; part < ROW_BYTES; part += kPart) {
      const int64_t bytes = lesser(kPart, ROW_BYTES - part);
      for (int64_t i = first; i < stop; ++i) {
        const uintptr_t far = rows[lesser(i + ahead, count - 1)] + part;
        prefetch<Level::second>(far, bytes);
        if (ROW_BYTES % kCacheLine) prefetch<Level::second>(far + bytes - 1, 1);
        FJ_UNROLL
        for (int64_t at = 0; at < bytes; at += kCacheLine) {
          *reinterpret_cast<volatile uint32_t*>(rows[i] + part + at);
        }
      }
    }
    for (; next < stop * share >> 16; ++next) {
      prefetch<Level::second>(uintptr_t(matrix + next) + 128 * kCacheLine, 1);
      matrix[next] = Words{};
    }
  }
}

// Without `states`, this is a lookup.
FJ_EXPORT void move(const Team* team, const uintptr_t* rows, const uintptr_t* states, int64_t count,
                    Words* matrix, int64_t matrix_bytes, int64_t ahead) {
  team->for_work(64 * count).split(count, [=](int64_t begin, int64_t end, int64_t) {
    if (!states && kIsLong)
      return read_across(rows, count, begin, end, matrix, matrix_bytes, ahead);
    (states ? touch<true> : touch<false>)(rows, states, count, begin, end, matrix, matrix_bytes,
                                          ahead);
  });
}
