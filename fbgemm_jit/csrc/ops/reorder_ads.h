// Takes bags in the order (request, feature, ad) to (feature, request, ad).
// ops/sparse/reorder.py has the message.
#pragma once

#include "ops/segments.h"

namespace fj::ops {

enum ReorderCheck { kLengthsDiffer = 1 };

struct Ads {
  int64_t features, requests;
  int64_t slots;  // the bags of a feature in the result: its ads, and then any padding
  const int64_t* first_ads;
  int64_t broadcasts;
  Bounds from, to;

  FJ_INLINE int64_t first_source(int64_t feature, int64_t request) const {
    if (broadcasts) return request * features + feature;
    const int64_t first = first_ads[request];
    return first * features + feature * (first_ads[request + 1] - first);
  }
};

// For `map`, on chunks of a feature's slots. Finds each bag's source, and compares their lengths.
struct MatchBags : Ads {
  static constexpr int64_t kChunk = 64, kRun = 16;

  int64_t count;
  int64_t* sources;  // or null

  FJ_INLINE int64_t work() const { return 4 * features * slots; }

  FJ_INLINE Problem operator()(int64_t chunk) const {
    const int64_t feature = chunk % features, begin = chunk / features * kChunk;
    int64_t request = last_where(requests + 1, [&](int64_t i) { return first_ads[i] <= begin; });
    Problem problem{};
    for (int64_t ad = begin, end = lesser(begin + kChunk, slots); ad < end; ++ad) {
      while (request < requests && first_ads[request + 1] <= ad) ++request;
      int64_t source = -1, held = 0;
      if (request < requests && first_ads[request] <= ad) {
        source = first_source(feature, request) + (broadcasts ? 0 : ad - first_ads[request]);
        const bool is_run = !broadcasts && ad + kRun <= lesser(end, first_ads[request + 1]);
        if (is_run && (to.offsets.wide ? run_matches<uint64_t>(source, feature * slots + ad)
                                       : run_matches<uint32_t>(source, feature * slots + ad))) {
          ad += kRun - 1;
          continue;
        }
        held = from[source + 1] - from[source];
      }
      const int64_t bag = feature * slots + ad, wanted = to[bag + 1] - to[bag];
      if (sources) sources[bag] = source;
      if (wanted == held || !to.offsets.data || problem.check) continue;
      problem = {kLengthsDiffer, {bag, wanted, held}};
    }
    return problem;
  }

  // Compares `kRun` lengths with no branch. Both offsets have this type.
  template <class Offset>
  FJ_INLINE bool run_matches(int64_t source, int64_t bag) const {
    const Offset* held = static_cast<const Offset*>(from.offsets.data) + source;
    const Offset* wanted = static_cast<const Offset*>(to.offsets.data) + bag;
    const Offset shift = held[0] - wanted[0];
    Offset differences = 0;
    for (int k = 0; k < kRun; ++k) differences |= (held[k + 1] - wanted[k + 1]) ^ shift;
    return !differences;
  }
};

// For `gather`. Without broadcast, a request's bags of one feature move as one.
struct AdBlocks : Ads {
  int64_t count;

  FJ_INLINE int64_t start(int64_t i) const {
    return to[i == count ? features * slots : i / requests * slots + first_ads[i % requests]];
  }

  FJ_INLINE Span source(int64_t i) const {
    const int64_t request = i % requests, first = first_source(i / requests, request);
    return {from[first], from[first + first_ads[request + 1] - first_ads[request]]};
  }
};

struct ReorderAds {
  Ads ads;
  int64_t* sources;  // room for each bag of the result, if it broadcasts
  Transfer rows;

  template <class Steps>
  void operator()(Steps& steps) const {
    if (ads.broadcasts || ads.to.offsets.data) {
      steps.map(MatchBags{ads, ads.features * divide_up(ads.slots, MatchBags::kChunk), sources});
    }
    const int64_t blocks = ads.features * ads.requests, bags = ads.features * ads.slots;
    if (ads.broadcasts && !ads.to.offsets.data) {
      steps.gather(ChosenRows{bags, {sources, true}}, rows);
    } else if (ads.broadcasts) {
      steps.gather(SegmentMoves{bags, ads.to, ads.from, blocks, {sources, true}, {}}, rows);
    } else {
      steps.gather(AdBlocks{ads, blocks}, rows);
    }
  }
};

// For `map` on a CPU, with no broadcast or padding. An item is a request's bags of one feature,
// which it checks as it moves them. It has a problem with any input that is wrong or leaves gaps
// in the result, and leaves that to `ReorderAds`.
struct ReorderDirectly {
  int64_t count, features, requests, ads;
  Integers first_ads, from, to;  // the last two are of one width, or null if each bag is one value
  int64_t size, value_bytes;
  const char* source;
  char* target;

  FJ_INLINE int64_t work() const { return size * value_bytes / 4 + 16 * count; }

  FJ_INLINE Problem operator()(int64_t i) const {
    constexpr Problem kDeclined{kLengthsDiffer, {}};
    const int64_t feature = i / requests, request = i % requests;
    const uint64_t first = first_ads[request], end = first_ads[request + 1];
    if (first > end || end > uint64_t(ads)) return kDeclined;
    if (i == 0 && (first || first_ads[requests] != ads)) return kDeclined;
    int64_t length = end - first;
    int64_t old_at = first * features + feature * length, new_at = feature * ads + first;
    if (from.data) {
      if (i == 0 && (to[0] || to[features * ads] != size)) return kDeclined;
      const bool matches = from.wide ? match<uint64_t>(old_at, new_at, length)
                                     : match<uint32_t>(old_at, new_at, length);
      if (!matches) return kDeclined;
      length = from[old_at + length] - from[old_at], old_at = from[old_at], new_at = to[new_at];
      if (greater(old_at, new_at) > size - length) return kDeclined;
    }
    memcpy(target + new_at * value_bytes, source + old_at * value_bytes, length * value_bytes);
    return {};
  }

  // Whether the offsets of so many bags rise, by the same lengths, from no less than 0.
  template <class Bits>
  FJ_INLINE bool match(int64_t old_bag, int64_t new_bag, int64_t bags) const {
    const Bits* held = static_cast<const Bits*>(from.data) + old_bag;
    const Bits* wanted = static_cast<const Bits*>(to.data) + new_bag;
    Bits signs = held[0] | wanted[0], differences = 0;
    const auto compare = [&](int64_t k) {
      const Bits length = held[k + 1] - held[k];
      signs |= held[k + 1] | length, differences |= length ^ (wanted[k + 1] - wanted[k]);
    };
    int64_t at = 0;
    for (; at + kRunLength <= bags; at += kRunLength) {
      prefetch_run(held + at), prefetch_run(wanted + at);
      for (int k = 0; k < kRunLength; ++k) compare(at + k);
    }
    for (; at < bags; ++at) compare(at);
    return !(signs >> (8 * sizeof signs - 1)) && !differences;
  }
};

}  // namespace fj::ops
