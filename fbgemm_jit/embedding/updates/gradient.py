"""The anchor's `.grad`, by which clipping, unscaling and `zero_grad` reach the rows' gradient."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_leaves, tree_map_only

from fbgemm_jit.embedding.updates.pending import Pending
from fbgemm_jit.errors import InputError

# What asks about the tensor and not its values. `shape` is not among them.
_DESCRIBING = frozenset(
    """
    device is_cpu is_cuda is_meta is_sparse layout requires_grad grad_fn is_leaf ndim dim _version
    _base __hash__ is_floating_point is_complex is_contiguous get_device requires_grad_ detach_
    """.split()  # noqa: SIM905
)
_SHAPES = "shape", "size", "numel", "nelement", "__len__"
_MULTIPLYING = "mul_", "__imul__", "mul", "__mul__", "__rmul__"
_DIVIDING = "div_", "__itruediv__", "__idiv__", "div", "__truediv__"
_ADDING = "add_", "__iadd__", "add", "__add__"
_LIMITING = "clamp", "clamp_min", "clamp_max", "clip", "nan_to_num"
_NORMS = "norm", "linalg_vector_norm"
# What an optimizer's own step may do to the gradient before it decides to use it.
_GUARDING = *(f"{name}_" for name in _LIMITING), *_NORMS, "isfinite", "isnan", "isinf"
_ONLY_USED_ROWS = "the gradient of fused tables has only the rows that were used"


class RowGradient(Tensor):
    """Acts as the vector of the summed gradients of all rows that have any.

    That vector is written out only for a function that needs it, which scaling and the L2 norm do
    not. To C++ code, such as autograd's and DDP's, this is NaN in the shape of its parameter.

    That of a fused weight acts as the whole matrix, and becomes one if a function needs that.
    """

    pending: Pending
    # The same tensor, as a plain one.
    plain: Tensor
    # If so, it has taken the place of `pending`, whose rows were those of `ids`.
    matrix: Tensor | None = None
    ids: Tensor | None = None

    @staticmethod
    def of(pending: Pending, like: Tensor) -> "RowGradient":
        """Makes the `.grad` that shows a pending gradient, for a parameter of this form."""
        plain = _placeholder(like.shape, like.dtype, like.device)
        gradient: RowGradient = Tensor._make_subclass(RowGradient, plain)
        gradient.pending, gradient.plain = pending, plain
        return gradient

    @property
    def empty(self) -> Tensor:
        """A tensor of the same dtype and device, with no elements."""
        return self.plain.new_empty(0)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _serve(func, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self[:].clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


@functools.lru_cache(1024)
@torch.inference_mode(False)
def _placeholder(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Gives a tensor of NaN in this form, which takes the memory of one element at most."""
    return torch.full([min(shape.numel(), 1)], torch.nan, dtype=dtype, device=device).expand(shape)


