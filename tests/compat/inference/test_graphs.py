"""The n-bit module under TorchScript, fx, torch.compile and torch.export."""

import io
import subprocess
import sys

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

from fbgemm_jit.compat.configs.enums import EmbeddingLocation
from tests.compat.inference.modules import TWO, NBit, batch, call, ours, pruning, quantized_rows

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


class WithLengths(NBit):
    def forward(self, indices: Tensor, lengths: Tensor, per_sample_weights: Tensor | None = None):
        offsets = torch.ops.fbgemm_jit.asynchronous_complete_cumsum(lengths)
        return self._forward_impl(
            indices=indices, offsets=offsets, per_sample_weights=per_sample_weights
        )


def scripted(module):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(module), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def exported(module, inputs):
    sizes = {0: torch.export.Dim("ids")}, {0: 2 * torch.export.Dim("batch", min=2) + 1}
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, inputs, dynamic_shapes=sizes), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def compiled(backend):
    def wrap(module, _):
        torch.compiler.reset()
        return torch.compile(module, fullgraph=True, backend=backend)

    return wrap


@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda module, _: scripted(module), id="script"),
        pytest.param(lambda module, _: torch.fx.symbolic_trace(module), id="fx"),
        pytest.param(exported, id="export"),
        pytest.param(compiled("inductor"), id="compile"),
    ],
)
@pytest.mark.parametrize("is_pruned", [False, True])
def test_graphs_look_up_and_repair(device, transform, is_pruned):
    maps = [pruning(20, 9), None] if is_pruned else None
    module = ours(TWO, device, index_remapping=maps, use_array_for_index_remapping=False)
    graph = transform(module, tuple(tensor.to(device) for tensor in batch([20, 9])))
    for size in (6, 9):
        indices, offsets = (tensor.to(device) for tensor in batch([20, 9], size))
        indices[0] = 99
        expected = call(module, indices, offsets)
        module.bounds_check_warning.zero_()
        assert_close(graph(indices, offsets).cpu(), expected)
        assert (indices[0], graph.bounds_check_warning) == (0, 1)


def test_a_scripted_subclass_runs_in_another_process(tmp_path):
    indices, offsets = batch([20, 9])
    factors = torch.randn(len(indices), requires_grad=True)
    module = torch.jit.script(ours(TWO, cls=WithLengths))
    inputs = indices, offsets.diff(), factors
    assert not module(*inputs).requires_grad
    module.save(tmp_path / "module.pt")
    torch.save((inputs, ours(TWO)(indices, offsets, factors)), tmp_path / "call.pt")
    program = (
        "import torch, fbgemm_jit.compat.inference.module;"
        "inputs, expected = torch.load('call.pt');"
        "assert torch.equal(torch.jit.load('module.pt')(*inputs), expected)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_a_script_brings_meta_tables_to_life():
    names = [["a"], ["b", "c"]]
    meta = ours(TWO, "meta", weight_lists=None, row_alignment=16, feature_names_per_table=names)
    module = torch.jit.script(meta)
    module.reset_weights_placements_and_offsets(torch.device("cpu"), int(EmbeddingLocation.HOST))
    module.recompute_module_buffers()
    module.initialize_weights()
    for views, parts in zip(module.split_embedding_weights(), quantized_rows(TWO), strict=True):
        for view, part in zip(views, parts, strict=True):
            view.copy_(part)
    eager, maps = ours(TWO), [pruning(30, 20), pruning(12, 9)]
    for each in (module, eager):
        each.set_index_remappings_array(maps)
        each.embedding_inplace_update([0], [[*range(10)]], [torch.ones(10, 20, dtype=torch.uint8)])
    inputs = batch([30, 12], 20)
    assert_close(module(*inputs), eager(*inputs))
    assert_close(*(each.split_embedding_weights_with_scale_bias(2) for each in (module, eager)))
    assert module.get_feature_num_per_table() == [1, 2]
    with pytest.raises(torch.jit.Error, match="MTIA"):
        module.reset_weights_placements_and_offsets(torch.device("cpu"), 4)


class Hidden(torch.nn.Module):
    """As TorchRec does, it keeps its tables out of its children, and slices by the data."""

    def __init__(self):
        super().__init__()
        self.tables = [ours(TWO)]

    def forward(self, indices, offsets, factors):
        count = offsets[-1].item()
        torch._check(count >= 0)
        torch._check(count <= indices.shape[0])
        return self.tables[0].forward(indices[:count], offsets, factors[:count])


def test_export_with_hidden_tables_and_sizes_from_the_data():
    indices, offsets = batch([20, 9])
    inputs = indices.repeat(2), offsets, torch.randn(2 * len(indices))
    program = torch.export.export(Hidden(), inputs, strict=False)
    assert_close(program.module()(*inputs), Hidden()(*inputs))


def test_an_export_can_be_decomposed():
    module, inputs = ours(TWO), batch([20, 9])
    program = torch.export.export(module, inputs).run_decompositions()
    assert_close(program.module()(*inputs), module(*inputs))
