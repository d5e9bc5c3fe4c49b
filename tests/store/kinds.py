"""Each kind of module in each placement, behind one way to make, drive and read it.

The stored fixtures hold modules and results of these kinds. Add kinds, and do not change them.
"""

import dataclasses
import os
import shutil
from unittest import mock

import pytest
import torch

import fbgemm_jit as fj
from fbgemm_jit.compat.configs.enums import ComputeDevice, EmbeddingLocation
from fbgemm_jit.compat.configs.optimizer_types import OptimType
from fbgemm_jit.compat.configs.row_types import SparseType
from fbgemm_jit.compat.inference import module as inference
from fbgemm_jit.compat.quantize.rows import quantize_embs
from fbgemm_jit.compat.training.dense import DenseTableBatchedEmbeddingBagsCodegen
from fbgemm_jit.compat.training.split import SplitTableBatchedEmbeddingBagsCodegen
from tests.embedding.support import assert_same_bits

# More rows than a cache of one set holds, so that steps evict.
ROWS = (50, 7, 40)
NAMES = ("user", "shop", "item")


def batch(number, rows=ROWS, bags=4):
    """Indices and offsets. They are not random, since torch may change its generator."""
    counts = torch.arange(3 * bags)
    ids = torch.cat([(counts * (number + 3) + 11 * number) % each for each in rows])
    return ids, torch.arange(0, len(ids) + 1, 3)


def random_rows(rows, dim, seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(each, dim, generator=generator, device="cpu") for each in rows]


def raw(tensor):
    """A copy that `assert_close` can compare, which it cannot do in float8."""
    tensor = tensor.detach().to("cpu", copy=True)
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


@dataclasses.dataclass(frozen=True)
class Kind:
    """The second table is always on the device, so that a placed module mixes placements."""

    name: str
    placement: str = "device"
    options: dict = dataclasses.field(default_factory=dict)

    dim = 8
    trains = True
    is_native = True

    @property
    def is_placed(self):
        return self.placement not in ("device", "HOST", "DEVICE")

    def but(self, name=None, **options):
        return dataclasses.replace(self, name=name or self.name, options=self.options | options)

    def make(self, folder=None, seed=1, rows=ROWS, names=NAMES, device="cpu", **options):
        """Another seed gives other contents. Files in `folder` are opened, or made."""
        if self.placement == "file":
            folder.mkdir(exist_ok=True)
        return self.build(folder, seed, rows, names, torch.device(device), self.options | options)

    def place(self, position, folder):
        if position == 1:
            return {}
        if self.placement == "file":
            return {"path": folder / f"{position}.table"}
        return {"placement": self.placement}

    def step(self, module, number):
        """Looks up that batch, trains on it if this kind trains, and returns the output."""
        output = module(*batch(number))
        if self.trains:
            gradient = torch.arange(output.numel()).view(output.shape) * (number + 2) % 7 - 3
            output.backward(gradient.to(output) / 4)
            with torch.no_grad():
                for parameter in module.parameters():
                    if parameter.grad is not None:
                        parameter.sub_(parameter.grad / 8).grad = None
        return output.detach()

    def steps(self, module, numbers=range(3)):
        return [self.step(module, number) for number in numbers]

    def tune(self, module):
        """Changes the numbers that can change after construction."""

    def used(self, *arguments, **options):
        """A module with a past: other hyperparameters, and changed rows in its cache or buffer."""
        module = self.make(*arguments, **options)
        self.tune(module)
        self.steps(module)
        return module

    def close(self, module):
        """Lets another module open its files."""

    def blank(self, folder, **options):
        """A module to load into. Only files, which a checkpoint lacks, have the first contents."""
        return self.make(folder, None if self.trains and self.placement == "file" else 2, **options)

    def handed_over(self, module, folder, successor):
        """Copies the module's files as the manual says, and returns the folder that has them."""
        if self.placement == "file":
            if self.trains:
                module.flush()
            shutil.copytree(folder, successor)
        return successor

    def complete(self, module, source):
        """Gives a module that has loaded the source's checkpoint what that never holds."""

    def assert_resumes(self, module, source):
        assert_same_bits(self.steps(module, range(3, 6)), self.steps(source, range(3, 6)))
        assert_same_bits(self.contents(module), self.contents(source))