@_disable_dynamo
def _serve(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a torch function that was given a `RowGradient`, in the cheapest way that is right."""
    name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
    # The compiler copies the form of each parameter's gradient, which must fit the anchor.
    is_about_shape = name in _SHAPES and args[0].plain.numel()
    if name in _DESCRIBING or is_about_shape or torch._guards.CompileContext.try_get():
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
    if name == "dtype":  # whatever the anchor's, for a GradScaler refuses float16
        is_true = args[0].pending.is_hidden or args[0].plain.numel()
        return args[0].plain.dtype if is_true else torch.float32
    records = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.no_grad():
        result, (first, *others) = NotImplemented, args or [None]
        if isinstance(first, RowGradient):
            result = _on_one(name, first, others, kwargs)
        elif isinstance(first, (list, tuple)) and not kwargs:
            result = _on_each(name, func, first, others)
        return (
            _with_values(name, func, args, kwargs, records) if result is NotImplemented else result
        )


def _on_one(name: str, gradient: RowGradient, others: list[Any], kwargs: dict[str, Any]) -> Any:
    """Runs a torch function on one `RowGradient`, without making its vector.

    It gives NotImplemented for a function that needs the vector.
    """
    pending, other = gradient.pending, others[0] if len(others) == 1 and not kwargs else None
    if name in ("data", "detach") or (name == "__set__" and other is gradient):
        pending.was_read = True  # or it may be, by an optimizer's own C++
        return gradient
    if name == "zero_":
        if not (pending.is_hidden and pending.was_read):  # as at the end of an optimizer's step
            pending.clear()
            gradient.matrix = gradient.ids = None
        return gradient
    if any(getattr(each, "matrix", None) is not None for each in (gradient, other)):
        return NotImplemented
    if name in _NORMS and _is_plain_l2(others, kwargs):
        found = pending.norm()
        return gradient.empty.new_zeros((), dtype=torch.float32) if found is None else found
    if "out" in kwargs or (pending.is_hidden and not _writes(name)):
        return NotImplemented
    is_of_same_tables = isinstance(other, RowGradient) and other.pending.store is pending.store
    if name in ("copy_", "__set__") and is_of_same_tables and not pending.is_hidden:
        gradient.pending = others[0].pending.copy()
        return gradient
    is_cast = name == "float" and gradient.plain.numel() and gradient.plain.dtype != torch.float32
    if (name in ("float", "contiguous") and not is_cast) or (
        name == "to" and other == gradient.empty.device
    ):
        return gradient
    is_scaling = name in _MULTIPLYING + _DIVIDING and _is_scalar(other)
    is_adding = name in _ADDING and is_of_same_tables
    is_copy_of_matrix = gradient.plain.numel() and not _writes(name)  # which may go anywhere
    if is_copy_of_matrix or not (is_scaling or is_adding or name in ("clone", *_LIMITING)):
        return NotImplemented
    result = gradient if _writes(name) else RowGradient.of(pending.copy(), gradient.plain)
    if is_scaling:
        result.pending.scale(1 / others[0] if name in _DIVIDING else others[0])
    elif is_adding:
        result.pending.add(others[0].pending.copy().uses)
    elif name != "clone":
        getattr(result, f"{name}_")(*others, **kwargs)
    return result


def _on_each(name: str, func: Any, tensors: Any, others: list[Any]) -> Any:
    """Runs the torch functions on lists of gradients that training loops use at each step."""
    ours = [tensor for tensor in tensors if isinstance(tensor, RowGradient)]
    plain = [tensor for tensor in tensors if not isinstance(tensor, RowGradient)]
    method = name.removeprefix("_foreach_")
    if method == "norm":
        norms = iter(func(plain, *others) if plain else ())
        own = (torch.linalg.vector_norm(each, *others) for each in ours)
        return [next(own if isinstance(each, RowGradient) else norms) for each in tensors]
    if any(each.matrix is not None for each in ours):
        return NotImplemented
    if name == "_amp_foreach_non_finite_check_and_unscale_":
        found_inf, inverse_scale = others
        for each in ours:
            found_inf.add_(each.pending.may_overflow()).clamp_(max=1)
            each.pending.scale(inverse_scale)
    elif method in ("zero_", "mul_", "div_", *_GUARDING) and all(map(_is_scalar, others)):
        for each in ours:
            getattr(each, method)(*others)
    else:
        return NotImplemented
    return func(plain, *others) if plain else None


def _with_values(name: str, func: Any, args: Any, kwargs: dict[str, Any], records: bool) -> Any:
    """Runs a torch function on the written-out values of its `RowGradient` arguments."""
    writes = _writes(name) or "out" in kwargs
    ours = {id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, RowGradient)}
    is_sent = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
    if name == "__set__" and args[0].plain.numel():  # `grad.data = ...`, as in `Module.to`
        _matrix(args[0])
        args[0].matrix = _matrix(args[1]) if isinstance(args[1], RowGradient) else args[1]
        return None
    vectors_only = [each for each in ours.values() if not each.plain.numel()]
    mixes = len({id(each.pending.store) for each in vectors_only}) < len(vectors_only)
    if name == "__set__" or (is_sent and vectors_only) or (writes and mixes):
        raise InputError(
            f"{_ONLY_USED_ROWS}, so it cannot be replaced, sent or mixed with another; scale or "
            "clip it in place, and let DistributedDataParallel exchange it"
        )
    keeps_zeros = _keeps_zeros(name, args, kwargs)
    vectors = {key: _vector(each, name, writes, keeps_zeros) for key, each in ours.items()}
    given, named = tree_map_only(RowGradient, lambda each: vectors[id(each)], (args, kwargs))
    try:
        with torch.set_grad_enabled(records):  # for the other arguments
            result = func(*given, **named)
    except RuntimeError as error:
        if not vectors_only:
            raise
        raise InputError(
            f"{_ONLY_USED_ROWS}, so it does not fit their empty parameter; leave that out, or "
            f"make the tables with optimizer=None. `{name}` said: {error}"
        ) from error
    return next((ours[key] for key in ours if writes and vectors[key] is result), result)


def _vector(gradient: RowGradient, name: str, writes: bool, keeps_zeros: bool) -> Tensor:
    """Gives the plain tensor that stands for a gradient in one torch function."""
    if gradient.pending.is_hidden and name not in _GUARDING:
        gradient.pending.was_read = True
        return gradient.empty
    if gradient.plain.numel() and (gradient.matrix is not None or not keeps_zeros):
        return _matrix(gradient)
    vector = gradient.pending.values(writes)
    return gradient.empty.new_zeros(1, dtype=torch.float32) if vector is None else vector


def _keeps_zeros(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether this clips in place, and so needs only the rows that have a gradient."""
    if not (name.endswith("_") and name[:-1] in _LIMITING):
        return False
    bounds = dict(zip(("min", "max")[name == "clamp_max_" :], args[1:], strict=False)) | kwargs
    low, high = (0 if bounds.get(key) is None else bounds[key] for key in ("min", "max"))
    are_numbers = not isinstance(low, Tensor) and not isinstance(high, Tensor)
    return name == "nan_to_num_" or (are_numbers and low <= 0 <= high)


def _matrix(gradient: RowGradient) -> Tensor:
    """Writes out a fused weight's gradient as a dense matrix, which then takes its place."""
    if gradient.matrix is None:
        matrix = gradient.plain.new_zeros(gradient.plain.shape)
        if (sums := gradient.pending.values(writes=True)) is not None:
            ids = gradient.pending.uses[0].indices
            gradient.ids = ids[ids >= 0]
            matrix[gradient.ids] = sums.view(len(ids), -1)[ids >= 0].to(matrix.dtype)
        gradient.matrix = matrix
    return gradient.matrix


def _writes(name: str) -> bool:
    """Whether the tensor method of this name works in place."""
    if name.endswith("__"):
        return name == "__setitem__" or (name[2] == "i" and hasattr(Tensor, f"__{name[3:]}"))
    return name.endswith("_")


def _is_scalar(value: object) -> bool:
    return isinstance(value, (int, float)) or (type(value) is Tensor and value.numel() == 1)


def _is_plain_l2(others: list[Any], kwargs: dict[str, Any]) -> bool:
    order = others[0] if others else kwargs.get("p", kwargs.get("ord", 2))
    rest = (kwargs.get(name) for name in ("dim", "keepdim", "out", "dtype"))
    return order in (2, "fro") and not others[1:] and all(v is None or v is False for v in rest)


# Or torch would clip all of a model's gradients one by one. DTensor does the same.
_foreach_utils._foreach_supported_types.append(RowGradient)
