// The zero-collision hash, which gives each id a slot of its own in a table of identities.
// ops/hashing.py has the messages.
//
// An insertion gives what it would if known ids came first, and then the others in order. It is
// parallel all the same: the table stays as it is while new ids bid for slots, an earlier id
// outbids a later one, and the thread that outbids an id goes on to bid for it. So no thread waits
// for another, and since the bid on a slot only rises, all come to an end.
#pragma once

#include "common/hashmap.h"
#include "ops/atomics.h"
#include "ops/checks.h"

namespace fj::ops {

enum HashCheck { kBadRegion = 1, kStampOverflows };

FJ_INLINE uint64_t rotate_left(uint64_t x, int bits) { return x << bits | x >> (64 - bits); }

// MurmurHash3_x64_128 of the two words, with the halves of its result XORed.
FJ_INLINE uint64_t murmur_hash3(uint64_t x, uint64_t y, uint64_t seed) {
  constexpr uint64_t c1 = 0x87c37b91114253d5ull, c2 = 0x4cf5ad432745937full;
  uint64_t a = (rotate_left(seed ^ (rotate_left(x * c1, 31) * c2), 27) + seed) * 5 + 0x52dce729;
  uint64_t b = (rotate_left(seed ^ (rotate_left(y * c2, 33) * c1), 31) + a) * 5 + 0x38495ab5;
  a ^= 16, b ^= 16;
  a += b, b += a;
  a = murmur_finalize(a), b = murmur_finalize(b);
  return (a + b) ^ (a + 2 * b);
}

// For `map`.
struct MurmurHash {
  int64_t count;
  Integers input;
  int64_t y, seed;
  int64_t* hashes;

  FJ_INLINE int64_t work() const { return count; }

  FJ_INLINE Problem operator()(int64_t i) const {
    hashes[i] = murmur_hash3(input[i], y, seed);
    return {};
  }
};

constexpr int64_t kNoSlot = -1, kNoTag = -1;

// The slots that one id may have. After bad input there are none.
struct Window {
  uint64_t hash;
  int64_t tag, first, size, start, length;

  FJ_INLINE int64_t operator[](int64_t j) const {
    return first + (start + j < size ? start + j : start + j - size);
  }
};

// For `map`, which makes it a lookup.
struct SlotTable {
  int64_t count;
  Integers ids, sizes, offsets;  // the last two may be null
  Integers identities;
  int64_t slot_count, max_probe, reserved, has_fallback;
  int64_t* slots;

  FJ_INLINE int64_t work() const { return 32 * count; }
  FJ_INLINE int64_t size(int64_t i) const { return sizes.data ? sizes[i] : slot_count; }
  FJ_INLINE int64_t offset(int64_t i) const { return offsets.data ? offsets[i] : 0; }

  FJ_INLINE Window window(int64_t i) const {
    const int64_t id = ids[i], first = offset(i), all = size(i);
    if (first < 0 || all <= reserved || all > slot_count - first) return {};
    const int64_t tag = ids.wide > identities.wide ? id % INT32_MAX : id, open = all - reserved;
    const uint64_t hash = murmur_hash3(id, 0, 0);
    // A tag that reads as an empty slot can be neither found nor stored.
    const int64_t length = tag == kNoTag ? 0 : lesser(max_probe, open);
    return {hash, tag, first, open, int64_t(hash % open), length};
  }

  FJ_INLINE Problem check(int64_t i, const Window& w) const {
    if (w.size) return {};
    return {kBadRegion, {i, size(i), offset(i), reserved, slot_count}};
  }

  FJ_INLINE int64_t find(const Window& w, bool stops_at_empty) const {
    for (int64_t j = 0; j < w.length; ++j) {
      const int64_t held = identities[w[j]];
      if (held == w.tag) return w[j];
      if (held == kNoTag && stops_at_empty) break;
    }
    return kNoSlot;
  }

  FJ_INLINE int64_t shared_slot(const Window& w) const {
    return reserved ? w.first + w.size + w.hash % reserved : w[0];
  }

  FJ_INLINE int64_t miss(const Window& w) const {
    return has_fallback && w.size ? shared_slot(w) : kNoSlot;
  }

  FJ_INLINE Problem operator()(int64_t i) const {
    const Window w = window(i);
    const int64_t slot = find(w, false);
    slots[i] = slot == kNoSlot ? miss(w) : slot;
    return check(i, w);
  }
};

// What fills both tables of an insertion at first. The id at position i bids -i.
constexpr int64_t kUnset = INT64_MIN, kKnownBid = 1;

// All occurrences of one unknown id in one region.
struct Newcomer {
  int64_t bid;          // of the first
  int64_t stale_below;  // unset unless one of them opts in
  int64_t slot;
};

struct Auction {
  int64_t slot, bid;
};

struct Insertion {
  SlotTable table;
  Integers metadata, uses, stamps, draws;  // or null
  int64_t hour, threshold, evicts, takes_oldest, opt_in_below;
  // Two hash tables. Neither gets more entries than there are ids, so each stays half empty.
  int64_t capacity;
  Newcomer* newcomers;
  Auction* auctions;
  int64_t *evicted, *evicted_count;

