"""The oracle where the wheel is none: one unsharded model, trained on every rank's batch."""

import torch
from torch.nn import functional

from tests.compat.torchrec_programs import cases


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        (group,) = self.param_groups
        for rows in group["params"]:
            average = self.state[rows].setdefault("exp_avg", torch.zeros_like(rows))
            rows -= group["lr"] * average.lerp(rows.grad, 0.1).sign()
            average.lerp_(rows.grad, 0.01)


OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "lion": Lion}


@torch.no_grad()
def step_used_rows(optimizer, tables, batches):
    """A fused optimizer leaves alone the rows that no batch names, and their states."""

    def tensors(table):
        return {"rows": tables[table], **optimizer.state[tables[table]]}

    before = {table: {key: x.clone() for key, x in tensors(table).items()} for table in tables}
    optimizer.step()
    optimizer.zero_grad()
    for table, rows in tables.items():
        unused = torch.ones(len(rows), 1, dtype=torch.bool)
        for features in batches:
            for name, feature in features.items():
                if cases.TABLE_OF[name] == table:
                    unused[feature.ids] = False
        for key, after in tensors(table).items():
            if after.shape == rows.shape:
                after.copy_(torch.where(unused, before[table].get(key, 0), after))


def look_up_feature(case, rows, feature):
    if case.sequences:
        return rows[feature.ids]
    pooled = functional.embedding_bag(
        feature.ids,
        rows,
        feature.lengths.cumsum(0) - feature.lengths,
        mode="mean" if case.mean else "sum",
        per_sample_weights=feature.weights if case.weighted else None,
    )
    return pooled[feature.bag_of_sample]


def look_up(case, tables, batch):
    return {
        name: look_up_feature(case, tables[cases.TABLE_OF[name]], feature)
        for name, feature in batch.items()
    }


def train(case):
    """For each rank, its outputs at each step and the last rows."""
    tables = {table: rows.requires_grad_() for table, rows in cases.first_rows().items()}
    optimizer = OPTIMIZERS[case.optimizer](tables.values(), lr=cases.LR)
    results = [{"outputs": [], "rows": tables} for _ in range(cases.RANKS)]
    for step in range(cases.STEPS):
        batches = [cases.batch(step, rank, case.variable) for rank in range(cases.RANKS)]
        for features, result in zip(batches, results, strict=True):
            outputs = look_up(case, tables, features)
            (cases.loss(outputs) / cases.RANKS).backward()
            result["outputs"].append(outputs)
        step_used_rows(optimizer, tables, batches)
        optimizer.param_groups[0]["lr"] *= cases.LR_DECAY
    return results
