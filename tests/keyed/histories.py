"""A random life of a module with keyed tables, in which each event is held to a dict."""

import copy
import dataclasses
import io
import pickle

import torch

import fbgemm_jit as fj
from tests.batches import Batch
from tests.embedding.support import ADAGRAD, make
from tests.keyed.support import EXTREMES, DictTable, random_keys

# Two features share the first table, with an ordinary one between them.
FEATURES = 0, 1, 2, 0
ORDINARY_ROWS = 7


def draw_table(draw, dim):
    return fj.KeyedTable(
        dim,
        max_rows=draw.choice([None, 150, 151, 400]),
        min_count=draw.choice([1, 1, 2, 3]),
        max_idle_steps=draw.choice([None, None, 1, 4]),
        padding_idx=draw.choice([None, 0, -1]),
        eviction=draw.choice(["lru", "lfu"]),
    )


class History:
    def __init__(self, draw, device, folder=None):
        """With a folder, restarts move tables into files there, and then open those again."""
        torch.manual_seed(draw.getrandbits(32))
        self.draw, self.device, self.folder = draw, device, folder
        self.specs = [draw_table(draw, 3), fj.Table(ORDINARY_ROWS, 5), draw_table(draw, 21)]
        self.universe = torch.cat([torch.tensor(EXTREMES), random_keys(draw.choice([30, 900]))])
        self.dicts = {}
        self.use(self.new_module())
        self.dicts = {t: DictTable(self.tables, t) for t in (0, 2)}

    def new_module(self):
        return make(self.device, ADAGRAD, self.specs, features=FEATURES)

    def use(self, tables):
        self.tables, self.optimizer = tables, torch.optim.SGD(tables.parameters(), 0.1)
        for each in self.dicts.values():
            each.tables = tables

    def keys(self, count):
        """Some are common, and most are rare."""
        return self.universe[(torch.rand(count) ** 2 * len(self.universe)).long()]

    def batch(self):
        lengths = [torch.randint(4, (self.draw.randint(1, 8),)) for _ in FEATURES]
        lengths[0][0] += 1
        ids = [self.keys(int(each.sum())) for each in lengths]
        ids[1] = torch.randint(ORDINARY_ROWS, ids[1].shape)
        return Batch(ids, lengths)

    def blocks(self, output, batch):
        dims = [self.specs[t].dim for t in FEATURES]
        if batch.batch_sizes is None:
            return output.split(dims, 1)
        parts = output.split([n * dim for n, dim in zip(batch.batch_sizes, dims, strict=True)])
        return [part.view(-1, dim) for part, dim in zip(parts, dims, strict=True)]

    def look_up(self):
        batch = self.batch()
        output = batch.feed(self.tables)
        for t, each in self.dicts.items() if self.tables.training else ():
            own = (batch.ids[f].tolist() for f, table in enumerate(FEATURES) if table == t)
            each.follow_lookup([key for keys in own for key in keys])
        for f, block in enumerate(self.blocks(output.detach().cpu().double(), batch)):
            if each := self.dicts.get(FEATURES[f]):
                bags, rows = (
                    torch.repeat_interleave(batch.lengths[f]),
                    each.read(batch.ids[f].tolist()),
                )
                exact = torch.zeros_like(block).index_add(0, bags, rows)
                torch.testing.assert_close(block, exact, rtol=1e-4, atol=1e-5)
        return batch, output

    def train(self):
        """Backward passes may follow their lookups at once, or only after all of them."""
        is_late, outputs = self.draw.random() < 0.5, []
        for _ in range(self.draw.randint(1, 3)):
            batch, output = self.look_up()
            grad = torch.randn(output.shape)
            for f, block in enumerate(self.blocks(grad, batch)):
                if each := self.dicts.get(FEATURES[f]):
                    bags = torch.repeat_interleave(batch.lengths[f])
                    each.take_gradient(batch.ids[f].tolist(), block[bags])
            outputs.append((output, grad.to(self.device)))
            while outputs and not is_late:
                torch.autograd.backward(*outputs.pop())
        for output, grad in outputs:
            output.backward(grad)
        self.optimizer.step()
        self.optimizer.zero_grad()
        for each in self.dicts.values():
            each.step()

    @torch.no_grad()
    def only_look(self):
        self.tables.train(self.draw.random() < 0.5)
        self.look_up()
        self.tables.train()

    def evict(self):
        t, keys = self.draw.choice([0, 2]), self.keys(20)
        had = {*keys.tolist()} & {*self.dicts[t].rows}
        assert self.tables.evict(t, keys) == len(had)
        self.dicts[t].evict(had)

    def write(self):
        t, keys = self.draw.choice([0, 2]), self.keys(9)
        each = self.dicts[t]
        keys = keys[keys != each.spec.padding_idx] if each.spec.padding_idx is not None else keys
        rows = torch.randn(len(keys), each.spec.dim)
        self.tables.update_rows(t, keys, rows)
        each.evict({*each.rows} - {*self.tables.table_keys(t).tolist()})
        each.add(keys.tolist(), rows)

    def restart(self):
        way, file = self.draw.choice(["checkpoint", "pickle", "copy"]), io.BytesIO()
        if self.folder:
            return self.restart_from_files(by_pickle=way == "pickle")
        if way != "checkpoint":
            is_copy = way == "copy"
            return self.use(
                copy.deepcopy(self.tables) if is_copy else pickle.loads(pickle.dumps(self.tables))
            )
        torch.save(self.tables.state_dict(), file)
        fresh = self.new_module()
        fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        return self.use(fresh)

    def restart_from_files(self, by_pickle):
        saved = pickle.dumps(self.tables) if by_pickle else copy.deepcopy(self.tables.state_dict())
        self.tables.close()
        if by_pickle:
            return self.use(pickle.loads(saved))
        t = self.draw.randrange(len(self.specs))
        self.specs[t] = dataclasses.replace(self.specs[t], path=self.folder / str(t))
        fresh = self.new_module()
        fresh.load_state_dict(saved)
        return self.use(fresh)

    def live(self, events, after_each=lambda: None):
        kinds = [self.train] * 8 + [self.only_look, self.evict, self.write, self.restart]
        for _ in range(events):
            self.draw.choice(kinds)()
            for each in self.dicts.values():
                each.check()
            after_each()
