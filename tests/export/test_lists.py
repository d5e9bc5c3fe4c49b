"""A library empties the lists of tensors that it takes, so a script must not read one again."""

import subprocess
import sys
import textwrap

import pytest
import torch

import fbgemm_jit as fj
from fbgemm_jit.export.calls import calls_of
from tests.embedding.support import raises

pytestmark = [
    pytest.mark.usefixtures("can_export"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated"),
]
PAD = """
def pad(self, x: Tensor, offsets: List[Tensor]):
    return torch.ops.fbgemm_jit.jagged_to_padded_dense(x, offsets, [3], 0.0).sum()
"""
REFUSED = {
    "twice": "a = [o]; return self.pad(x, a) + self.pad(x * 2, a)",
    "read later": "a = [o]; return self.pad(x, a) * a[0].numel()",
    "the caller's": "return self.pad(x, given)",
    "an attribute": "return self.pad(x, self.kept)",
    "in a loop": "a = [o]\nfor _ in range(len(o)):\n    x = x + self.pad(x, a)\nreturn x",
    "also in a dict": "a = [o]; d = {'a': a}; return self.pad(x, a) * d['a'][0].numel()",
    "also in a list": "a = [o]; b = [[x]]; b.append(a); return self.pad(x, a) * b[1][0].numel()",
    "from a dict": "d = {'a': [o]}; return self.pad(x, d['a']) * d['a'][0].numel()",
    "chosen": "a = [o]; b = a if len(o) > 1 else [o]; return self.pad(x, b) * a[0].numel()",
    "extended": "a = given[:0]; b = a; a += [o]; return self.pad(x, a) * b[0].numel()",
    "merged": "a = [x]; return torch.ops.fbgemm_jit.merge_pooled_embeddings(a, 0, x.device) + a[0]",
}
SERVED = {
    "literals": "return self.pad(x, [o]) + self.pad(x * 2, [o]) + torch.cat([o]).sum()",
    "copies": "return self.pad(x, list(given)) + self.pad(x, list(self.kept)) + given[0].numel()",
    "read before": "a = [o]; n = a[0].numel(); return self.pad(x, a) * n * len(a)",
    "appended": "a = given[:0]\nfor t in given:\n    a.append(t)\nreturn self.pad(x, a)",
    "in a loop": "for _ in range(len(o)):\n    x = x + self.pad(x, [o])\nreturn x",
    "in each branch": "a = [o]; return self.pad(x, a) if len(o) > 1 else self.pad(-x, a)",
    "chosen": "a = [o] if len(o) > 1 else [o * 0]; return self.pad(x, a)",
    "split": "return self.pad(x, o.split(len(o)))",
}
CALL = torch.arange(10.0).view(5, 2), torch.tensor([0, 2, 5]), [torch.tensor([0, 4, 5])]
SERVE = """
import sys, torch
folder = sys.argv[1]
torch.ops.load_library(folder + "/runtime.so")
call, results = torch.load(folder + "/results.pt")
for name, expected in results.items():
    model = torch.jit.load(f"{folder}/{name}.pt").eval()
    for each in [model] * 4 + [torch.jit.freeze(model)] * 4:
        torch.testing.assert_close(each(*call), expected, msg=name)
torch.jit.load(folder + "/twice.pt")(*call)
"""


def script(body):
    class Model(torch.nn.Module):  # a class takes only one `forward`
        def __init__(self):
            super().__init__()
            self.kept = [CALL[1]]

    module = torch.jit.script(Model())
    module.define(PAD)
    signature = "def forward(self, x: Tensor, o: Tensor, given: List[Tensor]):\n"
    module.define(signature + textwrap.indent(body.replace("; ", "\n"), "    ") + "\n")
    return module


@pytest.mark.parametrize("name", REFUSED)
def test_a_script_that_could_read_a_list_again_is_refused(name, tmp_path):
    with raises("may use the list"):
        fj.export_library(script(REFUSED[name]), tmp_path / "runtime.so")


def test_freezing_makes_equal_lists_one(tmp_path):
    with raises("may use the list `offsets` again"):
        fj.export_library(torch.jit.freeze(script(SERVED["literals"]).eval()), tmp_path / "a.so")


def test_the_others_are_served(tmp_path):
    scripts = {name: script(body) for name, body in SERVED.items()}
    for name, each in scripts.items():
        assert calls_of(each, None), name
        each.save(tmp_path / f"{name}.pt")
    fj.export_library(scripts["literals"], tmp_path / "runtime.so")
    results = {name: each(*CALL) for name, each in scripts.items()}
    torch.save((CALL, results), tmp_path / "results.pt")
    script(REFUSED["twice"]).save(tmp_path / "twice.pt")  # which exporting has not seen
    command = sys.executable, "-I", "-c", SERVE, tmp_path
    done = subprocess.run(command, capture_output=True, text=True)
    assert "torch emptied the list offsets" in done.stderr, done.stderr[-3000:]
