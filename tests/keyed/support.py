"""What the tests of keyed tables share, and a dict in float64 that they are held to."""

import collections
import functools

import torch

import fbgemm_jit as fj
from fbgemm_jit.runtime.backends import backend_of
from tests.embedding.support import ADAGRAD, assert_same_bits, make

DIM = 5
EXTREMES = [0, -1, 1, -2, -3, 2**63 - 1, -(2**63), 2**32, 2**32 - 1, 2**40]


def keyed(device, optimizer=ADAGRAD, update="auto", **options):
    """One table, whose lookups give a row for each key."""
    tables = [fj.KeyedTable(DIM, "user", **options)]
    return make(device, optimizer, tables, pooling="none", update=update)


def ids(tables, keys):
    return torch.as_tensor(keys, dtype=torch.int64).to(tables.weights.device)


def look_up(tables, keys):
    return tables(ids(tables, keys))


def see(tables, *batches):
    """Training lookups that no update follows."""
    with torch.no_grad():
        return [look_up(tables, keys) for keys in batches][-1]


def step(tables, *batches):
    for keys in batches:
        look_up(tables, keys).float().sin().sum().backward()


def held(tables, table=0):
    return set(tables.table_keys(table).tolist())


def values(tables, keys, table=0):
    return tables.table_values(table, ids(tables, keys)).cpu()


def random_keys(count):
    return torch.randint(-(2**63), 2**63 - 1, (count,))


def first_values(keys, dim=DIM, position=0, seed=1):
    """From a table on the CPU that is never trained."""
    return see(_untrained(dim, position, seed, backend_of(torch.empty(0))), keys)


@functools.cache
def _untrained(dim, position, seed, backend):
    specs = [fj.KeyedTable(dim) for _ in range(position + 1)]
    return make("cpu", ADAGRAD, specs, seed, features=[position], pooling="none")


def by_key(tables, table=0):
    """All that a table has learned, in the order of its keys."""
    keys, order = tables.table_keys(table).sort()
    states = {name: state[order] for name, state in tables.table_state(table).items()}
    return {"keys": keys, "values": tables.table_values(table, keys), **states}


def assert_same_state(first, second):
    assert_same_bits(first.state_dict(), second.state_dict())


class DictTable:
    """Follows one keyed table of a module under ADAGRAD, with exact counts and ages.

    It takes the table's word for which keys `max_rows` evicts, and checks that they could go.
    """

    def __init__(self, tables, position):
        self.tables, self.position, self.spec = tables, position, tables.tables[position]
        self.rows, self.sums, self.last_step = {}, {}, {}
        self.counts, self.gradients = collections.Counter(), {}
        self.steps = self.admissions = self.evictions = 0

    def follow_lookup(self, keys):
        """Comes after the module's training lookup of these keys."""
        spec, keys = self.spec, [key for key in keys if key != self.spec.padding_idx]
        self.counts.update(key for key in keys if key not in self.rows)
        new = [key for key in {*keys} - {*self.rows} if self.counts[key] >= spec.min_count]
        gone = {*self.rows} - held(self.tables, self.position)
        assert len(gone) == max(len(self.rows) + len(new) - (spec.max_rows or 2**32), 0)
        assert not gone & {*keys, *self.gradients}
        self.evict(gone)
        self.add(new, first_values(new, spec.dim, self.position))
        self.last_step.update({key: self.steps for key in keys if key in self.rows})

    def add(self, keys, rows):
        for key, row in zip(keys, rows.double(), strict=True):
            self.admissions += key not in self.rows
            self.sums.setdefault(key, torch.zeros_like(row))
            self.rows[key], self.last_step[key] = row, self.steps

    def evict(self, keys):
        for key in {*keys} & {*self.rows}:
            del self.rows[key], self.sums[key], self.last_step[key]
            self.evictions += 1

    def read(self, keys):
        zeros = torch.zeros(self.spec.dim, dtype=torch.float64)
        return torch.stack([zeros, *(self.rows.get(key, zeros) for key in keys)])[1:]

    def take_gradient(self, keys, grad):
        for key, row in zip(keys, grad.double(), strict=True):
            if key in self.rows:
                self.gradients[key] = self.gradients.get(key, 0) + row

    def step(self):
        for key, grad in self.gradients.items():
            self.sums[key] = self.sums[key] + grad**2
            change = ADAGRAD.lr * grad / (self.sums[key].sqrt() + ADAGRAD.eps)
            self.rows[key] = self.rows[key] - change
        if limit := self.spec.max_idle_steps:
            self.evict([key for key, last in self.last_step.items() if self.steps - last >= limit])
        self.gradients, self.steps = {}, self.steps + 1

    def check(self):
        found, keys = by_key(self.tables, self.position), sorted(self.rows)
        assert found["keys"].tolist() == keys
        counts = {"size": len(keys), "admissions": self.admissions, "evictions": self.evictions}
        assert self.tables.table_statistics(self.position) == counts
        for name, own in (("values", self.rows), ("sum", self.sums)) if keys else ():
            exact = torch.stack([own[key] for key in keys])
            torch.testing.assert_close(found[name].cpu().double(), exact, rtol=1e-4, atol=1e-5)
