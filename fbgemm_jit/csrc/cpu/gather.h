// Copies segments of rows. common/transfer.h has the form of a layout.
#pragma once

#include "common/transfer.h"
#include "cpu/team.h"

namespace fj::cpu {

FJ_INLINE void fill_rows(const Transfer& rows, int64_t first, int64_t end) {
  char* to = rows.target + first * rows.row_bytes;
  int64_t bytes = (end - first) * rows.row_bytes;
  if (!rows.fill) return void(memset(to, 0, bytes));
  for (; bytes >= 8; bytes -= 8, to += 8) memcpy(to, &rows.fill, 8);
  memcpy(to, &rows.fill, bytes);
}

// A short copy goes in whole blocks if there is `room` on both sides: it then takes no call, and
// fewer branches that depend on its length. The surplus is overwritten by what follows.
FJ_INLINE void copy_bytes(char* to, const char* from, int64_t bytes, int64_t room) {
  constexpr int64_t kBlock = 32, kShort = 512, kAhead = 2048;
  if (bytes > kShort || room < kShort) return void(memcpy(to, from, bytes));
  int64_t at = 0;
  do {
    // Left to the hardware, stores wait for their lines.
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(to + at) + kAhead));
    memcpy(to + at, from + at, kBlock);
  } while ((at += kBlock) < bytes);
}

// The arguments are copies, which no store can alias.
template <class Layout>
void gather_part(const Layout layout, const Transfer rows, int64_t at, const int64_t end) {
  constexpr int64_t kAhead = 8;
  int64_t i = last_where(layout.count + 1, [&](int64_t i) { return layout.start(i) <= at; });
  int64_t start = greater(layout.start(i), 0);
  if (start > at) fill_rows(rows, at, lesser(start, end)), at = lesser(start, end);
  for (; i < layout.count && at < end; ++i) {
    const uintptr_t later = layout.source(lesser(i + kAhead, layout.count - 1)).first;
    const uintptr_t address = uintptr_t(rows.source) + later * rows.row_bytes;
    for (int line = 0; line < 4; ++line) {
      __builtin_prefetch(reinterpret_cast<const void*>(address + 64 * line));
    }

    const Span span = rows.within_source(layout.source(i));
    const int64_t stop = lesser(greater(layout.start(i + 1), at), end);
    const int64_t first = lesser(span.first + (at - start), span.end);
    const int64_t count = lesser(span.end - first, stop - at);
    if (rows.source_rows) {
      copy_bytes(rows.target + at * rows.row_bytes, rows.source + first * rows.row_bytes,
                 count * rows.row_bytes,
                 lesser(end - at, rows.source_rows - first) * rows.row_bytes);
    }
    if (at + count < stop) fill_rows(rows, at + count, stop);
    start = at = stop;
  }
  fill_rows(rows, at, end);
}

// `kBytes` is the size of a row, or 0 for any.
template <int kBytes>
void gather_rows(const Integers indices, const Transfer rows, int64_t at, const int64_t end) {
  constexpr int64_t kAhead = kBytes ? 32 : 8;
  const int64_t bytes = kBytes ? kBytes : rows.row_bytes;
  for (; at < end; ++at) {
    const uintptr_t later = indices[lesser(at + kAhead, end - 1)];
    const uintptr_t address = uintptr_t(rows.source) + later * bytes;
    for (int64_t line = 0; line < lesser(bytes, 512); line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(address + line));
    }
    const int64_t row = indices[at];
    char* const to = rows.target + at * bytes;
    if (uint64_t(row) >= uint64_t(rows.source_rows)) {
      fill_rows(rows, at, at + 1);
    } else if (kBytes) {
      memcpy(to, rows.source + row * bytes, kBytes);
    } else {
      copy_bytes(to, rows.source + row * bytes, bytes,
                 lesser(end - at, rows.source_rows - row) * bytes);
    }
  }
}

inline void gather_part(const ChosenRows layout, const Transfer rows, int64_t at, int64_t end) {
  if (rows.row_bytes == 4) return gather_rows<4>(layout.indices, rows, at, end);
  if (rows.row_bytes == 8) return gather_rows<8>(layout.indices, rows, at, end);
  gather_rows<0>(layout.indices, rows, at, end);
}

// Threads share the target's rows, so a long segment holds none back.
template <class Layout>
void gather(const Team& all, const Layout& layout, const Transfer& rows) {
  if (!rows.target_rows || !rows.row_bytes) return;
  const Team team = all.for_work(rows.target_rows * rows.row_bytes / 4 + 16 * layout.count);
  team.split(rows.target_rows,
             [&](int64_t begin, int64_t end, int64_t) { gather_part(layout, rows, begin, end); });
}

}  // namespace fj::cpu
