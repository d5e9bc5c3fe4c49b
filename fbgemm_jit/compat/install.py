"""Makes `import fbgemm_gpu` and `torch.ops.fbgemm` resolve to this package."""

import functools
import importlib
import importlib.machinery
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch

from fbgemm_jit.compat.patches import PatchableModule
from fbgemm_jit.compat.paths import PATHS
from fbgemm_jit.errors import Error
from fbgemm_jit.ops import declare

_ROOT = "fbgemm_gpu"
_lock = threading.Lock()


class _Importer:
    """A finder and loader, which fills each of FBGEMM's modules from those that `PATHS` lists."""

    @classmethod
    def find_spec(cls, name: str, *unused: object) -> importlib.machinery.ModuleSpec | None:
        root, _, path = name.partition(".")
        if root != _ROOT or path not in PATHS:
            return None
        return importlib.machinery.ModuleSpec(name, cls, is_package=True)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return PatchableModule(spec.name)

    @staticmethod
    def exec_module(module: types.ModuleType) -> None:
        names = exports(*PATHS[module.__name__.partition(".")[2]])
        vars(module).update(names, __all__=[name for name in names if name[0] != "_"])
        vars(module)["__getattr__"] = functools.partial(_submodule, module.__name__)


def exports(*adapters: str) -> dict[str, Any]:
    """Gives what these adapters export, by name.

    That is each adapter's `__all__`, or else the public names that it defines, and all its
    constants.
    """
    found = {}
    for source in adapters:
        adapter = importlib.import_module(f"{__package__}.{source}")
        for name in getattr(adapter, "__all__", None) or _defined_in(adapter):
            found[name] = getattr(adapter, name)
    return found


def _defined_in(adapter: types.ModuleType) -> Iterator[str]:
    for name, value in vars(adapter).items():
        is_own = getattr(value, "__module__", adapter.__name__) == adapter.__name__
        if is_own and name[0] != "_" and not isinstance(value, types.ModuleType):
            yield name


def _submodule(parent: str, name: str) -> types.ModuleType:
    """Imports a submodule when it is read as an attribute.

    FBGEMM imports many of its modules eagerly, so programs reach them as attributes.
    """
    if not _Importer.find_spec(f"{parent}.{name}"):
        raise AttributeError(f"module {parent!r} has no attribute {name!r}")
    return importlib.import_module(f"{parent}.{name}")


def install() -> None:
    """Stands in for the FBGEMM wheel in this process. Call it before importing TorchRec."""
    with _lock:
        if _Importer in sys.meta_path:
            return
        if _ROOT in sys.modules or hasattr(torch.ops.fbgemm, "permute_2D_sparse_data"):
            raise Error(
                "the FBGEMM wheel is already imported, and cannot be replaced; call "
                "fbgemm_jit.install() before importing fbgemm_gpu or torchrec, or uninstall it"
            )
        # Here, to keep the package quick to import. Saved programs call that lookup's operators.
        from fbgemm_jit.compat import script_classes
        from fbgemm_jit.compat.inference import lookup  # noqa: F401

        declare.register_all("fbgemm")
        script_classes.register()
        sys.meta_path.insert(0, _Importer)
