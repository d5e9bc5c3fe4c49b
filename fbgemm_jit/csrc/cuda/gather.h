// Copies segments of rows. common/transfer.h has the form of a layout.
#pragma once

#include "common/transfer.h"
#include "cuda/launcher.h"

namespace fj::cuda {

constexpr int kWordsPerThread = 8;

// Each word of the target finds its own source, so uneven segments cost nothing, and a bad layout
// can neither miss a word nor write it twice.
template <class Word, class Layout>
FJ_KERNEL void gather_words(const Layout layout, const Transfer rows, const Word fill) {
  const int64_t width = rows.row_bytes / int64_t(sizeof(Word));
  const int64_t begin = int64_t(blockIdx.x) * kBlock * kWordsPerThread;
  const int64_t end = lesser(begin + kBlock * kWordsPerThread, rows.target_rows * width);
  const auto segment_of = [&](int64_t row, int64_t least, int64_t most) {
    const auto has_begun = [&](int64_t i) { return layout.start(least + i) <= row; };
    return least + last_where(most - least + 1, has_begun);
  };
  const int64_t least = segment_of(begin / width, 0, layout.count);
  const int64_t most = segment_of((end - 1) / width, least, layout.count);

  Word words[kWordsPerThread];
  FJ_UNROLL
  for (int k = 0; k < kWordsPerThread; ++k) {
    const int64_t at = begin + k * kBlock + threadIdx.x, row = at / width;
    words[k] = fill;
    if (at >= end) continue;
    const int64_t i = segment_of(row, least, most), start = layout.start(i);
    if (i == layout.count || uint64_t(start) > uint64_t(row)) continue;
    const Span span = rows.within_source(layout.source(i));
    if (row - start >= span.end - span.first) continue;
    words[k] = reinterpret_cast<const Word*>(rows.source)[at + (span.first - start) * width];
  }
  FJ_UNROLL
  for (int k = 0; k < kWordsPerThread; ++k) {
    const int64_t at = begin + k * kBlock + threadIdx.x;
    if (at < end) reinterpret_cast<Word*>(rows.target)[at] = words[k];
  }
}

template <class Layout>
void gather(Launcher& launcher, const Layout& layout, const Transfer& rows) {
  const int64_t bytes = rows.target_rows * rows.row_bytes;
  if (!bytes) return;
  const auto launch = [&](auto fill) {
    const int64_t threads = divide_up(bytes / int64_t(sizeof fill), kWordsPerThread);
    launcher.launch(gather_words<decltype(fill), Layout>, threads, layout, rows, fill);
  };
  const uint64_t alignment = uintptr_t(rows.source) | uintptr_t(rows.target) | rows.row_bytes;
  const uint32_t low = uint32_t(rows.fill), high = uint32_t(rows.fill >> 32);
  if (alignment % 16 == 0) return launch(uint4{low, high, low, high});
  if (alignment % 8 == 0) return launch(rows.fill);
  if (alignment % 4 == 0) return launch(low);
  if (alignment % 2 == 0) return launch(uint16_t(low));
  launch(uint8_t(low));
}

}  // namespace fj::cuda
