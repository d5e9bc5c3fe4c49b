// Turns the values of an ops::Rows into codes and scalings.
#pragma once

#include <utility>

#include "cpu/blocks.h"

namespace fj::cpu {

// Every other lane of `a` and then of `b`, from the lane kFirst on.
template <uint32_t kFirst, size_t... kEach>
FJ_INLINE Words alternate_lanes(Words a, Words b, std::index_sequence<kEach...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFirst + 2 * kEach)...);
#else
  return __builtin_shuffle(a, b, Words{uint32_t(kFirst + 2 * kEach)...});
#endif
}

// With the default count, each lane gets the highest or the lowest key of one vector. That takes
// a third of the steps that each vector would by itself.
template <bool kHighest, int kCount = kLanes>
FJ_INLINE Words extreme_of_each(const Words* keys) {
  if constexpr (kCount == 1) {
    return *keys;
  } else {
    constexpr auto kEach = std::make_index_sequence<kLanes>();
    const Words a = extreme_of_each<kHighest, kCount / 2>(keys);
    const Words b = extreme_of_each<kHighest, kCount / 2>(keys + kCount / 2);
    const Words even = alternate_lanes<0>(a, b, kEach), odd = alternate_lanes<1>(a, b, kEach);
    if constexpr (kHighest) return even > odd ? even : odd;
    return even < odd ? even : odd;
  }
}

// Gives the value of each vector's extreme key. Both arrays are padded to whole vectors of those.
template <bool kHighest>
__attribute__((noinline)) void extremes_to_values(const Words* keys, int64_t count, float* values) {
  for (int64_t i = 0; i < count; i += kLanes) {
    store<float32>(values + i, ops::value_of_key<Floats>(extreme_of_each<kHighest>(keys + i)));
  }
}

// The extremes that each lane meets in a block.
template <class Rows>
FJ_INLINE auto extremes_of(const Rows& rows, const ops::Block& block) {
  const auto* values = rows.values_of(block);
  ops::Extremes<Rows::Codec::kNeeds, Words> extremes;
  const auto bits_at = [&](int64_t column, int count) FJ_ALWAYS {
    return Words(load<typename Rows::Format>(values + column, count));
  };
  int64_t column = 0;
  if (block.count >= kRun * kLanes) {
    // Whatever their signs, a lane's extremes are among these three, which need no keys.
    using Signed = Vector<int32_t>;
    Words least = ~Words{}, most = Words{};
    Signed most_signed = Signed{} + INT32_MIN;
    for (; column + kRun * kLanes <= block.count; column += kRun * kLanes) {
      FJ_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const Words bits = bits_at(column + i * kLanes, kLanes);
        least = bits < least ? bits : least, most = bits > most ? bits : most;
        most_signed = Signed(bits) > most_signed ? Signed(bits) : most_signed;
      }
    }
    if constexpr (Rows::Codec::kNeeds == ops::Needs::kRange) {
      extremes.lowest = extremes.key_of(Signed(most) < 0 ? most : least);
      extremes.highest = extremes.key_of(most_signed < 0 ? least : Words(most_signed));
    } else {
      extremes.add(most), extremes.add(Words(most_signed));
    }
  }
  for_each_slice(block.count - column, [&](Slice at) FJ_ALWAYS {
    const Words bits = bits_at(column + at.column, at.count);
    const uint32_t count = at.count;
    extremes.add(count == kLanes ? bits : lane_numbers() < count ? bits : Words{} + bits[0]);
  });
  return extremes;
}

template <class Codec>
FJ_INLINE void write_block_codes(uint8_t* codes, Slice at, Words words) {
  uint8_t* const to = codes + uint64_t(at.column) * Codec::kBits / 8;
  if constexpr (Codec::kBits == 32) {
    store<float32>(reinterpret_cast<float*>(to), Floats(words), at.count);
  } else if constexpr (Codec::kBits == 16) {
    const HalfWords halves = __builtin_convertvector(words, HalfWords);
    if (!is_whole(at.count)) return write_part(reinterpret_cast<uint16_t*>(to), halves, at.count);
    memcpy(to, &halves, sizeof halves);
  } else {
    write_codes<Codec::kBits>(to, reorder<Codec>(words), at.count);
  }
}

template <class Source, size_t... kBytes>
FJ_INLINE Words shuffle_bytes(Words words, std::index_sequence<kBytes...>) {
  const auto bytes = Vector<uint8_t, sizeof(Words)>(words);
#ifdef __clang__
  return Words(__builtin_shufflevector(bytes, bytes, Source::of(kBytes)...));
#else
  return Words(__builtin_shuffle(bytes, decltype(bytes){Source::of(kBytes)...}));
#endif
}

struct OtherPair {
  static constexpr uint8_t of(size_t byte) { return uint8_t(byte ^ 8); }
};

// From vectors that lie side by side within each word, to one after another.
template <int kBits>
struct InColumnOrder {
  static constexpr size_t kPerVector = kLanes * kBits / 8, kUnit = kBits == 16 ? 2 : 1;
  static constexpr uint8_t of(size_t byte) {
    const size_t vector = byte / kPerVector, within = byte % kUnit, at = byte % kPerVector - within;
    return uint8_t((at * 32 / kBits + vector * kUnit + within) % sizeof(Words));
  }
};

