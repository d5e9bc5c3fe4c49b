"""The models of `programs` and their data, and their training in plain torch."""

from dataclasses import dataclass

import torch

FEATURES = {"goods": ["item", "history"], "users": ["user"]}
NAMES = [name for names in FEATURES.values() for name in names]
# The buckets do not divide evenly between two ranks.
BUCKETS, IDS, DIM, BAGS, STEPS, LR, EPS = 7, 24, 8, 5, 6, 0.1, 1e-3
BETA1, BETA2 = 0.9, 0.999


@dataclass(frozen=True)
class Case:
    kernel: str
    optimizer: str
    sequences: bool = False
    weighted: bool = False

    @property
    def is_virtual(self):
        return self.kernel != "key_value"

    @property
    def rows(self):
        return BUCKETS * 2**48 if self.is_virtual else 2 * IDS + 1

    @property
    def ids(self):
        """Those that batches draw from. They include the first and the last."""
        return torch.arange(IDS) * (self.rows - 1) // (IDS - 1)


CASES = {
    "dram bags": Case("dram_virtual_table", "EXACT_ROWWISE_ADAGRAD", weighted=True),
    "dram sequences": Case("dram_virtual_table", "ADAM", sequences=True),
    "ssd bags": Case("ssd_virtual_table", "PARTIAL_ROWWISE_ADAM"),
    "ssd sequences": Case("ssd_virtual_table", "EXACT_ROWWISE_ADAGRAD", sequences=True),
    "key_value bags": Case("key_value", "EXACT_ROWWISE_ADAGRAD", weighted=True),
    "key_value sequences": Case("key_value", "EXACT_ROWWISE_ADAGRAD", sequences=True),
}


def rate(step):
    return LR * 0.8**step


def batch(step, halves):
    """Gives each feature's places in `Case.ids`, the lengths of its bags, and its weights."""
    features = []
    for feature in range(len(NAMES)):
        parts = []
        for half in halves:
            generator = torch.Generator().manual_seed(100 * step + 10 * feature + half)
            lengths = torch.randint(4, (BAGS,), generator=generator)
            # In one step the second rank has no ids, and still has to count it.
            most = IDS // 3 if step == 1 else IDS
            places = torch.randint(most, (int(lengths.sum()),), generator=generator)
            parts.append((places, lengths, torch.rand(len(places), generator=generator)))
        features.append([torch.cat(each) for each in zip(*parts, strict=True)])
    return [list(each) for each in zip(*features, strict=True)]


def loss(outputs):
    return sum(
        (rows - torch.arange(DIM) * f / DIM).square().sum() for f, rows in enumerate(outputs)
    )


def trained(case, first):
    """Gives each table's rows after all steps."""
    tables = {name: rows.double().requires_grad_() for name, rows in first.items()}
    moments = {name: torch.zeros(2, IDS, DIM, dtype=torch.float64) for name in tables}
    owners = [name for name, features in FEATURES.items() for _ in features]
    for step in range(STEPS):
        outputs, used = [], {name: [] for name in tables}
        for name, places, lengths, weights in zip(owners, *batch(step, [0, 1]), strict=True):
            rows = tables[name][places] * (weights[:, None] if case.weighted else 1)
            bags = torch.stack([bag.sum(0) for bag in rows.split(lengths.tolist())])
            outputs.append(rows if case.sequences else bags)
            used[name].append(places)
        grads = torch.autograd.grad(loss(outputs), list(tables.values()))
        for (name, table), grad in zip(tables.items(), grads, strict=True):
            at = torch.cat(used[name]).unique()
            table.data[at] -= rate(step) * direction(case, grad[at], moments[name], at, step + 1)
    return {name: rows.detach().float() for name, rows in tables.items()}


def direction(case, grad, moments, at, step):
    squares = grad.square() if case.optimizer == "ADAM" else grad.square().mean(1, keepdim=True)
    mean, variance = moments
    if case.optimizer == "EXACT_ROWWISE_ADAGRAD":
        variance[at] += squares
        return grad / (variance[at].sqrt() + EPS)
    mean[at] = BETA1 * mean[at] + (1 - BETA1) * grad
    variance[at] = BETA2 * variance[at] + (1 - BETA2) * squares
    return mean[at] / (1 - BETA1**step) / ((variance[at] / (1 - BETA2**step)).sqrt() + EPS)
