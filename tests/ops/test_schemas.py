"""The operators are FBGEMM's: the same names and schemas, and none of the promised ones missing."""

import re
import types
from collections.abc import Sequence

import pytest
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

import fbgemm_jit as fj
from fbgemm_jit.ops import declare
from fbgemm_jit.ops.schema import SymInt, Written, signature
from tests.ops.pruning_support import wheel_operator

ALIASING = re.compile(r"\([a-z]!?( -> \*)?\)")
# The CPU wheel does not register these.
GPU_BUILD_ONLY = {
    "init_address_lookup",
    "prune_embedding_tables",
    "remap_indices_update_utils",
    "uvm_to_device",
    "cuda_mem_advise",
    "cuda_mem_prefetch_async",
    "uvm_mem_advice_dont_fork",
}


@pytest.mark.parametrize("name", [name for name in fj.ops.declared if name not in GPU_BUILD_ONLY])
def test_a_schema_is_the_wheels_but_for_more_aliasing(name):
    pytest.importorskip("fbgemm_gpu.quantize")
    ours, theirs = getattr(fj.ops, name).default._schema, wheel_operator(name).default._schema
    assert ALIASING.sub("", str(ours)) == ALIASING.sub("", str(theirs)).replace("::", "_jit::", 1)
    for mine, its in zip(ours.arguments, theirs.arguments, strict=True):
        if its.alias_info and its.alias_info.is_write:
            assert mine.alias_info.is_write, mine.name


def test_a_signature_spells_its_schema():
    def function(
        out: Written,
        sizes: Sequence[SymInt],
        names: list[list[str]],
        dtype: torch.dtype,
        counts: Written | None = None,
        most: SymInt | None = None,
        share: float = 0.5,
        steps: int = -1,
    ) -> tuple[Tensor | None, list[Tensor]]: ...

    assert signature(function) == (
        "(Tensor(a!) out, SymInt[] sizes, str[][] names, ScalarType dtype, "
        "Tensor(b!)? counts=None, SymInt? most=None, float share=0.5, int steps=-1) "
        "-> (Tensor?, Tensor[])"
    )


@pytest.mark.parametrize("has_registry", [True, False])
def test_a_fake_kernel_is_registered_with_any_torch(monkeypatch, has_registry):
    if not has_registry:
        stand_in = types.SimpleNamespace(library=torch.library)
        monkeypatch.setattr(declare, "torch", stand_in)
    library = torch.library.Library("fbgemm_jit_test", "FRAGMENT")
    schema = f"grow_{has_registry}(Tensor x) -> Tensor"
    name = declare.define(schema, lambda x: x.clone(), lambda x: x.new_empty(7), library)
    with FakeTensorMode():
        assert getattr(torch.ops.fbgemm_jit_test, name)(torch.ones(2)).shape == (7,)
