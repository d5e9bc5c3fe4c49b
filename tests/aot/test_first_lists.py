"""A list that release 0.1.0 recorded still serves the operators that have other kernels today."""

import json

import pytest

import fbgemm_jit as fj
from fbgemm_jit.aot import records
from fbgemm_jit.aot.companions import with_companions
from fbgemm_jit.jit import needs
from fbgemm_jit.ops import launch
from tests.ops.calls import on
from tests.ops.cases import CASES, Draw
from tests.ops.pruning_support import strided

CHECK, COPY = "map checks CheckOffsets", "steps segments CopySegments"
# What that release wrote for a call of each.
RECORDED = {
    "batched_unary_embeddings": [CHECK, "steps unary LookUpUnary"],
    "group_index_select_dim0": [COPY],
    "histogram_binning_calibration": ["steps calibration Calibrate"],
    "index_select_dim0": [COPY],
    "invert_permute": ["steps ranges Invert"],
    "jagged_unique_indices": [
        CHECK,
        "steps unique_indices KeyIndices",
        "steps unique_indices ListUnique",
        COPY,
    ],
    "masked_select_jagged_1d": ["steps checks OffsetsOf", COPY],
    "permute_pooled_embs": ["column_blocks column_blocks CopyBlocks<ops::PooledTable>"],
    "reorder_batched_ad_lengths": ["map ranges CheckClosedOffsets", "steps reorder_ads ReorderAds"],
    "segment_sum_csr": [
        CHECK,
        "steps running_sums RunningSums<int64_t>",
        "map running_sums SegmentSums",
    ],
    "transpose_embedding_input": ["steps infos CheckAndKeyLookups", "steps infos FindRuns"],
}


@pytest.mark.parametrize("name", RECORDED)
def test_the_list_builds_and_has_all_that_the_operator_needs(name, tmp_path, monkeypatch):
    lines = [json.dumps({"format": 1, "operation": each.split()}) for each in RECORDED[name]]
    (tmp_path / "list").write_text("\n".join(lines))
    listed = set(with_companions(records.read(tmp_path / "list")))
    for need in listed:
        needs.meet(need)

    launch.cpu_kernel.cache_clear()
    monkeypatch.setattr(needs, "met", {})
    for seed in range(6):
        arguments = CASES[name].make(Draw(name, seed, plain=True))
        for each in (arguments, on("cpu", arguments, strided)):
            getattr(fj.ops, name)(**each)
    assert needs.met and set(needs.met) <= listed
