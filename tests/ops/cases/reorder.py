import torch

from tests.ops.cases import bags_of, case, join, offsets_of


def regrouped(bags, batch_offsets, broadcasts, max_batch_size=0, padding=None):
    ads = batch_offsets.diff().tolist()
    each = len(ads) if broadcasts else sum(ads)
    features, given = [[] for _ in range(len(bags) // max(each, 1))], iter(bags)
    for count in ads:
        for feature in features:
            feature += [next(given)] * count if broadcasts else [next(given) for _ in range(count)]
    pads = [padding] * (max_batch_size - sum(ads))
    return [bag for feature in features for bag in feature + pads]


def reordered_lengths(
    cat_ad_lengths, batch_offsets, num_ads_in_batch, broadcast_lengths, max_batch_size
):
    bags = regrouped(cat_ad_lengths.tolist(), batch_offsets, broadcast_lengths, max_batch_size, 0)
    return cat_ad_lengths.new_tensor(bags)


def reordered(offsets, values, batch_offsets, broadcasts=False):
    return join(regrouped(bags_of(values, offsets.diff()), batch_offsets, broadcasts), values)


def batch(draw, broadcasts, pads=False):
    """The arguments of `reorder_batched_ad_lengths`, and the number of features."""
    ads, features = draw.lengths(draw.size(4, least=1), most=3), draw.size(3)
    total = int(ads.sum())
    return {
        "cat_ad_lengths": draw.lengths(features * (len(ads) if broadcasts else total)),
        "batch_offsets": offsets_of(ads, draw.for_wheel and torch.int32),
        "num_ads_in_batch": total,
        "broadcast_lengths": broadcasts,
        "max_batch_size": total + draw.size(2) if pads and total else 0,
    }, features


@case("reorder_batched_ad_lengths", reference=reordered_lengths)
def _(draw):
    broadcasts = draw.flag()
    arguments, _ = batch(draw, broadcasts, draw.flag() and not (broadcasts and draw.for_wheel))
    if draw.random() < 0.3:
        arguments["cat_ad_lengths"] = draw.floats(len(arguments["cat_ad_lengths"]))
    return arguments


def ids(draw, ads):
    offsets = offsets_of(ads["cat_ad_lengths"])
    count = int(offsets[-1])
    return {
        "cat_ad_offsets": offsets,
        "cat_ad_indices": draw.ints(99, count) if draw.flag() else draw.floats(count),
        "reordered_cat_ad_offsets": offsets_of(reordered_lengths(**ads)),
        "batch_offsets": ads["batch_offsets"],
        "num_ads_in_batch": ads["num_ads_in_batch"],
        "broadcast_indices": ads["broadcast_lengths"],
    }


def reordered_ids(cat_ad_offsets, cat_ad_indices, batch_offsets, broadcast_indices, **_):
    values = torch.cat(cat_ad_indices) if isinstance(cat_ad_indices, list) else cat_ad_indices
    return reordered(cat_ad_offsets, values, batch_offsets, broadcast_indices)


@case("reorder_batched_ad_indices", reference=reordered_ids)
def _(draw):
    arguments = ids(draw, batch(draw, draw.flag())[0])
    if arguments["broadcast_indices"]:
        arguments["num_indices_after_broadcast"] = int(arguments["reordered_cat_ad_offsets"][-1])
    return arguments


@case("cat_reorder_batched_ad_indices", reference=reordered_ids)
def _(draw):
    ads, features = batch(draw, draw.flag(), draw.flag())
    arguments, starts = ids(draw, ads), ads["batch_offsets"].long()
    first_bags = features * (torch.arange(len(starts)) if ads["broadcast_lengths"] else starts)
    parts = bags_of(arguments["cat_ad_indices"], arguments["cat_ad_offsets"][first_bags].diff())
    return arguments | {
        "cat_ad_indices": [part.clone() for part in parts],
        "total_num_indices": int(arguments["reordered_cat_ad_offsets"][-1]),
        "max_batch_size": ads["max_batch_size"],
    }


def reordered_rows(cat_sequence_embeddings_offsets, cat_sequence_embeddings, batch_offsets, **_):
    return reordered(cat_sequence_embeddings_offsets, cat_sequence_embeddings, batch_offsets)


@case("reorder_batched_sequence_embeddings", reference=reordered_rows)
def _(draw):
    arguments = ids(draw, batch(draw, False)[0])
    return {
        "cat_sequence_embeddings_offsets": arguments["cat_ad_offsets"],
        "cat_sequence_embeddings": draw.floats(len(arguments["cat_ad_indices"]), draw.size()),
        "reordered_cat_sequence_embeddings_offsets": arguments["reordered_cat_ad_offsets"],
        "batch_offsets": arguments["batch_offsets"].to(draw.int),
        "num_items_in_batch": arguments["num_ads_in_batch"],
    }
