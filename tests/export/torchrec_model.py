"""Saves a quantized DLRM in each form that a server takes, with its libraries and its scores.

python -m tests.export.torchrec_model FOLDER
"""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn

import fbgemm_jit as fj
from examples.deploy import save_package

fj.install()

import torchrec  # noqa: E402
from torchrec.distributed.global_settings import set_propogate_device  # noqa: E402
from torchrec.fx import symbolic_trace  # noqa: E402
from torchrec.inference import modules as inference  # noqa: E402
from torchrec.models.dlrm import DLRM  # noqa: E402

from tests.compat.torchrec_programs import cases, models  # noqa: E402


class Served(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = DLRM(models.collection("cpu"), 3, [8, cases.DIM], [8, 1])

    def forward(self, dense: Tensor, values: Tensor, lengths: Tensor) -> Tensor:
        # In another order than the tables', so that they have to be permuted.
        keys = list(cases.TABLE_OF)[::-1]
        return self.model(dense, torchrec.KeyedJaggedTensor(keys, values, lengths=lengths))


def request(size):
    lengths = torch.randint(4, (len(cases.TABLE_OF) * size,))
    return torch.randn(size, 3), torch.randint(min(cases.ROWS.values()), (lengths.sum(),)), lengths


def scripted(model):
    model(*request(3))  # TorchRec's first call stores the order of the features
    leaves = ["IntNBitTableBatchedEmbeddingBagsCodegen"]
    return torch.jit.script(symbolic_trace(model, leaf_modules=leaves))


@torch.no_grad()
def main(folder):
    torch.manual_seed(0)
    model = inference.quantize_inference_model(Served()).eval()
    requests = [request(size) for size in (2, 5, 32, 7) * 10]
    torch.save((requests, [model(*each).flatten() for each in requests]), folder / "requests.pt")

    script = scripted(model)
    script.save(folder / "plain.pt")
    fj.export_library(script, folder / "plain.so")
    program = save_package(model, request(6), folder / "exported.pt2")
    fj.export_library(program, folder / "exported.so")

    set_propogate_device(True)  # or TorchRec puts the shards on GPUs
    rows = inference.get_table_to_weights_from_tbe(model)
    sharded, _ = inference.shard_quant_model(model, 2, "cpu", "cpu")
    inference.assign_weights_to_tbe(sharded, rows)
    scripted(sharded).save(folder / "sharded.pt")
    fj.export_library(torch.jit.load(folder / "sharded.pt"), folder / "sharded.so")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
