"""The copy of blocks of columns between matrices, which permutes, regroups, and gives gradients."""

import array
from collections.abc import Sequence

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops import checks
from fbgemm_jit.ops.launch import (
    STRUCTS,
    Field,
    Integers,
    Operation,
    empty,
    has_no_data,
    run,
)
from fbgemm_jit.ops.segments import SHARED_MESSAGES
from fbgemm_jit.runtime.backends import backend_of
from fbgemm_jit.runtime.structs import Struct

# For `BlockCheck` in csrc/ops/column_blocks.h.
_MESSAGES = (
    *SHARED_MESSAGES,
    "there is no memory to plan a copy of {0} blocks",
    "the blocks in permute_list have {0} columns, but pooled_embs has {1}",
    "permutes[{0}, {1}] is {2}, but must be at least 0 and below {3}",
    "permutes[{0}, {1}] is {2} and its width is {3}, which do not fit a matrix of {4} columns",
)
COPY_POOLED = Operation("column_blocks", "column_blocks", "CopyBlocks<ops::PooledTable>", _MESSAGES)
COPY_LISTED = Operation("column_blocks", "column_blocks", "CopyBlocks<ops::ListedTable>", _MESSAGES)
UPLOAD = Operation("steps", "upload", "Upload")

# For `with_element` in csrc/ops/elements.h.
KINDS = {d: kind for kind, d in enumerate((*checks.REALS, torch.complex64, torch.complex128))}
# The dtypes of which a kernel can add blocks. Any dtype can be copied.
ADDABLE = (*KINDS, torch.uint8, torch.int8, torch.int16, *checks.INTEGERS)
_MATRIX = Struct("ops::Matrix", "width stride start address")
_BLOCK = Struct("ops::ColumnBlock", "from from_stride to to_stride start width order")
STRUCTS["column_blocks"] = _MATRIX, _BLOCK
pack_matrix = _MATRIX.packer()


def matrix(
    name: str, tensor: Tensor, device: torch.device, dtypes: tuple[torch.dtype, ...] | None = None
) -> Tensor:
    """Checks a matrix, and gives it with adjacent columns.

    Its rows may lie apart, as they do in the gradient of a concatenation.
    """
    if checks.check_tensor(name, tensor, 2, dtypes, device) or has_no_data(tensor):
        return tensor
    is_fit = tensor.stride(1) == 1 and tensor.device == device and not tensor.is_neg()
    return tensor if is_fit else checks.dense(name, tensor, device)


def matrices(
    name: str, tensors: Sequence[Tensor], dtypes: tuple[torch.dtype, ...] | None = None
) -> list[Tensor]:
    """Checks a list of at least one matrix, all of one device, dtype and number of rows."""
    if not tensors:
        raise InputError(f"{name} is empty, but needs at least one tensor")
    device = tensors[0].device
    first = matrix(f"{name}[0]", tensors[0], device, dtypes)
    checked, rows, same = [first], first.shape[0], (first.dtype,)
    for i in range(1, len(tensors)):
        checked.append(matrix(f"{name}[{i}]", tensors[i], device, same))
        size = tensors[i].shape[0]
        checks.require(
            size == rows, "{0}[{1}] has {2} rows, but {0}[0] has {3}", name, i, size, rows
        )
    return checked


def copy_blocks(
    operation: Operation,
    sources: Sequence[Tensor],
    widths: Sequence[int],
    reverse: bool,
    count: int,
    *table: Field,
    **names: str,
) -> list[Tensor]:
    """Matrices of `widths`, made of the `count` blocks that the fields of `table` describe.

    In `reverse`, the sources are the table's outputs.
    """
    first = sources[0]
    rows = first.shape[0]
    targets = [empty(first, (rows, width)) for width in widths]
    if has_no_data(first):
        return targets
    described, columns, scratch = array.array("q"), 0, None
    for source in sources:
        described.frombytes(pack_matrix(source.shape[1], source.stride(0), 0, source.data_ptr()))
    for target, width in zip(targets, widths, strict=True):
        described.frombytes(pack_matrix(width, width, columns, target.data_ptr()))
        columns += width
    if backend_of(first).is_gpu:
        words = 1 + len(described) + _BLOCK.words * count
        scratch = first.new_empty(words, dtype=torch.int64)
    size, address = first.itemsize, described.buffer_info()[0]
    shape = KINDS.get(first.dtype, -size), size, rows, columns, len(sources), len(targets)
    run(operation, first, count, *table, reverse, *shape, scratch, address, **names)
    return targets


def upload(like: Tensor, values: Sequence[int], dtype: torch.dtype = torch.int64) -> Tensor:
    """Makes a vector of `values` on the device of `like`.

    Unlike a copy it never waits, and a CUDA graph holds it.
    """
    result = like.new_empty(len(values), dtype=dtype)
    if not has_no_data(result):
        words = array.array("q", values)
        run(UPLOAD, result, len(words), words.buffer_info()[0], Integers(result))
    return result


def check_sizes(name: str, sizes: Sequence[int], most: int = 2**63 - 1) -> None:
    """Refuses sizes that are negative, or whose sum passes `most`."""
    for i, size in enumerate(sizes):
        checks.require(size >= 0, "{}[{}] is {}, but cannot be negative", name, i, size)
    total = sum(sizes)
    checks.require(total <= most, "the sum of {} is {}, but cannot pass {}", name, total, most)
