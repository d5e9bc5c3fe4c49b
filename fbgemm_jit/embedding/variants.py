"""Chooses the build of a kernel. Row counts, batch sizes and hyperparameters play no part."""

import dataclasses
import functools
import json
import math
from typing import Any, ClassVar, Literal, NamedTuple

import torch

from fbgemm_jit import jit
from fbgemm_jit.embedding.store.formats import DTYPE_NAMES, FORMATS, ROW_DTYPE_NAMES
from fbgemm_jit.embedding.store.journal import JOURNAL
from fbgemm_jit.embedding.store.keyed_rows import PROGRESS, TABLE
from fbgemm_jit.embedding.store.plan import Plan
from fbgemm_jit.embedding.store.served_keys import SERVED_KEYS
from fbgemm_jit.embedding.structs import (
    CALLS,
    CONTROL,
    FEATURE,
    KEYS_REQUEST,
    TABLE_ADDRESSES,
    TALLY,
)
from fbgemm_jit.optim.emit import emit
from fbgemm_jit.optim.rule import Node, Rule, Scope

Kind = Literal["lookup", "sample_gradient", "update", "remap", "renorm", "frequencies", "keys"]

# With no optimizer, the "update" writes each row's gradient into a tensor of zeros.
STORE_GRADIENT = Rule("", (), (Node("gradient", Scope.ELEMENT),), weight=0)
# These follow csrc/cpu/width.h.
_EXACT_WIDTHS = (8, 16, 32, 64, 128, 256)
_WIDTH_STEP = 16
# These follow csrc/cuda: the lanes of a warp, and the packs that each keeps in registers.
_WARP, _PACKS_PER_LANE = 32, 4
_PIECE_BYTES = 16
# By how much a norm that is summed in float32 may be off.
_NORM_ERROR = 2e-6
# Rows that are copied as they are stored go through the kernel as plain numbers.
_BYTES = "Codes<8>"


class Usage(NamedTuple):
    """What a call adds to its tables' plan in the choice of a kernel."""

    kind: Kind
    # Of the rows, or for "remap" of the remapping.
    dtype: torch.dtype
    ids: torch.dtype
    weighted: bool
    training: bool
    # The quantized tables that this kernel serves.
    format: str = ""


class _TableKernel(jit.Variant):
    """The base of the kernels that take a batch of some tables."""

    def assertions(self, backend: str) -> str:
        return "".join(
            each.assertions() for each in (CALLS[backend], FEATURE, TABLE_ADDRESSES, JOURNAL)
        )


@dataclasses.dataclass(frozen=True)
class _Embedding(_TableKernel):
    """The base of the kernels that read or write rows."""

    template = "embedding"
    optimizer: str = dataclasses.field(compare=False)
    rule: str = dataclasses.field(repr=False)
    weights: str
    output: str
    pooling: str
    # On the CPU, of every row; on CUDA, a bound on them. 0 stands for any.
    width: int
    # On the CPU, in place of `width`: a bound that every row is less than `_WIDTH_STEP` below.
    max_width: int
    # On CUDA, the columns that a thread moves at once.
    pack: int
    # Whether some table is in host memory, in a cache or in a file.
    placed: bool
    # Whether it has to pass over some table's padding.
    padded: bool

    def headers(self, backend: str) -> list[str]:
        is_cpu = backend == "cpu"
        for_files = ["cpu/read_ahead.h"] * (is_cpu and self.placed)
        if is_cpu and self.pooling == "max":
            return ["cpu/max_lookup.h", *for_files]
        return super().headers(backend) + ["cpu/padding.h"] * (is_cpu and self.padded) + for_files


@dataclasses.dataclass(frozen=True)
class Lookup(_Embedding):
    """The kernel of the forward pass."""

    kernel = "lookup"
    ids: str
    weighted: bool
    # On CUDA, whether other kernels write parts of the same output.
    mixed: bool
    # On CUDA, whether it `reads_pieces`.
    pieces: bool


@dataclasses.dataclass(frozen=True)
class SampleGradient(_Embedding):
    """The kernel for the gradient of `per_sample_weights`."""

    kernel = "sample_gradient"


@dataclasses.dataclass(frozen=True)
class Update(_Embedding):
    """The kernel that sums each row's gradient, and applies the rule or stores the result."""

    kernel = "update"
    weighted: bool
    stochastic_rounding: bool
    gradient: Literal["dense", "sparse", "squares"] | None


