"""The two operators on unified memory that TorchRec calls even where there is none."""

from torch import Tensor
from torch.library import Library

# An operator lasts as long as its library.
_libraries: list[Library] = []


def _is_uvm_tensor(tensor: Tensor) -> bool:
    return False


def _new_unified_tensor(like: Tensor, sizes: list[int], is_host_mapped: bool) -> Tensor:
    if like.device.type not in ("cpu", "meta"):
        raise NotImplementedError(f"fbgemm_jit cannot allocate unified memory on {like.device}")
    return like.new_zeros(sizes)


def register() -> None:
    library = Library("fbgemm", "FRAGMENT")
    _libraries.append(library)
    for schema, function in (
        ("is_uvm_tensor(Tensor t) -> bool", _is_uvm_tensor),
        (
            "new_unified_tensor(Tensor self, int[] sizes, bool is_host_mapped) -> Tensor",
            _new_unified_tensor,
        ),
    ):
        library.impl(library.define(schema), function, "CompositeImplicitAutograd")
