import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fbgemm_jit as fj
from tests.embedding.support import assert_same_bits, raises
from tests.embedding.test_compile import _compile_afresh  # noqa: F401
from tests.keyed.support import assert_same_state, held, ids, keyed, random_keys, step

pytestmark = pytest.mark.only_on("cpu", "cuda")


def test_one_graph_serves_a_table_as_it_grows_and_evicts(device):
    options = {"max_rows": 900, "min_count": 2, "max_idle_steps": 9}
    eager, tables = keyed(device, **options), keyed(device, **options)
    counter = CompileCounterWithBackend("inductor")

    def model(tables, keys):
        return tables(keys * 3) * 2 + tables(keys.flip(0).view(torch.uint64))

    compiled, universe = torch.compile(model, backend=counter, fullgraph=True), random_keys(1500)
    for _ in range(12):
        keys = ids(tables, universe[torch.randint(1500, (200,))])
        outputs = compiled(tables, keys), model(eager, keys)
        assert_same_bits(*outputs)
        for output in outputs:
            output.square().sum().backward()
    assert counter.frame_count == 1 and eager.table_statistics(0)["evictions"]
    assert_same_state(tables, eager)


def test_a_compiled_lookup_holds_its_rows_until_its_backward(device):
    tables = keyed(device, fj.optim.SGD(lr=1), max_rows=2)
    compiled = torch.compile(tables, backend="aot_eager", fullgraph=True)
    for key in range(5):
        compiled(ids(tables, [key, -key - 1]))
    output = compiled(ids(tables, [7, 7]))
    step(tables, [1], [2], [3])
    output.sum().backward()
    torch.testing.assert_close(tables.table_values(0, ids(tables, [7])), output[:1].detach() - 2)
    step(tables, [4, 5])
    assert held(tables) == {4, 5}


def test_an_exported_program_does_not_have_the_keys():
    tables, file = keyed("cpu"), io.BytesIO()
    torch.export.save(torch.export.export(tables, (torch.arange(3),)), file)
    program = torch.export.load(io.BytesIO(file.getvalue())).module()
    with raises("quantize()"):
        program(torch.arange(3))
