"""The wheel's modules, names, members and signatures, against those that `install()` gives."""

import dataclasses
import enum
import fnmatch
import inspect
import pathlib
import subprocess
import sys
import typing

import pytest
import torch

from fbgemm_jit.compat import unsupported
from fbgemm_jit.compat.install import exports
from fbgemm_jit.compat.paths import PATHS
from tests.compat.twins import our_module, plain, wheel_is_older, wheel_lacks, wheel_module

# Patterns of `module` or `module:name`. A name is also left out wherever it is imported.
LEFT_OUT = {
    "benchmarks and their recorders": ("bench*", "tbe.bench*", "*.bench_params_reporter"),
    "the source of FBGEMM's documentation": ("docs*",),
    "Triton kernels, and jagged attention built on them": ("sll*", "triton.jagged*"),
    "the insides of the Triton MX4 kernels": (
        "triton.quantize",
        "triton.common:*_LUT",
        "triton.common:get_mx4_*",
    ),
    "generated callers of FBGEMM's own kernels": (
        "split_embedding_codegen_lookup_invokers*",
        "split_embedding_optimizer_*",
    ),
    "library loaders, file stores and the modules' private tools": (
        "utils.[!w]*",
        "enums",
        ":*librar*",
        ":target",
        ":info",
        "quantize:lib",
        "*.partially_materialized_tensor:implements",
    ),
    "AUC metrics, which have nothing to do with embeddings": ("metrics",),
    "fake kernels and gradients, which each operator has itself": ("sparse_ops:*",),
}
# The exceptions to the last pattern.
KEPT = {"sparse_ops:get_source_mask", "sparse_ops:repeat_arange"}
# The parameters that we take after all of FBGEMM's.
ADDED = dict.fromkeys(
    ("SplitTableBatchedEmbeddingBagsCodegen", "SSDTableBatchedEmbeddingBags"),
    (("update", "POSITIONAL_OR_KEYWORD", "backward"),),
)
# These lack the members that work on FBGEMM's own caches. The members that they have must agree.
PARTIAL = "SSDTableBatchedEmbeddingBags", "KVEmbeddingInference"
# The CPU wheel cannot import the first, and has dropped the second, which is its older name.
COMPARED = [path for path in PATHS if path not in ("tbe.cache.uvm", "uvm")]


def is_left_out(path, name=None):
    keys = [path] if name is None else [path, f"{path}:{name}"]
    return keys[-1] not in KEPT and any(
        fnmatch.filter(keys, pattern) for patterns in LEFT_OUT.values() for pattern in patterns
    )


def wheel_paths():
    root = pathlib.Path(wheel_module("").__file__).parent
    files = (file.relative_to(root).with_suffix("").parts for file in root.rglob("*.py"))
    return {".".join(part for part in parts if part != "__init__") for parts in files}


def home_of(value, default):
    """The path of the wheel's module that defines it; None if another package does."""
    if isinstance(value, bool | int | float | str | list | dict | torch.Tensor):
        return default
    if inspect.ismodule(value) or isinstance(value, typing.TypeVar):
        return None
    root, _, path = str(getattr(value, "__module__", "")).partition(".")
    return path if root == "fbgemm_gpu" else None


def public_names(path):
    module = wheel_module(path)
    for name in dir(module):
        # `open_source` is how a module tells the wheel from Meta's own build.
        is_probe = name == "TYPE_CHECKING" or (name == "open_source" and path)
        home = home_of(value := getattr(module, name), path)
        if name[0] != "_" and not is_probe and home is not None and not is_left_out(home, name):
            yield name, value


def parameters(function):
    found = [p for p in inspect.signature(function).parameters.values() if not wheel_lacks(p.name)]
    return [(each.name, each.kind.name, default_of(each)) for each in found]


def default_of(parameter):
    default = parameter.default
    # A dataclass shows its own marker for a default that a function makes.
    return repr(default) if type(default).__module__ == "dataclasses" else plain(default)


def function_faults(title, ours, theirs):
    mine, wanted = parameters(ours), parameters(theirs)
    wanted += ADDED.get(getattr(theirs, "__name__", ""), [])
    if mine != wanted:
        extra = [each for each in mine if each not in wanted]
        lacking = [each for each in wanted if each not in mine]
        yield f"{title} has {extra} for {lacking}" if extra or lacking else f"{title}: order"


def members_of(kind):
    bases = [base for base in kind.__mro__ if base.__module__.startswith("fbgemm_gpu")]
    names = {name for base in bases for name in vars(base)}
    return sorted(name for name in names if name[0] != "_" or name in ("__call__", "__enter__"))


def member_kind(kind, name):
    member = inspect.getattr_static(kind, name)
    kinds = classmethod, staticmethod, property
    return next((each for each in kinds if isinstance(member, each)), None)


def members(kind):
    # The gate of FBGEMM 1.9 has taken the number of the last one.
    has_moved = kind.__name__ == "FeatureGateName" and wheel_is_older()
    found = {name: each for name, each in kind.__members__.items() if not wheel_lacks(name)}
    return list(found) if has_moved else plain(found)


