"""The operators are FBGEMM's: the same names and schemas, and none of the promised ones missing."""

import re

import pytest

import fbgemm_jit as fj
from tests.ops.pruning_support import wheel_operator

ALIASING = re.compile(r"\([a-z]!?( -> \*)?\)")
# The CPU wheel does not register these.
GPU_BUILD_ONLY = {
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
