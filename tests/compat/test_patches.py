"""What a program replaces in one of FBGEMM's modules takes effect, or is refused."""

import ast
import functools
import inspect
import pathlib
import re
from unittest import mock

import pytest
import torch

from fbgemm_jit.compat import patches
from fbgemm_jit.compat.install import exports
from fbgemm_jit.compat.paths import PATHS
from tests.compat.training.modules import OURS, assert_same_state, split, train, wheel
from tests.compat.training.test_split import COMPILED
from tests.compat.twins import wheel_module

TRAINING = "split_table_batched_embeddings_ops_training"
Split = OURS.SplitTableBatchedEmbeddingBagsCodegen


def installed(path):
    module = patches.PatchableModule(f"fbgemm_gpu.{path}")
    vars(module).update(exports(*PATHS[path]))
    return module


def with_first_sums(original, register, assign, device, cpu, features, split, prefix, *rest, **kw):
    def filled(keep):
        def call(name, value):
            if name == "momentum1_host":
                value.data.fill_(0.1)
            keep(name, value)

        return call

    original(filled(register), filled(assign), device, cpu, features, split, prefix, *rest, **kw)


def test_a_replaced_helper_gives_adagrad_its_first_sums():
    modules = []
    for library in (installed(TRAINING), wheel()):
        helper = functools.partial(with_first_sums, library.apply_split_helper)
        with mock.patch.object(library, "apply_split_helper", helper):
            modules.append(split(library, optimizer="EXACT_ADAGRAD"))
    assert (modules[0].momentum1_host == 0.1).all()
    train(modules)
    assert_same_state(*modules)
    assert not split(optimizer="EXACT_ADAGRAD").momentum1_host.any()


def test_as_in_fbgemm_a_module_that_only_imports_the_name_changes_nothing():
    with mock.patch.object(installed("split_table_batched_embeddings_ops"), "apply_split_helper"):
        assert split().weights_host.numel()


def test_a_name_that_we_do_not_use_cannot_be_replaced():
    module = installed(TRAINING)
    with pytest.raises(NotImplementedError, match="construct_split_state would have no effect"):
        module.construct_split_state = print
    assert module.construct_split_state is OURS.construct_split_state


def names_in_functions(file, field="id"):
    """Gives the variables that they name, or with "attr" the attributes."""
    functions = ast.walk(ast.parse(pathlib.Path(file).read_text()))
    bodies = (line for f in functions if isinstance(f, ast.FunctionDef) for line in f.body)
    return {getattr(node, field, None) for line in bodies for node in ast.walk(line)}


@pytest.mark.parametrize("path", [p for p in PATHS if p and not re.search("ssd|kv_|uvm", p)])
def test_each_function_and_number_that_the_wheel_uses_is_used_here_or_fixed(path):
    ours, theirs = exports(*PATHS[path]), wheel_module(path)
    used = names_in_functions(theirs.__file__) & ours.keys() & vars(theirs).keys()
    used = {name for name in used if not inspect.isclass(ours[name])}
    if path in patches.CODE:
        used -= {*patches.CODE[path].fixed.split()}
        for adapter in patches.adapters_of(path):
            used -= names_in_functions(file := adapter.__file__) | names_in_functions(file, "attr")
    assert not used


def test_replaced_methods_are_called():
    def prepare_inputs(self, indices, *others):
        return prepare(self, torch.zeros_like(indices), *others)

    def apply_split(self, *arguments, **options):
        apply(self, *arguments, **options)
        self.last_prefix = options["prefix"]

    prepare, apply = Split.prepare_inputs, Split._apply_split
    with mock.patch.multiple(Split, prepare_inputs=prepare_inputs, _apply_split=apply_split):
        module = split()
        output = module(torch.arange(4), torch.arange(5))
    assert module.last_prefix == "weights"
    assert torch.equal(output, module(torch.zeros(4, dtype=torch.int64), torch.arange(5)))


@pytest.mark.parametrize("name", ["ema_inplace", "writeback_hook", "_prefetch"])
def test_a_replaced_method_that_would_never_be_called_is_refused(name, monkeypatch):
    monkeypatch.setattr(Split, name, print, raising=False)
    with pytest.raises(NotImplementedError, match=name):
        split(**COMPILED.get(name.partition("_")[0], {}))
