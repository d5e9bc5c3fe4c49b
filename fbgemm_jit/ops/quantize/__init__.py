"""The Quantize family. Importing it declares the operators."""

from fbgemm_jit.ops.quantize import floats, fused, mx

__all__ = ["floats", "fused", "mx"]