@dataclasses.dataclass(frozen=True)
class Renorm(_Embedding):
    """The kernel that applies `max_norm` before a lookup."""

    kernel = "renorm"
    # How far above its limit, as a fraction, a norm may be once the row is scaled and stored.
    rounding: float = dataclasses.field(repr=False)


class _EachId(_TableKernel):
    """The base of the kernels that run one of `csrc/common`'s algorithms on each id."""

    template = "each_id"
    algorithm: ClassVar[str]

    def headers(self, backend: str) -> list[str]:
        return [f"common/{self.algorithm}.h", f"{backend}/each_id.h"]

    def variables(self) -> dict[str, object]:
        return super().variables() | {"algorithm": self.algorithm}


@dataclasses.dataclass(frozen=True)
class Remap(_EachId):
    """The kernel that turns the ids of pruned and of served keyed tables into rows."""

    kernel, algorithm = "remap", "remapping"
    entries: str
    hashed: bool
    keyed: bool

    def headers(self, backend: str) -> list[str]:
        fast = ["cpu/keyed_remapping.h"] if self.keyed and backend == "cpu" else []
        return super().headers(backend) + fast

    def assertions(self, backend: str) -> str:
        return super().assertions(backend) + SERVED_KEYS.assertions()


@dataclasses.dataclass(frozen=True)
class Frequencies(_EachId):
    """The kernel that counts how often each id occurs, for `scale_grad_by_freq`."""

    kernel = algorithm = "frequencies"


@dataclasses.dataclass(frozen=True)
class Keys(_TableKernel):
    """Turns the keys of trained tables into rows. One build serves every table and option."""

    template = kernel = "keys"

    def assertions(self, backend: str) -> str:
        own = TABLE, PROGRESS, KEYS_REQUEST, CONTROL, TALLY
        return super().assertions(backend) + "".join(each.assertions() for each in own)


@dataclasses.dataclass(frozen=True)
class TableNeed:
    """A use of some tables. Two are equal if they lead to the same builds on either device."""

    plan: Plan = dataclasses.field(compare=False)
    usage: Usage = dataclasses.field(compare=False)
    # On CUDA, the columns that a thread moves at once. 0 stands for as many as aligned rows allow.
    pack: int = dataclasses.field(default=0, compare=False)
    _builds: object = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        variants = self.variant_for("cpu"), self.variant_for("cuda")
        object.__setattr__(self, "_builds", (variants, self.plan.has_cache, self.plan.output))

    def variant_for(self, backend: str) -> jit.Variant:
        plan, (kind, dtype, ids, weighted, training, format) = self.plan, self.usage
        if kind == "remap":
            return Remap(_integer_name(dtype), plan.remapping == "hash", plan.serves_keys)
        if kind == "frequencies":
            return Frequencies()
        if kind == "keys":
            return Keys()
        if backend == "cpu":
            (width, max_width), pack = _cpu_width(set(plan.dims_in(format)) - {0}), 0
        else:
            # The backward pass is built for the power of two that holds the widest row.
            pack = self.pack or widest_pack(plan, self.usage)
            width, max_width = 1 << (plan.max_dim - 1).bit_length(), 0
            width *= kind != "lookup" and width <= _WARP * _PACKS_PER_LANE * pack
        rule = plan.rule if plan.rule and plan.rule.scales_lookup(training) else None
        rule = (plan.rule or STORE_GRADIENT) if kind == "update" else rule
        types = _type_names(plan, dtype, format)
        head = rule.name if rule else "", _emit(rule), *types
        if kind == "renorm":
            rounding = _NORM_ERROR + (torch.finfo(dtype).eps / 2 if dtype.is_floating_point else 0)
            return Renorm(*head[:3], "float32", "none", 0, 0, pack, plan.is_placed, False, rounding)
        pooling = plan.pooling if kind == "lookup" or plan.sums_bags else "none"
        common = *head, pooling, width, max_width, pack
        # An unpooled lookup gives the padding's row like any other.
        traits = plan.is_placed, plan.has_padding and (kind, pooling) != ("lookup", "none")
        if kind == "lookup":
            is_mixed = bool(pack and plan.formats[1:])
            on_cuda = is_mixed, bool(pack) and reads_pieces(plan, format)
            return Lookup(*common, *traits, _integer_name(ids), weighted, *on_cuda)
        if kind == "sample_gradient":
            return SampleGradient(*common, *traits)
        if plan.rule is None:
            form: Any = "squares" if plan.gives_squares else "sparse" if plan.sparse else "dense"
            return Update(*common, *traits, weighted, False, form)
        rounds = plan.stochastic_rounding and dtype != torch.float32
        return Update(*common, *traits, weighted, rounds, None)

    def to_record(self) -> dict[str, Any]:
        # Neither a name nor a path chooses a kernel, and either may be private.
        tables = tuple(t._replace(name=None, path=t.path and "file") for t in self.plan.tables)
        usage = self.usage._asdict()
        usage |= {key: str(usage[key]).removeprefix("torch.") for key in ("dtype", "ids")}
        text = dataclasses.replace(self.plan, tables=tables, feature_names=(), poolings=()).text
        row_format = usage.pop("format")
        return {
            "usage": usage,
            "pack": self.pack,
            "row_format": row_format,
            "tables": json.loads(text),
        }


