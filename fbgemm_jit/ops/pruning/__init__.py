"""Pruning of quantized tables, and their update in place."""

from fbgemm_jit.ops.pruning import maps, rowwise, update

__all__ = ["maps", "rowwise", "update"]
