"""Lightning and Accelerate on two ranks."""

import os
from unittest import mock

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.loops.ranks.support import RANKS, compare, scenario, sgd


@scenario()
def reducer_driven_by_lightning():
    """Its manual optimization runs backward passes that no forward of DDP has announced."""
    from lightning.pytorch.overrides.distributed import prepare_for_backward

    def loop(ddp, optimizer, data):
        for batch in data:
            optimizer.zero_grad()
            loss = ddp.module(batch, [0][: dist.get_rank()])
            prepare_for_backward(ddp, loss)
            loss.backward()
            optimizer.step()

    compare(loop, find_unused_parameters=True)


def launched():
    """The environment that torchrun would give. The group is there, so the port is not used."""
    ranks = dict.fromkeys(["RANK", "LOCAL_RANK"], str(dist.get_rank()))
    sizes = dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(RANKS))
    others = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "OMP_NUM_THREADS": "1"}
    return mock.patch.dict(os.environ, ranks | sizes | others)


@scenario(automatic={"is_automatic": True}, manual={"is_automatic": False})
def lightning(is_automatic):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model, self.automatic_optimization = model, is_automatic

        def configure_optimizers(self):
            return sgd(self)

        def training_step(self, batch):
            if is_automatic:
                return self.model(batch)
            for _ in range(2):
                self.optimizers().zero_grad()
                self.manual_backward(self.model(batch))
                self.optimizers().step()

    def loop(model, _, data):
        options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1} if is_automatic else {}
        trainer = lightning.Trainer(
            accelerator="cpu",
            strategy="ddp",
            devices=RANKS,
            max_epochs=1,
            barebones=True,
            **options,
        )
        trainer.fit(Module(model), iter(data * 2))
        assert trainer.global_step == (3 if is_automatic else 12)

    with launched():
        compare(loop, wrap=lambda model: model, optimizer=lambda model: None)


@scenario()
def accelerate():
    from accelerate import Accelerator

    def loop(model, optimizer, data):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        ddp, optimizer = accelerator.prepare(model, optimizer)
        assert isinstance(ddp, DDP)
        for batch in data * 2:
            with accelerator.accumulate(ddp):
                accelerator.backward(ddp(batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(ddp.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()

    with launched():
        compare(loop, wrap=lambda model: model)
