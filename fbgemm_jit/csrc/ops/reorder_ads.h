// Takes bags in the order (request, feature, ad) to (feature, request, ad).
// ops/sparse/reorder.py has the message.
#pragma once

#include "ops/ranges.h"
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

// With no broadcast or padding. A CPU stops at a problem, so it needs no safe copy of the offsets.
struct CheckAndReorderAds {
  Integers batch_offsets;
  Ads ads;  // whose `first_ads` is room for a copy of those
  Transfer rows;

  template <class Steps>
  void operator()(Steps& steps) const {
    int64_t* first_ads = const_cast<int64_t*>(ads.first_ads);
    steps.map(CheckClosedOffsets{{ads.requests + 1, batch_offsets, ads.slots, first_ads}});
    const int64_t count = ads.to.offsets.data ? ads.features * ads.slots + 1 : 0;
    steps.map(CheckOffsets{count, ads.from.offsets, rows.source_rows, nullptr});
    steps.map(CheckOffsets{count, ads.to.offsets, rows.target_rows, nullptr});
    ReorderAds{ads, nullptr, rows}(steps);
  }
};

}  // namespace fj::ops