def class_faults(title, ours, theirs):
    if not inspect.isclass(ours):
        yield f"{title} is no class"
        return
    for base in (enum.Enum, int, str, tuple, Exception, torch.nn.Module):
        if issubclass(ours, base) != issubclass(theirs, base):
            yield f"{title} differs in being a {base.__name__}"
    if issubclass(ours, unsupported._Unsupported | torch.Tensor):  # the wheel only mimics a tensor
        return
    if issubclass(theirs, enum.Enum):
        if members(ours) != members(theirs):
            yield f"{title} has other members"
    elif not issubclass(theirs, Exception):
        yield from function_faults(title, ours, theirs)
    if dataclasses.is_dataclass(theirs) and (
        ours.__dataclass_params__.frozen != theirs.__dataclass_params__.frozen
    ):
        yield f"{title} differs in being frozen"
    if getattr(ours, "__abstractmethods__", set()) != getattr(theirs, "__abstractmethods__", set()):
        yield f"{title} has other abstract methods"
    for name in members_of(theirs):
        if not hasattr(ours, name):
            yield from [f"{title}.{name} is missing"] * (theirs.__name__ not in PARTIAL)
        elif member_kind(ours, name) is not member_kind(theirs, name):
            yield f"{title}.{name} is not a {member_kind(theirs, name) or 'plain member'}"
        elif inspect.isroutine(getattr(theirs, name)):
            yield from function_faults(
                f"{title}.{name}", getattr(ours, name), getattr(theirs, name)
            )


def faults(path):
    module = our_module(path)
    for name, theirs in public_names(path):
        if not hasattr(module, name):
            yield f"{name} is missing"
            continue
        ours = getattr(module, name)
        if inspect.isclass(theirs):
            yield from class_faults(name, ours, theirs)
        elif callable(theirs):
            # With Triton installed, the wheel's has the output_dtype that ours always has.
            is_reference = name == "dequantize_mx4" and theirs.__name__ == f"py_{name}"
            yield from function_faults(
                name, getattr(module, f"py_{name}") if is_reference else ours, theirs
            )
        elif sorted_if_dict(ours) != sorted_if_dict(theirs):
            yield f"{name} is {ours!r}, not {theirs!r}"


def sorted_if_dict(value):
    return sorted(plain(value)) if isinstance(value, dict) else plain(value)


def test_every_module_is_offered_or_left_out():
    assert set(PATHS) - {"uvm"} == {path for path in wheel_paths() if not is_left_out(path)}


def test_every_pattern_leaves_something_out():
    keys = [
        *wheel_paths(),
        *(f"{path}:{name}" for path in COMPARED for name in dir(wheel_module(path))),
    ]
    patterns = [pattern for patterns in LEFT_OUT.values() for pattern in patterns]
    assert [pattern for pattern in patterns if not fnmatch.filter(keys, pattern)] == []


@pytest.mark.parametrize("path", COMPARED, ids=lambda path: path or "root")
def test_module_has_the_wheels_names_and_signatures(path):
    found = list(faults(path))
    assert not found, "\n".join(found)


def split_module(m):
    spec = 4, 8, m.EmbeddingLocation.HOST, m.ComputeDevice.CPU
    return m.SplitTableBatchedEmbeddingBagsCodegen([spec], device="cpu")


def dense_module(m):
    return m.DenseTableBatchedEmbeddingBagsCodegen([(4, 8)], use_cpu=True)


def nbit_module(m):
    spec = "", 4, 8, m.SparseType.INT8, m.EmbeddingLocation.HOST
    return m.IntNBitTableBatchedEmbeddingBagsCodegen([spec], device="cpu")


@pytest.mark.parametrize("build", [split_module, dense_module, nbit_module])
def test_instance_has_the_wheels_attributes(build):
    path = "split_table_batched_embeddings_ops"
    ours, theirs = build(our_module(path)), build(wheel_module(path))
    assert [name for name in dir(theirs) if name[0] != "_" and not hasattr(ours, name)] == []


def test_a_name_is_one_object_under_every_path():
    objects = {}
    for source in sorted({source for sources in PATHS.values() for source in sources}):
        for name, value in exports(source).items():
            assert objects.setdefault(name, value) is value, name


def test_an_adapter_exports_its_list_or_else_what_it_defines():
    assert list(exports("training.dense")) == ["DenseTableBatchedEmbeddingBagsCodegen"]
    caches = "CacheAlgorithm CacheState MultiPassPrefetchConfig UVMCacheStatsIndex"
    assert set(exports("configs.caches")) == {
        "DEFAULT_ASSOC",
        "construct_cache_state",
        *caches.split(),
    }
    assert set(exports("requests.generate")) & {"expect", "get_device", "random_ids"} == set()


def test_version_is_the_wheels():
    ours, theirs = our_module(""), wheel_module("")
    assert ours.__version__ == ("1.9.0" if wheel_is_older() else theirs.__version__)
    assert ours.__target__ == theirs.__target__


_INSTALLED = """
import functools, importlib, sys
sys.modules["numpy"] = None
import torch, fbgemm_jit
from fbgemm_jit.compat.paths import PATHS
fbgemm_jit.install()
import fbgemm_gpu
assert fbgemm_gpu.sparse_ops.repeat_arange and not hasattr(fbgemm_gpu, "sll")
for path in filter(None, PATHS):
    module = functools.reduce(getattr, path.split("."), fbgemm_gpu)
    assert module is importlib.import_module(f"fbgemm_gpu.{path}"), path
torch.ops.import_module("fbgemm_gpu.sparse_ops")
assert fbgemm_gpu.tbe.utils.generate_requests(1, 2, 2, 2, 9, sigma_L=1, use_cpu=True)
"""


def test_installed_modules_are_attributes_and_need_no_numpy():
    subprocess.run([sys.executable, "-W", "ignore", "-c", _INSTALLED], check=True)
