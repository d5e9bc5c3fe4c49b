"""Runs the same code on one of the wheel's modules and on what stands in for it."""

import dataclasses
import enum
import importlib
import types
import warnings
from collections.abc import Mapping
from unittest import mock

import pytest
import torch

from fbgemm_jit.compat.install import exports
from fbgemm_jit.compat.paths import PATHS


def wheel_module(path):
    pytest.importorskip("fbgemm_gpu")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return importlib.import_module(f"fbgemm_gpu.{path}".rstrip("."))


def our_module(path):
    return types.SimpleNamespace(**exports(*PATHS[path]))


def plain(value):
    """A form in which the two packages' values are equal if they mean the same."""
    kind = type(value).__name__
    if isinstance(value, enum.Enum):
        return kind, value.name, value.value
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(value.shape), value.tolist()
    if dataclasses.is_dataclass(value):
        return kind, plain(vars(value))
    if isinstance(value, Mapping):
        return [(plain(key), plain(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return kind, [plain(each) for each in value]
    return value


def assert_same(path, program):
    """`program(module)` must return the same from the same seed."""
    results = []
    for module in (our_module(path), wheel_module(path)):
        torch.manual_seed(0)
        results.append(plain(program(module)))
    assert results[0] == results[1]


def assert_same_or_both_refuse(path, program):
    try:
        program(wheel_module(path))
    except (AssertionError, ValueError, RuntimeError) as error:
        with pytest.raises(type(error)):
            program(our_module(path))
    else:
        assert_same(path, program)


def wheel_is_older():
    """Whether the wheel is FBGEMM 1.8, and not the release that `fbgemm_gpu` stands in for."""
    return wheel_module("").__version__.startswith("1.8.")


# The parameters, fields and members that FBGEMM 1.9 added. `make test-newest` compares them.
_NEW = """
    ar_alpha ema_beta min_shrinkage ROWWISE_RMSPROP_AR RES_HBM_STREAMING res_chunk_size
    res_num_consumers res_num_uvm_hit_copy_threads res_num_hbm_copy_threads res_enabled_tables
    enable_hbm_streaming res_hbm_drain_interval res_use_copy_done_token
"""


def wheel_lacks(name):
    return name in _NEW.split() and wheel_is_older()


def sharing_tensors():
    """Has `deepcopy` keep tensors, as TorchRec does to copy a model."""
    return mock.patch.object(torch.Tensor, "__deepcopy__", lambda tensor, memo: tensor)
