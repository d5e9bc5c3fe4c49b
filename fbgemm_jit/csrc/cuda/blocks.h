// What `encode_rows` and `decode_rows` share. A group of lanes takes a block, and crosses it one
// span at a time, with several packs of each lane in flight.
#pragma once

#include "cuda/pack.h"
#include "ops/blocks.h"

namespace fj::cuda {

constexpr int kPacksInFlight = 4;

// Sixteen bytes of values.
template <class Rows>
constexpr int kValuesPerPack = 128 / Rows::Format::kBits;

// The lanes of a warp that share a block.
template <int kPack>
struct BlockGroup {
  int lane_bits;

  // It takes two lanes to fill a 32-byte sector of memory.
  explicit BlockGroup(int64_t block_dim) : lane_bits(block_dim > kPack) {
    while (lanes() < kWarp && span() < block_dim) ++lane_bits;
  }

  FJ_INLINE int lanes() const { return 1 << lane_bits; }
  FJ_INLINE int span() const { return kPacksInFlight * kPack << lane_bits; }
  FJ_DEVICE int lane() const { return threadIdx.x & (lanes() - 1); }
  FJ_DEVICE int64_t block_number() const { return thread_index() >> lane_bits; }

  // Of a lane's i-th pack, within a span.
  FJ_DEVICE int column(int i) const { return ((i << lane_bits) + lane()) * kPack; }

  // How many of a block's `count` columns the span that starts at `first` holds.
  FJ_DEVICE int in_span(int64_t count, int64_t first) const {
    return int(lesser(greater(count - first, 0), span()));
  }

  template <class Rows>
  FJ_DEVICE ops::Block block(const Rows& rows, Problem& problem) const {
    const int64_t number = block_number();
    const int64_t row = rows.blocks_per_row == 1 ? number : uint64_t(number) / rows.blocks_per_row;
    return rows.block(row, number - row * rows.blocks_per_row, problem);
  }

  FJ_DEVICE uint32_t highest(uint32_t key) const {
    const unsigned mask = (0xffffffffu >> (kWarp - lanes())) << (threadIdx.x % kWarp - lane());
    for (int distance = lanes() / 2; distance > 0; distance /= 2) {
      const uint32_t other = __float_as_uint(__shfl_xor_sync(mask, __uint_as_float(key), distance));
      key = other > key ? other : key;
    }
    return key;
  }
};

// Numbers of kBits bits, at an address of which only kUnit is known to be a divisor. They move in
// accesses as wide as the address turns out to allow.
template <int kBits, int kCount, int kUnit = 1>
struct LoosePack {
  static constexpr int kBytes = kBits * kCount / 8, kPerWord = 32 / kBits;

  uint32_t words[divide_up(kBytes, 4)] = {};

  FJ_DEVICE uint32_t get(int i) const {
    return words[i / kPerWord] >> (i % kPerWord * kBits) & (~0u >> (32 - kBits));
  }

  // For a pack that starts as zeros.
  FJ_DEVICE void set(int i, uint32_t code) { words[i / kPerWord] |= code << i % kPerWord * kBits; }

  // Neither this nor `write` touches a byte past the first `count` numbers.
  FJ_DEVICE void read(const void* from, int count = kCount) {
    if (count >= kCount && (read_by<kBytes>(from) || read_by<4>(from))) return;
    FJ_UNROLL
    for (int at = 0; at < kBytes; at += kUnit) {
      if (at * 8 >= count * kBits) break;
      Words<kUnit, kUnit> part;
      part.read(static_cast<const uint8_t*>(from) + at);
      words[at / 4] |= part.words[0] << at % 4 * 8;
    }
  }

  FJ_DEVICE void write(void* to, int count = kCount) const {
    if (count >= kCount && (write_by<kBytes>(to) || write_by<4>(to))) return;
    FJ_UNROLL
    for (int at = 0; at < kBytes; at += kUnit) {
      if (at * 8 >= count * kBits) break;
      Words<kUnit, kUnit>{{words[at / 4] >> at % 4 * 8}}.write(static_cast<uint8_t*>(to) + at);
    }
  }

 private:
  template <int kStep>
  static FJ_DEVICE bool allows(const void* address) {
    return kStep > kUnit && kStep <= kBytes && reinterpret_cast<uintptr_t>(address) % kStep == 0;
  }

  template <int kStep>
  FJ_DEVICE bool read_by(const void* from) {
    if (!allows<kStep>(from)) return false;
    Words<kBytes, kStep> whole;
    whole.read(from);
    FJ_UNROLL
    for (int i = 0; i < (kBytes + 3) / 4; ++i) words[i] = whole.words[i];
    return true;
  }

  template <int kStep>
  FJ_DEVICE bool write_by(void* to) const {
    if (!allows<kStep>(to)) return false;
    Words<kBytes, kStep> whole;
    FJ_UNROLL
    for (int i = 0; i < (kBytes + 3) / 4; ++i) whole.words[i] = words[i];
    whole.write(to);
    return true;
  }
};

template <class Rows>
using ValuePack = LoosePack<Rows::Format::kBits, kValuesPerPack<Rows>, Rows::Format::kBits / 8>;
template <class Rows>
using CodePack = LoosePack<Rows::Codec::kBits, kValuesPerPack<Rows>>;
template <class Rows>
using ScalingPack = LoosePack<8, greater(Rows::Codec::kScalingBytes, 1)>;

template <class Rows, class Kernel>
Status launch_blocks(Kernel kernel, const Request<Stream, Rows>& request, Problem& problem) {
  const auto& [stream, rows] = request;
  const BlockGroup<kValuesPerPack<Rows>> group(rows.block_dim);
  Launcher launcher(stream);
  launcher.launch(kernel, rows.block_count() * group.lanes(), stream, rows, group);
  return launcher.finish(problem);
}

}  // namespace fj::cuda