// Narrows as many vectors of codes as one can hold. codes(i) gives each.
template <int kBits, int kVectors, class Encoded>
FJ_INLINE void write_run(uint8_t* to, const Encoded& codes) {
  Words words{};
  FJ_UNROLL
  for (int i = 0; i < kVectors; ++i) words |= codes(i) << (32 / kVectors * i);
  // Neighbouring lanes join until their codes fill bytes.
  using Pairs = Vector<uint64_t, kLanes / 2>;
  if constexpr (kBits < 8) words |= Words(Pairs(words) >> (32 - kBits));
  constexpr auto kEachByte = std::make_index_sequence<sizeof(Words)>();
  if constexpr (kBits == 2) words |= shuffle_bytes<OtherPair>(words, kEachByte) << 4;
  words = shuffle_bytes<InColumnOrder<kBits>>(words, kEachByte);
  memcpy(to, &words, kVectors * kLanes * kBits / 8);
}

// The values that are to be encoded next lie `ahead` of these, if the rows have no gaps.
template <class Rows, class Fitted>
FJ_INLINE void encode_block(const Rows& rows, const ops::Block block, const Fitted fitted,
                            int64_t ahead) {
  using Codec = typename Rows::Codec;
  const auto* values = rows.values_of(block);
  const auto encoded = [&](int64_t column, int count) FJ_ALWAYS {
    return rows.codec.template encode<Words>(fitted,
                                             load<typename Rows::Format>(values + column, count));
  };
  int64_t column = 0;
  constexpr int kVectors = lesser(kRun, 32 / Codec::kBits);
  for (; kVectors > 1 && column + kVectors * kLanes <= block.count; column += kVectors * kLanes) {
    // Finding a range is too little work to hide the wait for its values.
    prefetch<Level::first>(uintptr_t(values + column) + ahead * sizeof *values,
                           kVectors * kLanes * sizeof *values);
    prefetch_ahead_of(block.codes + uint64_t(column) * Codec::kBits / 8);
    write_run<Codec::kBits, kVectors>(
        block.codes + uint64_t(column) * Codec::kBits / 8,
        [&](int i) FJ_ALWAYS { return reorder<Codec>(encoded(column + i * kLanes, kLanes)); });
  }
  for (; column + kLanes <= block.count; column += kLanes) {
    prefetch<Level::first>(uintptr_t(values + column) + ahead * sizeof *values, 1);
    write_block_codes<Codec>(block.codes, {column, kLanes}, encoded(column, kLanes));
  }
  for (; column < block.padded; column += kLanes) {
    const int count = int(greater(block.count - column, 0));
    write_block_codes<Codec>(block.codes, {column, int(lesser(kLanes, block.padded - column))},
                             lane_numbers() < uint32_t(count) ? encoded(column, count) : Words{});
  }
}

// A fit is a long chain of dependent steps, so several are found before any is used.
template <int kWidth, class Rows>
void encode_blocks(const Rows& shared, int64_t begin, int64_t end) {
  using Codec = typename Rows::Codec;
  // So few values are still in the nearest cache when they are read again.
  constexpr int64_t kMostAtOnce = 16, kValuesAtOnce = 2048;
  const Rows rows = shared;  // a copy, which no store can alias
  const int64_t at_once = lesser(kMostAtOnce, greater(kValuesAtOnce / rows.block_dim, 1));
  Problem none{};
  Words lowest_keys[kMostAtOnce]{}, highest_keys[kMostAtOnce]{};
  for (; begin < end; begin += at_once) {
    const auto in_turn = [&](const auto& visit) FJ_ALWAYS {
      int i = 0;
      for_each_block<kWidth>(rows, begin, lesser(begin + at_once, end), none,
                             [&](const ops::Block& block) FJ_ALWAYS { visit(block, i++); });
    };
    float lowest[kMostAtOnce]{}, highest[kMostAtOnce]{};
    decltype(rows.codec.fit({}, {}, nullptr)) fits[kMostAtOnce];
    if constexpr (Codec::kNeeds == ops::Needs::kNothing) {
    } else if (rows.ranges) {
      in_turn([&](const ops::Block& block, int i) FJ_ALWAYS {
        const ops::Range given = rows.given_range(block);
        lowest[i] = given.lowest, highest[i] = given.highest;
      });
    } else {
      in_turn([&](const ops::Block& block, int i) FJ_ALWAYS {
        const auto extremes = extremes_of(rows, block);
        lowest_keys[i] = extremes.lowest, highest_keys[i] = extremes.highest;
      });
      extremes_to_values<true>(highest_keys, at_once, highest);
      if (Codec::kNeeds == ops::Needs::kRange)
        extremes_to_values<false>(lowest_keys, at_once, lowest);
    }
    in_turn([&](const ops::Block& block, int i) FJ_ALWAYS {
      uint8_t scaling[8];
      fits[i] = rows.codec.fit({lowest[i], highest[i]}, block, scaling);
      if constexpr (Codec::kScalingBytes > 0) {
        if (rows.writes_scaling(block)) memcpy(block.scaling, scaling, Codec::kScalingBytes);
      }
    });
    in_turn([&](const ops::Block& block, int i) FJ_ALWAYS {
      const int64_t ahead =
          Codec::kNeeds == ops::Needs::kNothing ? kValuesAtOnce / 2 : at_once * rows.block_dim;
      encode_block(rows, block, fits[i], ahead);
    });
  }
}

template <class Rows>
Status encode_rows(const Request<Team, Rows>& request, Problem&) {
  const Rows& rows = request.operation;
  request.runtime.for_work(rows.block_count() * rows.block_dim)
      .split(rows.block_count(), [&](int64_t begin, int64_t end, int64_t) {
        with_narrow_width<2 * kLanes>(rows,
                                      [&](auto width) { encode_blocks<width>(rows, begin, end); });
      });
  return kOk;
}

}  // namespace fj::cpu
