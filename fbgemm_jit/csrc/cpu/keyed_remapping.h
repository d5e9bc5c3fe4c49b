// Remaps a served keyed table's ids many at a time, so that their buckets can be prefetched.
#pragma once

#include "common/remapping.h"
#include "cpu/each_id.h"
#include "cpu/find_keys.h"
#include "cpu/read_ahead.h"

namespace fj::cpu {

template <class Entry, bool kHashed>
struct Run<KeyedRemapping<Entry, kHashed>> {
  static bool visit(const Call& call, int64_t f, int64_t begin, int64_t end) {
    const Feature feature = copy_feature(call.batch.features[f]);
    if (feature.rows >= 0) return Run<Remapping<Entry, kHashed>>::visit(call, f, begin, end);
    const ServedKeys table = static_cast<const ServedKeys*>(call.result)[feature.table];
    Entry* const rows = static_cast<Entry*>(call.matrix.data);
    const auto remap = [&](const auto* keys) {
      read_together(table.is_in_file ? end - begin : 0, [&](int64_t stride, const auto& visit) {
        for (int64_t p = begin + stride / 2; p < end; p = next_sampled(p, stride)) {
          const Bucket* home = table.index.buckets + table.index.home(KeyIndex::hash(keys[p]));
          visit(reinterpret_cast<const char*>(home), sizeof *home);
        }
      });
      find_keys(table.index, keys + begin, end - begin, rows + begin);
      for (int64_t p = begin; p < end; ++p) {
        rows[p] = Entry(table.checked(feature, keys[p], rows[p]));
      }
    };
    const Integers ids = call.batch.ids;
    ids.wide ? remap(static_cast<const int64_t*>(ids.data))
             : remap(static_cast<const int32_t*>(ids.data));
    return true;
  }
};

}  // namespace fj::cpu
