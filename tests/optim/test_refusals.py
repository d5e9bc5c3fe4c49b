"""What a kernel cannot express is refused, at the author's own line."""

import dataclasses
import inspect
import math
import statistics

import numpy as np
import pytest
import torch

import fbgemm_jit as fj


@dataclasses.dataclass
class Base(fj.optim.Optimizer):
    lr: float = 0.1

    def update(self, weight, grad, state):
        return weight


def build(optimizer):
    return fj.TableBatchedEmbedding([fj.Table(3, 4)], optimizer)


def assert_refused(method, function, message):
    """The error names the function's first line, which for a lambda is its only one."""
    with pytest.raises(fj.TraceError, match=message) as caught:
        build(type("Mine", (Base,), {method: function})())
    line = inspect.unwrap(function).__code__.co_firstlineno
    assert f"Mine.{method}" in str(caught.value)
    assert f'File "{__file__}", line {line}\n' in str(caught.value)


UPDATES = [
    (lambda o, w, g, s: w if g.norm() > 1 else g, "torch.where"),
    (lambda o, w, g, s: w if o.lr else g, "torch.where"),
    (lambda o, w, g, s: max(w, g), "maximum"),
    (lambda o, w, g, s: w * (0 < g < 1), "`&`"),
    (lambda o, w, g, s: w * math.sqrt(o.lr), "cannot become a Python number"),
    (lambda o, w, g, s: w * len(range(s.step)), "cannot become a Python number"),
    (lambda o, w, g, s: w - g[0], "cannot be indexed"),
    (lambda o, w, g, s: w - sum(g), "looped over"),
    (lambda o, w, g, s: w - statistics.mean(g), "looped over"),
    (lambda o, w, g, s: w - np.dot(w, g), "NumPy cannot"),
    (lambda o, w, g, s: w - np.median(g), "NumPy cannot"),
    (lambda o, w, g, s: w.add_(g), "cannot use 'add_'; it has abs, "),
    (lambda o, w, g, s: torch.sort(w), "cannot use 'sort'"),
    (lambda o, w, g, s: w - torch.randn_like(g), "cannot use 'randn_like'"),
    (lambda o, w, g, s: w - torch.ones(4) * g, "not with a Tensor"),
    (lambda o, w, g, s: w * g.mean(dim=0), "dim"),
    (lambda o, w, g, s: w * torch.norm(g, p=1), "'p'"),
    (lambda o, w, g, s: w * torch.norm(g, p=0), "'p'"),
    (lambda o, w, g, s: None, "must return the new row"),
    (torch.no_grad()(lambda o, w, g, s: None), "must return the new row"),
    (lambda o, w, g, s: (w, g), "not with a tuple"),
    (lambda o, w, g, s: setattr(o, "previous", g) or w, "cannot keep self.previous"),
    (lambda o, w, g, s: setattr(o, "lr", o.lr / 2) or w, "cannot keep self.lr"),
    (lambda o, w, g, s: w - s["m"], "declare 'm' first"),
    (lambda o, w, g, s: w - s.per_element("m"), "'m' never changes"),
    (lambda o, w, g, s: s.per_row("m") + s.per_element("m"), "another kind"),
    (lambda o, w, g, s: s.__setitem__("m", s.per_row("m") + g), "one number per row"),
    (lambda o, w, g, s: s.per_row("a b"), "identifier"),
    (lambda o, w, g, s: [s.per_row(name) for name in "abcdefghi"], "at most 8 states"),
    (lambda o, w, g, s: s.largest("m", every=1), "state.per_row before"),
    (lambda o, w, g, s: s.largest("m", every=s.per_row("m")), "cannot depend on the row"),
]
LOOKUPS = [
    (lambda o, s: s.per_element("m"), "one number per row"),
    (lambda o, s: s.per_element("m").sum(), "cannot read a per-element state"),
    (lambda o, s: s.__setitem__("m", s.per_row("m") + 1), "cannot change the state"),
]


@pytest.mark.parametrize(("function", "message"), UPDATES)
def test_updates(function, message):
    assert_refused("update", function, message)


@pytest.mark.parametrize(("function", "message"), LOOKUPS)
def test_lookup_scales(function, message):
    assert_refused("lookup_scale", function, message)


def test_the_error_quotes_the_innermost_line_of_the_author():
    def helper(grad):
        doubled = 2 * grad
        return math.exp(doubled)

    class Mine(Base):
        def update(self, weight, grad, state):
            return weight - helper(grad)

    with pytest.raises(fj.TraceError, match=r"line \d+\n    return math.exp\(doubled\)$"):
        build(Mine())


@pytest.mark.parametrize("value", [(0.9, 0.99), torch.tensor(0.1), math.nan])
def test_a_field_that_cannot_be_a_hyperparameter(value):
    with pytest.raises(fj.InputError, match="lr must be a number"):
        build(Base(lr=value))


def test_a_class_in_place_of_an_instance():
    with pytest.raises(fj.InputError, match="must be an instance"):
        build(fj.optim.SGD)


def test_a_missing_update():
    with pytest.raises(fj.TraceError, match="must define update"):
        build(fj.optim.Optimizer())


def test_a_state_whose_name_would_hide_a_method_of_the_module():
    class Clash(fj.optim.Optimizer):
        def update(self, weight, grad, state):
            state["dict"] = state.per_row("dict") + 1
            return weight

    with pytest.raises(fj.InputError, match="cannot be named 'dict'"):
        fj.TableBatchedEmbedding([fj.Table(2, 2)], Clash())


def test_a_forgotten_dataclass_decorator():
    class Plain(fj.optim.Optimizer):
        lr: float = 0.1

        def update(self, weight, grad, state):
            return weight - self.lr * grad

    with pytest.raises(fj.TraceError, match=r"Plain\.lr would be built in .* @dataclass"):
        fj.TableBatchedEmbedding([fj.Table(2, 2)], Plain())