class Trained(Kind):
    def build(self, folder, seed, rows, names, device, options):
        tables = [
            fj.Table(count, self.dim, name, **self.place(position, folder))
            for position, (count, name) in enumerate(zip(rows, names, strict=True))
        ]
        options = {"optimizer": fj.optim.PartialRowwiseAdam(lr=0.1, eps=0.01)} | options
        return fj.TableBatchedEmbedding(tables, seed=seed, device=device, **options)

    def tune(self, module):
        if "lr" in module.hyperparameters:
            # float32 holds neither.
            module.hyperparameters["lr"] = 0.03
            module.hyperparameters["beta1"] = 0.8

    def contents(self, module):
        found = {"step": int(module.step), "seed": int(module.seed), **module.hyperparameters}
        for table in range(len(module.tables)):
            tensors = {"rows": module.table_weights(table), **module.table_state(table)}
            found |= {f"{name} {table}": raw(tensor) for name, tensor in tensors.items()}
        return found

    def close(self, module):
        if self.placement == "file":
            module.close()


class Quantized(Kind):
    dim = 16
    trains = False

    def build(self, folder, seed, rows, names, device, options):
        options = dict(options)
        formats, kept = options.pop("formats", ["int8"]), options.pop("kept_rows", None)
        plain = [
            fj.QuantizedTable(
                count,
                self.dim,
                name,
                format=formats[position % len(formats)],
                kept_rows=None if position else kept,
            )
            for position, (count, name) in enumerate(zip(rows, names, strict=True))
        ]
        tables = [dataclasses.replace(t, **self.place(i, folder)) for i, t in enumerate(plain)]
        missing = [
            i for i, table in enumerate(tables) if table.path and not os.path.exists(table.path)
        ]
        if missing:
            source = fj.QuantizedTableBatchedEmbedding(plain, device="cpu", **options)
            self.fill(source, seed)
            for position in missing:
                source.save_table(position, tables[position].path)
        module = fj.QuantizedTableBatchedEmbedding(tables, device=device, **options)
        if device.type != "meta":
            self.fill(module, seed)
        return module

    def fill(self, module, seed):
        values = random_rows([table.rows for table in module.tables], self.dim, seed)
        for position, table in enumerate(module.tables):
            if not table.path:
                ids = torch.arange(table.rows, device="cpu")
                if table.kept_rows is not None:
                    module.set_remapping(position, remapping(table.rows, table.kept_rows, seed))
                module.update_rows(position, ids, values[position])

    def contents(self, module):
        return {f"rows {t}": raw(module.table_weights(t)) for t in range(len(module.tables))}


def remapping(ids, kept, seed):
    rows = (torch.arange(ids, device="cpu") + 7 * seed) % ids
    return rows.masked_fill(rows >= kept, -1)


class DropIn(Kind):
    """With no GPU, the CPU plays the device of the locations that need one."""

    is_native = False

    def location(self, position, device):
        name = self.placement if position != 1 or not self.is_placed else "DEVICE"
        return EmbeddingLocation["DEVICE" if device.type == "cuda" and name == "HOST" else name]


class Split(DropIn):
    def build(self, folder, seed, rows, names, device, options):
        locations = [self.location(position, device) for position in range(len(rows))]
        computer = ComputeDevice(locations[0] != EmbeddingLocation.HOST)
        specs = [(n, self.dim, at, computer) for n, at in zip(rows, locations, strict=True)]
        defaults = {"optimizer": OptimType.PARTIAL_ROWWISE_ADAM, "learning_rate": 0.1, "eps": 0.01}
        defaults |= {"table_names": list(names), "uvm_host_mapped": True}
        options = {key: value for key, value in (defaults | options).items() if value is not None}
        module = SplitTableBatchedEmbeddingBagsCodegen(specs, device=device, **options)
        return self.filled(module, rows, seed)

    def filled(self, module, rows, seed):
        views = module.split_embedding_weights()
        for view, values in zip(views, random_rows(rows, self.dim, seed), strict=True):
            if view.is_floating_point():
                view.copy_(values)
        return module

    def contents(self, module):
        found = {f"rows {t}": raw(rows) for t, rows in enumerate(module.split_embedding_weights())}
        for table, states in enumerate(self.states(module)):
            found |= {f"state {i} {table}": raw(state) for i, state in enumerate(states)}
        return found

    def states(self, module):
        return module.split_optimizer_states()


