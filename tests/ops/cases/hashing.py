import torch

from tests.ops.cases import case

WORD = 2**64


def hashed(x, y=0, seed=0):
    """MurmurHash3_x64_128 of one block, with the halves XORed."""

    def rotated(value, bits):
        high, low = divmod(value % WORD << bits, WORD)
        return high + low

    def finalized(value):
        for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53, 1):
            value = (value ^ value >> 33) * factor % WORD
        return value

    c1, c2, seed = 0x87C37B91114253D5, 0x4CF5AD432745937F, seed % WORD
    h1 = (rotated(seed ^ rotated(x * c1, 31) * c2, 27) + seed) * 5 + 0x52DCE729
    h2 = (rotated(seed ^ rotated(y * c2, 33) * c1, 31) + h1) * 5 + 0x38495AB5
    h1 = ((h1 ^ 16) + (h2 ^ 16)) % WORD
    h1, h2 = finalized(h1), finalized((h1 + (h2 ^ 16)) % WORD)
    return ((h1 + h2) ^ (h1 + h2 + h2)) % WORD


def signed_hash(input, y, seed):
    return torch.tensor((hashed(int(input), y, seed) + 2**63) % WORD - 2**63)


@case("murmur_hash3", reference=signed_hash)
def _(draw):
    while True:
        x, y, seed = (draw.getrandbits(bits) - 2 ** (bits - 1) for bits in (32, 64, 64))
        if not draw.for_wheel or hashed(x, y, seed) < 2**63:
            dtype = torch.int64 if draw.for_wheel else draw.int
            return {"input": torch.tensor([x], dtype=dtype), "y": y, "seed": seed}


def empty_table(size, support_evict, device, long_type):
    column = -torch.ones(size, 1, dtype=torch.int32)
    return column.long() if long_type else column, column if support_evict else None


@case("create_zch_buffer", reference=empty_table)
def _(draw):
    return {
        "size": draw.size(),
        "support_evict": draw.flag(),
        "device": torch.device("cpu") if draw.flag() else None,
        "long_type": draw.flag(),
    }


def slots_of(input, identities, max_probe, readonly=False, disable_fallback=False, **given):
    """Known ids keep their slots, and then the others take theirs in order."""
    count, held = len(input), identities[:, 0].tolist()

    def listed(name, default, length=count):
        return [default] * length if given.get(name) is None else given[name].flatten().tolist()

    ages, uses = listed("metadata", 0, len(held)), listed("runtime_meta", 0, len(held))
    stamps, draws = listed("input_metadata", 0), listed("opt_in_rands", -9)
    threshold, takes_oldest = given.get("eviction_threshold", -1), given.get("eviction_policy")
    evicts = not readonly and (threshold > 0 or takes_oldest)
    reserved = max(given.get("num_reserved_slots", 0), 0)
    places = {}
    regions = listed("offsets", 0), listed("local_sizes", len(held))
    for i, key in enumerate(zip(input.tolist(), *regions, strict=True)):
        places.setdefault(key, []).append(i)

    def plan(id, first, size):
        tag, hash, size = id, hashed(id), size - reserved
        if input.itemsize > identities.itemsize:
            tag = abs(id) % (2**31 - 1) * (-1 if id < 0 else 1)
        window = [first + (hash + j) % size for j in range(max_probe if tag != -1 else 0)]
        return tag, window, first + (size + hash % reserved if reserved else hash % size)

    own, evicted, stamped, slots = {}, [], [], [None] * count
    for key in places:
        tag, window, _ = plan(*key)
        slot = next((s for s in window if held[s] == tag or (held[s] == -1 and not readonly)), None)
        if slot is not None and held[slot] == tag:
            own[key] = slot
    taken = set(own.values())
    for key, positions in places.items():
        tag, window, shared = plan(*key)
        opted_in = [stamps[i] for i in positions if draws[i] < given.get("opt_in_prob", -1)]
        if key not in own and opted_in and not readonly:
            limit = min(threshold, max(opted_in)) if evicts else -WORD
            free = [s for s in window if s not in taken and (held[s] == -1 or ages[s] < limit)]
            if takes_oldest:
                free.sort(key=lambda s: -WORD if held[s] == -1 else ages[s])
            for slot in free[:1]:
                if held[slot] != -1:
                    evicted.append(slot)
                    uses[slot] = 0
                held[slot] = tag
                own[key] = slot
                taken.add(slot)
        for i in positions:
            slots[i] = own.get(key, -1 if disable_fallback and opted_in else shared)
            if key in own:
                uses[slots[i]] += 1
            if key in own or not opted_in:
                stamped.append(i)
    for i in stamped:
        ages[slots[i]] = max(ages[slots[i]], stamps[i])
    columns = (identities, held), (given.get("metadata"), ages), (given.get("runtime_meta"), uses)
    for tensor, values in columns:
        if tensor is not None and not readonly:
            tensor[:, 0] = torch.tensor(values)
    evicted = torch.tensor(sorted(evicted), dtype=torch.int64) if evicts else None
    return torch.tensor(slots, dtype=torch.int64), evicted


def hash_call(draw, count, size):
    """Ids that repeat and compete, for a table in which some are known."""
    wide = torch.int64 if draw.for_wheel else draw.int
    pool = draw.ints(2**31, size + 2, least=-(2**31))
    pool = pool * 1001 if draw.int is torch.int64 else pool
    narrow = draw.flag() or (draw.for_wheel and draw.int is torch.int32)
    call = {
        "input": pool,
        "identities": torch.full((size, 1), -1, dtype=torch.int32 if narrow else torch.int64),
        "max_probe": draw.choice([1, 3, 5, 40]),
        "circular_probe": True,
        "disable_fallback": draw.flag(),
    }
    if draw.flag():
        call |= {"opt_in_prob": 60, "num_reserved_slots": draw.randint(1, 2)}
    if draw.flag():
        call["local_sizes"] = torch.full(pool.shape, size // 2, dtype=wide)
        call["offsets"] = draw.ints(3, len(pool), dtype=wide) * (size // 4)

    def with_ids(chosen):
        names = [name for name in ("input", "local_sizes", "offsets") if name in call]
        return call | {name: call[name][chosen] for name in names}

    slots_of(**with_ids(slice(draw.randint(size // 4, size))))
    call["identities"][draw.randrange(size)] = -1
    call = with_ids(draw.ints(len(pool), count, dtype=torch.int64))
    if draw.for_wheel or draw.random() < 0.2:
        return call | {"readonly": True}
    if "opt_in_prob" in call and draw.flag():
        call["opt_in_rands"] = draw.ints(100, count)
    if draw.flag():
        call["runtime_meta"] = draw.ints(9, size, 1)
    if draw.random() < 0.75:
        call["metadata"] = draw.ints(9, size, 1, least=-1, dtype=draw.flag() and torch.int32)
        call["input_metadata"] = draw.ints(12, count)
        call |= {"eviction_threshold": draw.randint(0, 9), "eviction_policy": draw.randint(0, 1)}
    return call


def evicts(eviction_threshold=-1, eviction_policy=0, **_):
    return eviction_threshold > 0 or eviction_policy == 1


@case("zero_collision_hash", reference=slots_of, waits=evicts)
def _(draw):
    return hash_call(draw, draw.size(30), draw.randint(6, 20))
