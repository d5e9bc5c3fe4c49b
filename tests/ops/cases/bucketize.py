import bisect

import torch

from tests.ops.cases import bags_of, case, offsets_of


def rank_and_id(u, ranks, size, blocks, boundaries):
    if boundaries is None:
        per_rank = blocks // ranks
        if u < size * blocks:
            return divmod(u, size * per_rank)
        return u % blocks // per_rank, u // blocks
    if not size:
        return bisect.bisect(boundaries, u % blocks * boundaries[-1] // blocks) - 1, u // blocks
    if u >= boundaries[-1]:
        return u % ranks, u // ranks
    rank = bisect.bisect(boundaries, u) - 1
    return rank, u - boundaries[rank]


def bucketized(
    lengths,
    indices,
    bucketize_pos,
    my_size,
    sequence=False,
    block_sizes=(0,),
    weights=None,
    batch_size_per_feature=None,
    block_bucketize_pos=None,
    keep_orig_idx=False,
    total_num_blocks=None,
    keep_orig_idx_per_feature=None,
    return_bucket_mapping=False,
    **_hints,
):
    bags, features, modulus = lengths.numel(), len(block_sizes), 256**indices.itemsize
    batches = batch_size_per_feature
    if batches is None:
        batches = [bags // features for _ in block_sizes]
    owners = [t for t, batch in enumerate(batches) for _ in range(batch)]
    entries = []
    for j, (t, bag) in enumerate(zip(owners, bags_of(indices, lengths), strict=True)):
        blocks = my_size if total_num_blocks is None else int(total_num_blocks[t])
        boundaries = block_bucketize_pos[t].tolist() if block_bucketize_pos else None
        keeps = keep_orig_idx if keep_orig_idx_per_feature is None else keep_orig_idx_per_feature[t]
        for position, old in enumerate(bag.tolist()):
            rank, new = rank_and_id(old % modulus, my_size, int(block_sizes[t]), blocks, boundaries)
            signed = (new + modulus // 2) % modulus - modulus // 2
            entries.append((rank * bags + j, old if keeps else signed, position, rank))
    buckets, ids, positions, ranks = torch.tensor(entries, dtype=torch.int64).view(-1, 4).T
    order = buckets.argsort(stable=True)
    return (
        buckets.bincount(minlength=my_size * bags).to(lengths.dtype),
        ids[order].to(indices.dtype),
        None if weights is None else weights[order],
        positions[order].to(indices.dtype) if bucketize_pos else None,
        order.argsort().to(indices.dtype) if sequence else None,
        ranks.to(indices.dtype) if sequence and return_bucket_mapping else None,
    )


def features(draw, bags, length_dtype):
    lengths = draw.lengths(bags, dtype=length_dtype)
    count, limits = int(lengths.sum()), torch.iinfo(draw.int)
    huge = draw.ints(limits.max, count, least=limits.min)
    weights = draw.floats(count, dtype=draw.for_wheel and torch.float32)
    return {
        "lengths": lengths,
        "indices": torch.where(draw.ints(5, count) > 0, draw.ints(40, count, least=-2), huge),
        "bucketize_pos": draw.flag(),
        "my_size": draw.size(5, least=1),
        "weights": weights if draw.flag() else None,
    }


@case("bucketize_sparse_features", reference=lambda **all: bucketized(**all)[:4])
def _(draw):
    return features(draw, draw.size(), draw.int)


@case("block_bucketize_sparse_features", reference=lambda **all: bucketized(**all)[:5])
def blocks(draw):
    count, is_uneven = draw.size(4), draw.flag()
    length_dtype = draw.choice([torch.int32, torch.int64])
    batches = draw.lengths(count, most=3, dtype=length_dtype)
    arguments = features(draw, int(batches.sum()) if is_uneven else count * 3, length_dtype)
    ranks = arguments["my_size"]
    arguments |= {
        "sequence": draw.flag(),
        "block_sizes": draw.ints(6, count),
        "keep_orig_idx": draw.random() < 0.3,
    }
    if is_uneven:
        arguments |= {"batch_size_per_feature": batches, "max_B": draw.choice([-1, 3])}
    if draw.flag():
        arguments["total_num_blocks"] = ranks * draw.ints(4, count, least=1)
    if draw.random() < 0.4:
        widths = [draw.lengths(ranks, most=8) for _ in range(count)]
        for tensor in widths:
            tensor[draw.randrange(ranks)] += 1
        arguments["block_bucketize_pos"] = [offsets_of(tensor) for tensor in widths]
        if draw.flag():
            arguments["total_num_blocks"] = draw.ints(9, count, least=1)
    if draw.random() < 0.3:
        arguments["keep_orig_idx_per_feature"] = draw.ints(2, count).bool()
    return arguments


@case("block_bucketize_sparse_features_inference", reference=bucketized)
def _(draw):
    arguments = blocks(draw)
    may_map = arguments["sequence"] or not draw.for_wheel
    return arguments | {"return_bucket_mapping": may_map and draw.random() < 0.7}


@case("block_bucketize_sparse_features_2d_weights", reference=lambda **all: bucketized(**all)[:5])
def _(draw):
    arguments, width = blocks(draw), draw.size(4)
    weights = draw.floats(len(arguments["indices"]), width)
    return arguments | {"weights": weights, "weights_dim": width}


def places(lengths, bucketized_lengths, bucket_mapping):
    buckets = bucket_mapping * len(lengths) + torch.repeat_interleave(lengths)
    return buckets.argsort(stable=True).argsort().to(bucket_mapping.dtype)


@case("populate_bucketized_permute", reference=places)
def _(draw):
    arguments = features(draw, draw.size(), draw.choice([torch.int32, torch.int64]))
    new_lengths, *_, ranks = bucketized(**arguments, sequence=True, return_bucket_mapping=True)
    lengths = arguments["lengths"]
    return {"lengths": lengths, "bucketized_lengths": new_lengths, "bucket_mapping": ranks}
