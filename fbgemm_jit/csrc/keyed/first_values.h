// Gives a row the first values of its key, the same on any device, and zeroes its states.
#pragma once

#include "common/codecs.h"
#include "common/noise.h"
#include "keyed/table.h"

namespace fj::keyed {

// In the order of ROW_DTYPE_NAMES in embedding/store/formats.py.
enum Format : int64_t { kFloat32, kFloat16, kBfloat16, kUint8, kFloat8 };

// A GPU's threads share a row, of which this one writes part `lane` of `lanes`.
template <class Format>
FJ_INLINE void write_first_values(const Table& table, int64_t row, uint64_t origin, int lane,
                                  int lanes) {
  using Stored = typename Format::Stored;
  constexpr int kChunk = 16;  // a fixed size, which compilers turn into vectors
  Stored* const to = reinterpret_cast<Stored*>(table.weights + row * table.row_bytes);
  const float lowest = float(table.lowest), range = float(table.highest) - lowest;
  [[maybe_unused]] const float unit = range * 0x1p-24f;
  const int64_t dim = table.dim;
  for (int64_t first = lane * kChunk; first < dim; first += lanes * kChunk) {
    Stored values[kChunk];
    for (int i = 0; i < kChunk; ++i) {
      // `column_noise`, with the origin's other half, or a few rows in a million would be alike.
      uint32_t noise = (uint32_t(first) + uint32_t(i)) * 0x9e3779b9u + uint32_t(origin);
      noise = (noise ^ (noise >> 16)) * 0x85ebca6bu;
      noise = (noise ^ (noise >> 13) ^ uint32_t(origin >> 32)) * 0xc2b2ae35u;
      [[maybe_unused]] const float value = lowest + float(int32_t(noise >> 8)) * unit;
      if constexpr (Format::kIsScaled) {
        values[i] = Stored(noise >> 24);
      } else if constexpr (sizeof(Stored) == sizeof(float)) {
        values[i] = value;
      } else {
        values[i] = Stored(Format::template encode<uint32_t>(value));
      }
    }
    if (first + kChunk <= dim) {
      memcpy(to + first, values, sizeof values);
    } else {
      for (int i = 0; i < dim - first; ++i) to[first + i] = values[i];
    }
  }
  if constexpr (Format::kIsScaled) {
    if (lane == 0) Format::write_scaling(to + dim, {range / Format::kLargest, lowest});
  }
}

FJ_INLINE void start_row(const Table& table, int64_t row, int64_t seed, int64_t position,
                         int64_t key, int lane, int lanes) {
  const uint64_t origin = mix(mix(mix(0, seed), position), key);
  switch (table.format) {
    case kFloat32:
      write_first_values<float32>(table, row, origin, lane, lanes);
      break;
    case kFloat16:
      write_first_values<float16>(table, row, origin, lane, lanes);
      break;
    case kBfloat16:
      write_first_values<bfloat16>(table, row, origin, lane, lanes);
      break;
    case kUint8:
      write_first_values<uint8>(table, row, origin, lane, lanes);
      break;
    default:
      write_first_values<float8_e4m3fn>(table, row, origin, lane, lanes);
  }
  for (int i = 0; i < kStates && table.states[i]; ++i) {
    const int64_t count = table.state_bytes[i] / 4;
    float* const to = reinterpret_cast<float*>(table.states[i]) + row * count;
    if (lanes == 1 && count > 1) {
      memset(to, 0, table.state_bytes[i]);
    } else {
      for (int64_t at = lane; at < count; at += lanes) to[at] = 0;
    }
  }
}

}  // namespace fj::keyed
