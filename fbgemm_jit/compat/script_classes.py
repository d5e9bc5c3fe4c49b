"""Lets TorchRec's `register_fake_classes()` succeed without FBGEMM's two C++ classes.

torch refuses a fake for a class that it does not know, and only C++ can define one. No module here
holds either class, so the fakes are never used.
"""

from typing import Any, NoReturn

import torch

_CLASSES = {("fbgemm", "AtomicCounter"), ("fbgemm", "TensorQueue")}


def register() -> None:
    """Has torch find a stand-in for each of the two classes, which refuses to be made."""
    find_real_class = torch._C._get_custom_class_python_wrapper

    def find_class(namespace: str, name: str) -> Any:
        def refuse(*args: object, **kwargs: object) -> NoReturn:
            raise NotImplementedError(f"fbgemm_jit does not provide torch.classes.fbgemm.{name}")

        return refuse if (namespace, name) in _CLASSES else find_real_class(namespace, name)

    torch._C._get_custom_class_python_wrapper = find_class  # type: ignore[assignment]
