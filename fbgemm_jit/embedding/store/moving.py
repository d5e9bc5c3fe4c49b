"""How a store's tensors are made, and how they follow `.to`, `.half`, `share_memory` and so on."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fbgemm_jit.embedding.store.layout import Layout
from fbgemm_jit.embedding.store.remapping import PRUNED
from fbgemm_jit.embedding.store.store import Store
from fbgemm_jit.embedding.store.table_plan import Region
from fbgemm_jit.embedding.store.tensors import set_tensor, tensor_of
from fbgemm_jit.errors import InputError
from fbgemm_jit.runtime.backends import backend_of
from fbgemm_jit.runtime.memory import prefer_huge_pages

Convert = Callable[[Tensor], Tensor]


@torch.inference_mode(False)
def allocate(
    store: Store, layout: Layout, device: torch.device
) -> dict[tuple[Region, str], Tensor]:
    """Makes the tensors of a layout. Trained rows on the device are left uninitialised."""
    tensors: dict[tuple[Region, str], Tensor] = {}
    for key, (shape, dtype, _) in layout.forms["device"].items():
        tensor = prefer_huge_pages(torch.empty(shape, dtype=dtype, device=device))
        is_drawn = key == "weights" and not layout.plan.is_quantized
        tensors["device", key] = tensor if is_drawn else tensor.fill_(PRUNED * (key == "remapping"))
    for key, (shape, dtype, _) in layout.forms["host"].items():
        tensors["host", key] = store.options.host_zeros(shape, dtype, device)
    return tensors


def move(store: Store, module: nn.Module, fn: Convert, apply: Callable[[Convert], object]) -> None:
    """Has torch's `apply` convert the module's tensors. Only the rows change their dtype.

    `fn` never sees the host's tensors or the cache, or it would bring whole tables onto a GPU.
    """
    names, weights = store.names, store.weights(module)
    probe, before = fn(weights.new_empty(1)), (weights.device, weights.dtype)
    _check(store, weights, probe, fn)
    if (probe.device, probe.dtype) != before:
        store.flush_cache(module, empties=True)
    constants = store.constants.read_all(module)
    if store.options.aligns_by_device:
        _align(store, module, probe)
    # Autograd has few operations on an 8-bit parameter.
    like_rows = names.like_rows if probe.itemsize > 1 else ()
    cast = [tensor_of(module, name) for name in (names.device["weights"], *like_rows)]
    rows = {id(t) for tensor in cast if tensor is not None for t in (tensor, tensor.grad)}
    left = {id(tensor_of(module, name)) for name in (*names.host.values(), *names.cache)}

    def convert(tensor: Tensor) -> Tensor:
        if id(tensor) in left:
            return tensor
        if id(tensor) in rows and not store.plan.is_quantized:
            return fn(tensor)
        empty = fn(tensor.new_empty(0))
        result = fn(tensor) if empty.dtype == tensor.dtype else tensor.to(empty.device)
        # `to_empty` leaves what was there.
        return prefer_huge_pages(result).zero_() if tensor.is_meta else result

    apply(convert)
    if before[0].type == "meta" and "remapping" in names.device:
        tensor_of(module, "remapping").fill_(PRUNED)
    if _is_shared(probe):
        store.version.lend().share_memory_()
    weights = store.weights(module)
    store.adopt(module, has_moved=(weights.device, weights.dtype) != before)
    for name, value in constants.items():  # which `to_empty` has not kept
        store.constants.write(module, name, value)


def _check(store: Store, weights: Tensor, probe: Tensor, fn: Convert) -> None:
    """Refuses a conversion before anything changes. `probe` is a row that has been through it."""
    plan, old, new = store.plan, weights.dtype, probe.dtype
    if plan.is_quantized and fn(weights.new_empty(0, dtype=torch.int16)).dtype != torch.int16:
        raise InputError(f"quantized tables cannot be cast to {new}")
    plan.check_row_dtype(new, "the tables")
    if old != new and torch.uint8 in (old, new):
        raise InputError(f"rows cannot be cast from {old} to {new}: uint8 rows have a scaling")
    if plan.has_files and (old != new or not probe.is_cpu):
        raise InputError(
            f"a table in a file needs the CPU, and cannot become {new} on {probe.device}"
        )
    if plan.has_keys and _is_shared(probe):
        raise InputError("share_memory() cannot share a keyed table, which grows; use a file")
    if plan.is_placed and _is_shared(probe):
        raise InputError("share_memory() cannot share a table that has a placement or a path")


def _is_shared(probe: Tensor) -> bool:
    return type(probe) is Tensor and probe.is_cpu and probe.is_shared()


def _align(store: Store, module: nn.Module, probe: Tensor) -> None:
    """Gives quantized rows the alignment of the device of `probe`, and puts them there."""
    alignment, old = backend_of(probe).row_alignment, store.layout(torch.uint8)
    if alignment == store.plan.row_alignment:
        return
    new = Layout(store.replan(row_alignment=alignment), store.sizes, torch.uint8)
    names = {"device": store.names.device, "host": store.names.host}
    is_on_meta = store.weights(module).is_meta
    tensors = allocate(store, new, torch.device("meta") if is_on_meta else probe.device)

    def target(key: str, table: int) -> Tensor:
        part = new.parts[key][table]
        return part.of(tensors[part.region, key])

    if not is_on_meta:
        current = {(region, key): tensor_of(module, names[region][key]) for region, key in tensors}
        for copy, original in old.copies(current, target):
            copy.copy_(original)
    for (region, key), tensor in tensors.items():
        set_tensor(module, names[region][key], tensor)
    store.use(new.plan)
    store.cache_tensors = None  # whose slots have another size