  FJ_INLINE int64_t work() const { return table.work(); }
  FJ_INLINE int64_t stamp(int64_t i) const { return stamps.data ? stamps[i] : hour; }
  FJ_INLINE int64_t after(int64_t cell) const { return cell + 1 < capacity ? cell + 1 : 0; }

  // Makes the entry if there is none.
  FJ_INLINE Newcomer& newcomer(int64_t i, const Window& w) const {
    for (int64_t cell = murmur_finalize(w.hash + w.first) % capacity;; cell = after(cell)) {
      int64_t bid = atomic::load(&newcomers[cell].bid);
      if (bid == kUnset) bid = atomic::replace(&newcomers[cell].bid, kUnset, -i);
      if (bid == kUnset || (table.ids[-bid] == table.ids[i] && table.offset(-bid) == w.first &&
                            table.size(-bid) == table.size(i))) {
        return newcomers[cell];
      }
    }
  }

  // Gives the highest bid before this one. A bid of kUnset only asks.
  FJ_INLINE int64_t offer(int64_t slot, int64_t bid) const {
    for (int64_t cell = murmur_finalize(uint64_t(slot)) % capacity;; cell = after(cell)) {
      Auction& auction = auctions[cell];
      int64_t held = atomic::load(&auction.slot);
      if (held == kUnset && bid == kUnset) return kUnset;
      if (held == kUnset) held = atomic::replace(&auction.slot, kUnset, slot);
      if (held != kUnset && held != slot) continue;
      return bid == kUnset ? atomic::load(&auction.bid) : atomic::raise(&auction.bid, bid);
    }
  }
};

// Four steps for `map`.
struct FindKnown : Insertion {
  int64_t count;

  FJ_INLINE Problem operator()(int64_t i) const {
    const Window w = table.window(i);
    const int64_t slot = table.slots[i] = table.find(w, true);
    if (slot != kNoSlot) {
      if (evicts && metadata[slot] < threshold) offer(slot, kKnownBid);
    } else if (w.size) {
      Newcomer& self = newcomer(i, w);
      atomic::raise(&self.bid, -i);
      if (!draws.data || draws[i] < opt_in_below) {
        atomic::raise(&self.stale_below, greater(lesser(threshold, stamp(i)), kUnset + 1));
      }
    }
    if (metadata.data && !metadata.wide && stamp(i) != int32_t(stamp(i))) {
      return {kStampOverflows, {i, stamp(i)}};
    }
    return table.check(i, w);
  }
};

struct BidForSlots : Insertion {
  int64_t count;

  // The slot that the policy prefers, among those that no earlier id has bid for.
  FJ_INLINE int64_t choose(const Window& w, int64_t bid, int64_t stale_below) const {
    int64_t choice = kNoSlot;
    for (int64_t j = 0; j < w.length; ++j) {
      const int64_t slot = w[j];
      const bool is_empty = table.identities[slot] == kNoTag;
      if (!is_empty && !(evicts && metadata[slot] < stale_below)) continue;
      if (offer(slot, kUnset) > bid) continue;
      if (is_empty || !takes_oldest) return slot;
      choice = slot, stale_below = metadata[slot];
    }
    return choice;
  }

  FJ_INLINE Problem operator()(int64_t i) const {
    if (table.slots[i] != kNoSlot) return {};
    for (int64_t bid = -i; bid != kUnset;) {
      const Window w = table.window(-bid);
      if (!w.length) break;
      const Newcomer& self = newcomer(-bid, w);
      if (self.bid != bid || self.stale_below == kUnset) break;
      const int64_t slot = choose(w, bid, self.stale_below);
      if (slot == kNoSlot) break;
      bid = lesser(bid, offer(slot, bid));
    }
    return {};
  }
};

struct StoreWinners : Insertion {
  int64_t count;

  FJ_INLINE Problem operator()(int64_t cell) const {
    const auto [slot, bid] = auctions[cell];
    if (slot == kUnset || bid == kKnownBid) return {};
    if (table.identities[slot] != kNoTag) {
      evicted[atomic::add(evicted_count, int64_t(1))] = slot;
      if (uses.data) uses.set(slot, 0);
    }
    const Window w = table.window(-bid);
    table.identities.set(slot, w.tag);
    newcomer(-bid, w).slot = slot;
    return {};
  }
};

struct RecordUses : Insertion {
  int64_t count;

  FJ_INLINE Problem operator()(int64_t i) const {
    int64_t slot = table.slots[i];
    bool is_own = true;
    if (slot == kNoSlot) {
      const Window w = table.window(i);
      if (!w.size) return {};
      const Newcomer& self = newcomer(i, w);
      is_own = self.stale_below != kUnset;
      slot = is_own ? self.slot : table.shared_slot(w);
      table.slots[i] = slot == kUnset ? table.miss(w) : slot;
      if (slot == kUnset) return {};
    }
    if (metadata.data) atomic::raise(metadata, slot, stamp(i));
    if (uses.data && is_own) atomic::add(uses, slot, 1);
    return {};
  }
};

struct InsertIds {
  Insertion all;

  template <class Steps>
  void operator()(Steps& steps) const {
    steps.map(FindKnown{all, all.table.count});
    steps.map(BidForSlots{all, all.table.count});
    steps.map(StoreWinners{all, all.capacity});
    steps.map(RecordUses{all, all.table.count});
  }
};

}  // namespace fj::ops