def _cpu_width(dims: set[int]) -> tuple[int, int]:
    """Gives a CPU kernel's `width` and `max_width`.

    Widths that take the same number of vectors share a kernel that keeps a row in registers. So
    there are few builds for any number of widths. Wider or mixed rows share one that loops.
    """
    if len(dims) == 1 and max(dims) in _EXACT_WIDTHS:
        return max(dims), 0
    bound, *others = {dim + -dim % _WIDTH_STEP for dim in dims}
    return 0, 0 if others or bound > _EXACT_WIDTHS[-1] else bound


def element_bits(plan: Plan, format: str) -> int:
    """Gives how wide a kernel takes the elements of a quantized row to be."""
    return 8 if plan.output == "stored" else FORMATS[format].bits


def reads_pieces(plan: Plan, format: str) -> bool:
    """Whether a CUDA thread takes 16 bytes of a quantized row, whichever columns those hold."""
    is_narrow = bool(format) and FORMATS[format].bits <= 8
    return is_narrow and plan.sums_bags and _row_alignment(plan, format) % _PIECE_BYTES == 0


def columns_read(plan: Plan, format: str) -> list[int]:
    """Gives the columns that a CUDA lookup reads of each feature.

    That is `dims_in`, but a lookup in pieces counts scaling and padding as columns too.
    """
    dims = plan.dims_in(format)
    if not reads_pieces(plan, format):
        return dims
    _, bits, head_bytes, _ = FORMATS[format]
    before, piece = 8 * head_bytes // bits, 8 * _PIECE_BYTES // bits
    return [dim and -(-(before + dim) // piece) * piece for dim in dims]


def _row_alignment(plan: Plan, format: str) -> int:
    """Gives the bytes that the start of every row in this format is a multiple of."""
    # Tables that are not aligned start wherever the rows of the others end.
    before = [t for t in plan.tables if t.format == format or plan.table_alignment == 1]
    return math.gcd(*(plan.row_stride(table, torch.uint8) for table in before))


def widest_pack(plan: Plan, usage: Usage) -> int:
    """Gives how many columns a CUDA thread may move at once, if the tensors are aligned."""
    if not usage.format:
        # The backward pass keeps several fp32 values for each column, so its packs stay at four.
        widest = 8 if usage.kind == "lookup" and usage.dtype != torch.float32 else 4
        return math.gcd(widest, plan.common_dim)
    bits = element_bits(plan, usage.format)
    pack = math.gcd(4 if bits == 32 else 8, *plan.dims_in(usage.format))
    alignment = _row_alignment(plan, usage.format)
    # A row's codes follow its four bytes of scaling, so no access to a pack is wider than that.
    is_scaled = FORMATS[usage.format].head_bytes and plan.output != "stored"
    while alignment % min(pack * bits // 8, 4 if is_scaled else 16):
        pack //= 2
    return pack


def _type_names(plan: Plan, dtype: torch.dtype, format: str) -> tuple[str, str]:
    """Names the C++ types of the rows and of the output."""
    if plan.output == "stored":
        return _BYTES, _BYTES
    output = DTYPE_NAMES[plan.kernel_output(dtype)]
    if not format:
        return ROW_DTYPE_NAMES[dtype], output
    _, bits, head_bytes, floats = FORMATS[format]
    fp8 = f"float8<{plan.fp8_exponent_bits:d}, {plan.fp8_exponent_bias:d}>"
    return DTYPE_NAMES[floats] if floats else f"nbit<{bits}>" if head_bytes else fp8, output


def _integer_name(dtype: torch.dtype) -> str:
    return "int64" if dtype is torch.int64 else "int32"


@functools.lru_cache(16)
def _emit(rule: Rule | None) -> str:
    return emit(rule) if rule else ""