class Dense(Split):
    def build(self, folder, seed, rows, names, device, options):
        specs = [(count, self.dim) for count in rows]
        module = DenseTableBatchedEmbeddingBagsCodegen(specs, use_cpu=True, **options)
        self.filled(module, rows, seed)
        return module.to(device) if device.type == "cuda" else module

    def states(self, module):
        return []


class NBit(DropIn):
    dim = 16
    trains = False

    def build(self, folder, seed, rows, names, device, options):
        options = {"output_dtype": SparseType.FP32, "uvm_host_mapped": True} | options
        formats, kept = options.pop("formats", ["int8"]), options.pop("kept_rows", None)
        if kept:
            options["index_remapping"] = [remapping(rows[0], kept, seed).int(), None, None]
            rows = (kept, *rows[1:])
        specs = [
            (name, count, self.dim, SparseType(formats[i % len(formats)]), self.location(i, device))
            for i, (count, name) in enumerate(zip(rows, names, strict=True))
        ]
        use_cpu = specs[0][4] == EmbeddingLocation.HOST
        with mock.patch.object(inference, "checked_device", lambda *_: (use_cpu, device)):
            module = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
                specs, device=device, **options
            )
        module.initialize_weights()
        values, fp8 = random_rows(rows, self.dim, seed), SparseType.FP8.default_config()
        module.assign_embedding_weights(
            [quantize_embs(each, spec[3], fp8) for each, spec in zip(values, specs, strict=True)]
        )
        return module

    def complete(self, module, source):
        module.assign_embedding_weights(source.split_embedding_weights())

    def contents(self, module):
        views = module.split_embedding_weights(split_scale_shifts=False)
        return {f"rows {table}": raw(rows) for table, (rows, _) in enumerate(views)}


TRAINED = [
    Trained("trained"),
    Trained("trained-host", "host"),
    Trained("trained-cached", "cached", {"cache_rows": 32}),
    Trained("trained-file", "file"),
    Trained("trained-buffered", "file", {"file_buffer_bytes": 1 << 20}),
]
UNFUSED = Trained("unfused", options={"optimizer": None})
QUANTIZED = [
    Quantized("quantized"),
    Quantized("quantized-host", "host"),
    Quantized("quantized-cached", "cached", {"cache_rows": 32}),
    Quantized("quantized-file", "file"),
]
SPLIT = [
    Split("split", "HOST"),
    Split("split-device", "DEVICE"),
    Split("split-managed", "MANAGED"),
    Split("split-cached", "MANAGED_CACHING", {"cache_sets": 1}),
]
DENSE = Dense("dense", "HOST")
NBIT = [
    NBit("nbit", "HOST"),
    NBit("nbit-device", "DEVICE"),
    NBit("nbit-managed", "MANAGED"),
    NBit("nbit-cached", "MANAGED_CACHING", {"cache_sets": 1}),
]
ALL = [*TRAINED, UNFUSED, *QUANTIZED, *SPLIT, DENSE, *NBIT]
NATIVE = [kind for kind in ALL if kind.is_native]
# An n-bit module's state_dict lacks its rows, so only a pruned one has anything to load.
LOADABLE = [kind.but(kept_rows=30) if kind in QUANTIZED + NBIT else kind for kind in ALL]
KINDS = {kind.name: kind for kind in ALL}


def each(kinds):
    return pytest.mark.parametrize("kind", kinds, ids=lambda kind: kind.name)
