// Turns the codes and scalings of an ops::Rows into values.
#pragma once

#include "cuda/blocks.h"

namespace fj::cuda {

template <class Rows, int kPack = kValuesPerPack<Rows>>
FJ_KERNEL void decode_blocks(const Stream stream, const Rows rows, const BlockGroup<kPack> group) {
  using Codec = typename Rows::Codec;
  if (group.block_number() >= rows.block_count()) return;
  Problem problem{};
  const ops::Block block = group.block(rows, problem);
  if (problem.check) stream.report(problem);
  auto* const values = rows.values_of(block);

  ScalingPack<Rows> stored;
  if constexpr (Codec::kScalingBytes > 0) stored.read(block.scaling);

  FJ_NO_UNROLL
  for (int64_t first = 0; first < block.count; first += group.span()) {
    const int count = group.in_span(block.count, first);
    const uint8_t* const from = block.codes + uint64_t(first) * Codec::kBits / 8;
    CodePack<Rows> codes[kPacksInFlight];
    FJ_UNROLL
    for (int i = 0; i < kPacksInFlight; ++i) {
      codes[i].read(from + unsigned(group.column(i)) * Codec::kBits / 8, count - group.column(i));
    }
    const auto scaling = rows.codec.read(reinterpret_cast<const uint8_t*>(stored.words));
    FJ_UNROLL
    for (int i = 0; i < kPacksInFlight; ++i) {
      if (group.column(i) >= count) break;
      ValuePack<Rows> pack;
      FJ_UNROLL
      for (int j = 0; j < kPack; ++j) {
        const uint32_t code = codes[i].get(j ^ Codec::kHighFirst);
        const float value = rows.codec.template decode<float>(scaling, code);
        pack.set(j, encode(typename Rows::Format{}, value));
      }
      pack.write(values + first + group.column(i), count - group.column(i));
    }
  }
  FJ_NO_UNROLL
  for (int64_t at = block.count + group.lane(); at < block.padded; at += group.lanes()) {
    values[at] = 0;
  }
}

template <class Rows>
Status decode_rows(const Request<Stream, Rows>& request, Problem& problem) {
  return launch_blocks(decode_blocks<Rows>, request, problem);
}

}  // namespace fj::cuda
