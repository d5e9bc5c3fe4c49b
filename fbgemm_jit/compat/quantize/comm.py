"""`QuantizedCommCodec`, which shrinks the tensors of a collective."""

import dataclasses
import logging
import os
from typing import TypeVar

import torch
from torch import Tensor

from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.compat.quantize import floats
from fbgemm_jit.compat.quantize.mx4 import RoundingMode
from fbgemm_jit.errors import InputError

MX_GROUP_SIZE_DEFAULT = ROW_DIM_DEFAULT = 32
# The format of FP8 without rows.
ebits, mbits, bias = 4, 3, 15
max_pos = floats.largest_hfp8(ebits, mbits, bias)

_Value = TypeVar("_Value")
_PRECISIONS = tuple(map(SparseType, ("fp32", "fp16", "bf16", "fp8", "int8", "mx4")))
_NO_CONTEXT = "this precision needs the context from create_context()"


def none_throws(optional: _Value | None, message: str = "Unexpected `None`") -> _Value:
    """Gives its argument, or raises an AssertionError if that is None."""
    if optional is None:
        raise AssertionError(message)
    return optional


@dataclasses.dataclass
class QuantizationContext:
    """The sizes and the rounding with which one collective's tensors are encoded."""

    row_dim: int = ROW_DIM_DEFAULT
    # The bytes of an encoded row, which `encode` leaves for `decode`.
    row_dim_quant: int = -1
    mx_group_size: int = MX_GROUP_SIZE_DEFAULT
    rounding_mode: RoundingMode | None = RoundingMode.even
    padded_dim_sum_per_rank: list[int] | None = None


