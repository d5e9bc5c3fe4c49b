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
  static constexpr int64_t kChunk = 64;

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
        held = from[source + 1] - from[source];
      }
      const int64_t bag = feature * slots + ad, wanted = to[bag + 1] - to[bag];
      if (sources) sources[bag] = source;
      if (wanted == held || !to.offsets.data || problem.check) continue;
      problem = {kLengthsDiffer, {bag, wanted, held}};
    }
    return problem;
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
    if (ads.broadcasts) {
      steps.gather(SegmentMoves{bags, ads.to, ads.from, blocks, {sources, true}, {}}, rows);
    } else {
      steps.gather(AdBlocks{ads, blocks}, rows);
    }
  }
};

}  // namespace fj::ops
