"""What two ranks run for test_ranks.py: each scenario in turn, in one pair of processes."""

import datetime
import gc
import json
import os
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.loops.ranks import first_copy, sharding, trainers, training, wrapping  # noqa: F401
from tests.loops.ranks.support import RANKS, SCENARIOS, make_tables


def older_ddp():
    """Gives a scenario whose DDP is made before any table, and so before the hooks."""
    ddp = DDP(nn.Linear(2, 1))

    def run():
        make_tables()
        ddp(torch.full((2,), float(dist.get_rank()))).backward()
        assert ddp.module.weight.grad.tolist() == [[0.5, 0.5]]

    return run


NAMES = ["older_ddp", *SCENARIOS]


def main(rank, folder, names):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.chdir(folder)
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), RANKS)
    store.set_timeout(datetime.timedelta(minutes=5))
    for name in names:
        gc.freeze()  # or a scenario's `gc.collect` takes a second
        # A new group for each, so that one that fails leaves no collective to the next.
        store.set(f"ready {name} {rank}", "")
        store.wait([f"ready {name} {1 - rank}"])
        dist.init_process_group(
            "gloo",
            store=dist.PrefixStore(name, store),
            rank=rank,
            world_size=RANKS,
            timeout=datetime.timedelta(seconds=60),
        )
        try:
            (older_ddp() if name == "older_ddp" else SCENARIOS[name])()
            failure = None
        except (Exception, pytest.fail.Exception):
            failure = traceback.format_exc()
        (folder / f"{name}.{rank}.json").write_text(json.dumps(failure))
        dist.destroy_process_group()
        if failure:  # closes the group's sockets, on which the other rank may be waiting
            gc.collect()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