class QuantizedCommCodec:
    """Encodes and decodes the tensors of a collective in a smaller format.

    The context, not the codec, gives the width of a row or group.
    """

    def __init__(
        self,
        comm_precision: SparseType,
        loss_scale: float | None = None,
        row_dim: int | None = None,
        is_fwd: bool = True,
        rounding_mode: RoundingMode | None = None,
        output_dtype: SparseType | None = None,
    ) -> None:
        if loss_scale is not None and comm_precision not in (SparseType.FP16, SparseType.BF16):
            logging.getLogger(__name__).warning("loss_scale has no effect on %s", comm_precision)
            loss_scale = None
        if comm_precision == SparseType.MX4:
            row_dim = MX_GROUP_SIZE_DEFAULT if row_dim is None else row_dim
            rounding_mode = RoundingMode.even if rounding_mode is None else rounding_mode
        self._comm_precision, self._output_dtype = comm_precision, output_dtype
        self._loss_scale, self._is_fwd, self._rounding_mode = loss_scale, is_fwd, rounding_mode
        self._row_dim = -1 if row_dim is None else row_dim

    @property
    def quantized_dtype(self) -> torch.dtype:
        """The dtype of an encoded tensor."""
        return self._comm_precision.as_dtype()

    def create_context(self) -> QuantizationContext | None:
        """Makes a context with this codec's settings."""
        context = QuantizationContext()
        if self._comm_precision in (SparseType.FP8, SparseType.MX4):
            context.row_dim = self._row_dim
        if self._comm_precision == SparseType.MX4:
            context.mx_group_size, context.rounding_mode = self._row_dim, self._rounding_mode
        return context

    def encode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        """Turns a tensor into the format that is sent."""
        precision = self._precision()
        if rowwise := self._rowwise_context(ctx):
            width = rowwise.row_dim
            rows = input_tensor.reshape(-1, width) if width > 0 else input_tensor
            if precision == SparseType.INT8:
                encoded: Tensor = torch.ops.fbgemm_jit.FloatToFused8BitRowwiseQuantized(rows)
            else:
                encoded = torch.ops.fbgemm_jit.FloatToFP8RowwiseQuantized(rows, self._is_fwd)
            rowwise.row_dim_quant = encoded.shape[-1]
            return encoded.flatten()
        if precision == SparseType.MX4:
            ctx = ctx or QuantizationContext()
            return floats.fp32_to_mx4(
                input_tensor, ctx.mx_group_size, rounding_mode=ctx.rounding_mode
            ).flatten()
        if precision == SparseType.FP8:
            return floats.fp32_to_hfp8_with_clamp(input_tensor, ebits, mbits, bias)
        scaled = input_tensor if self._loss_scale is None else input_tensor * self._loss_scale
        if precision == SparseType.FP16:
            return floats.fp32_to_fp16_with_clamp(scaled)
        if precision == SparseType.BF16:
            return floats.fp32_to_bf16_with_clamp(scaled)
        return input_tensor

    def decode(self, input_tensor: Tensor, ctx: QuantizationContext | None = None) -> Tensor:
        """Turns a tensor that was received back into floats."""
        precision = self._precision()
        if rowwise := self._rowwise_context(ctx):
            if rowwise.row_dim_quant < 0:
                raise InputError("decode needs the context that encode was given")
            rows = input_tensor.reshape(-1, rowwise.row_dim_quant)
            if precision == SparseType.INT8:
                values: Tensor = torch.ops.fbgemm_jit.Fused8BitRowwiseQuantizedToFloat(rows)
            else:
                dtype = (self._output_dtype or SparseType.FP32).as_int()
                values = torch.ops.fbgemm_jit.FP8RowwiseQuantizedToFloat(rows, self._is_fwd, dtype)
            return values.flatten()
        if precision == SparseType.MX4:
            size = (ctx or QuantizationContext()).mx_group_size
            return floats.mx4_to_float(input_tensor, size, output_dtype=self._output_dtype)
        if input_tensor.dtype != self.quantized_dtype:
            raise AssertionError(f"expected {self.quantized_dtype}, not {input_tensor.dtype}")
        if precision == SparseType.FP8:
            return floats.hfp8_to_fp32(input_tensor, ebits, bias)
        # FBGEMM divides before it widens, and so rounds twice.
        scale = self._loss_scale
        return (input_tensor if scale is None else input_tensor / scale).float()

    def calc_quantized_size(self, input_len: int, ctx: QuantizationContext | None = None) -> int:
        """Gives the length of the encoding of so many values."""
        if self._comm_precision == SparseType.MX4:
            size = none_throws(ctx, _NO_CONTEXT).mx_group_size
            if input_len % size:
                raise AssertionError(f"{input_len} values do not fill groups of {size}")
            return input_len // size * (size // 2 + 1)
        if self._comm_precision == SparseType.INT8 or self._is_rowwise_fp8():
            size = none_throws(ctx, _NO_CONTEXT).row_dim
            torch._check(input_len % size == 0, lambda: "input_len is no multiple of row_dim")
            return input_len // size * (size + -size % 4 + 8)
        return input_len

    def padded_size(
        self,
        input_tensor: Tensor,
        dim_per_rank: list[int],
        my_rank: int,
        qcomm_ctx: QuantizationContext,
    ) -> tuple[int, int]:
        """Gives this rank's width in whole groups or rows, and how much of that is padding."""
        if input_tensor.ndim == 1:
            return input_tensor.shape[0], 0
        if self._comm_precision == SparseType.MX4:
            size = qcomm_ctx.mx_group_size
        elif self._is_rowwise_fp8() and int(os.getenv("TORCHREC_ENABLE_FP8_ROWWISE_PADDING", "0")):
            size = qcomm_ctx.row_dim
        else:
            return input_tensor.shape[1], 0
        width = dim_per_rank[my_rank]
        if input_tensor.shape[1:] != (width,):
            raise AssertionError(f"expected a matrix of {width} columns, not {input_tensor.shape}")
        padded = qcomm_ctx.padded_dim_sum_per_rank = [dim + -dim % size for dim in dim_per_rank]
        return padded[my_rank], padded[my_rank] - width

    def _precision(self) -> SparseType:
        if self._comm_precision not in _PRECISIONS:
            raise InputError(f"collectives cannot be quantized to {self._comm_precision}")
        return self._comm_precision

    def _is_rowwise_fp8(self) -> bool:
        return self._comm_precision == SparseType.FP8 and self._row_dim > 0

    def _rowwise_context(self, ctx: QuantizationContext | None) -> QuantizationContext | None:
        """Gives the context if each row has its own scale, and otherwise None."""
        if self._comm_precision == SparseType.INT8:
            return none_throws(ctx, _NO_CONTEXT)
        return ctx if self._comm_precision == SparseType.FP8 and ctx and ctx.row_dim > 0 else None
