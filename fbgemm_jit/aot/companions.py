"""Adds the operators that tables may call, which one run on one device need not have shown."""

from collections.abc import Iterable, Iterator

import torch

from fbgemm_jit.embedding.keyed.in_use import EVICT_IDLE
from fbgemm_jit.embedding.store import cache, key_index
from fbgemm_jit.embedding.variants import TableNeed
from fbgemm_jit.jit.needs import Need
from fbgemm_jit.ops import codecs
from fbgemm_jit.ops.launch import FALLBACKS, Operation
from fbgemm_jit.ops.pooled.blocks import UPLOAD
from fbgemm_jit.ops.segments import SELECT_SEGMENTS
from fbgemm_jit.ops.tbe.bounds import CHECK_BOUNDS

_ENCODE, _DECODE = (
    codecs.operation(primitive, codecs.Fused8().struct, torch.float32, "Even")
    for primitive in ("encode_rows", "decode_rows")
)


def with_companions(wanted: Iterable[Need]) -> Iterator[Need]:
    """Gives these needs, each followed by the operators that its tables may call."""
    for need in wanted:
        yield need
        yield from FALLBACKS.get(need, ()) if isinstance(need, Operation) else ()
        if not isinstance(need, TableNeed):
            continue
        # The drop-in's tables look like any others here. On the CPU only a bad batch calls this.
        yield CHECK_BOUNDS
        plan = need.plan
        yield from cache.OPERATIONS if plan.has_cache else ()
        yield from (key_index.USE,) if plan.has_keys else ()
        yield from (EVICT_IDLE,) if plan.trains_keys else ()
        # Several lookups of one update are made into one batch.
        yield from (UPLOAD, SELECT_SEGMENTS) if plan.rule else ()
        if plan.is_quantized:
            yield from (_ENCODE,) if plan.output == "uint8" else ()
        elif need.usage.dtype is torch.uint8:
            yield from (_ENCODE, _DECODE)
