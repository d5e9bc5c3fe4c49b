"""Trains the MovieLens model, quantizes and exports it, and has a C++ program serve it.

Run it from the repository's root, as `python -m examples.deploy`.
"""

import argparse
import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

import fbgemm_jit as fj

SERVER_SOURCE = Path(__file__).with_name("server.cpp")


class Scorer(nn.Module):
    """Predicts the ratings of a batch whose bags are users, then movies, then their genres."""

    def __init__(self, tables: nn.Module) -> None:
        super().__init__()
        self.tables = tables

    def forward(self, indices: Tensor, offsets: Tensor) -> Tensor:
        user, movie, genres = self.tables(indices, offsets).chunk(3, dim=1)
        item = movie + genres
        ratings: Tensor = user[:, 0] + item[:, 0] + (user * item).sum(dim=1)
        return ratings


def save_package(model: nn.Module, example: Sequence[Tensor], path: Path) -> ExportedProgram:
    """Compiles a model with AOTInductor, and notes for the server which inputs that takes."""
    any_size = [{0: torch.export.Dim.AUTO}] * len(example)
    program = torch.export.export(model, tuple(example), dynamic_shapes=any_size)
    inputs = "; ".join(
        " ".join([str(each.dtype).removeprefix("torch."), "any", *map(str, each.shape[1:])])
        for each in example
    )
    torch._inductor.aoti_compile_and_package(
        program,
        package_path=str(path),
        inductor_configs={"aot_inductor.metadata": {"inputs": inputs}},
    )
    return program


def build_program(source: Path, program: Path, *flags: str) -> None:
    """Links it to the libtorch that lies within the Python package."""
    home = Path(torch.__file__).parent
    command = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++20", *flags, str(source)]
    command += f"-I{home / 'include'}", f"-L{home / 'lib'}", f"-Wl,-rpath,{home / 'lib'}"
    subprocess.run(
        [*command, "-ltorch_cpu", "-lc10", "-ldl", "-pthread", "-o", program], check=True
    )


def as_request(inputs: Sequence[Tensor]) -> str:
    """Spells tensors as the server reads them."""
    return "; ".join(
        f"{str(each.dtype).removeprefix('torch.')} {' '.join(map(str, each.shape))}: "
        + " ".join(map(repr, each.flatten().tolist()))
        for each in inputs
    )


def ask(command: Sequence[str | Path], requests: Sequence[Sequence[Tensor]]) -> list[Tensor | str]:
    """Runs the server in an empty environment. Gives each request's scores, or its error."""
    text = "".join(as_request(inputs) + "\n" for inputs in requests)
    environment = {"OMP_NUM_THREADS": "1"}  # each request has a thread of its own
    output = subprocess.check_output(command, input=text, text=True, env=environment)
    replies = dict(line.partition(" ")[::2] for line in output.splitlines())
    return [
        reply if reply.startswith("error") else torch.tensor([*map(float, reply.split())])
        for reply in (replies[str(number)] for number in range(len(requests)))
    ]


def main() -> None:
    from examples import movielens  # which needs its data set

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=movielens.EPOCHS)
    parser.add_argument("--folder", type=Path, default=Path("build/deploy"))
    options = parser.parse_args()
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    sizes, train, validation, test = movielens.load_data()
    trained = movielens.Fused(sizes)
    for _ in range(options.epochs):
        movielens.time_learning(trained, train)
    model = fj.quantize(Scorer(trained.tables), "int8").eval()

    torch.jit.script(model).save(folder / "model.pt")
    program = save_package(model, validation[:2], folder / "model.pt2")
    fj.export_library(program, folder / "runtime.so")
    build_program(SERVER_SOURCE, folder / "server")

    bad = torch.tensor([0, 10**6, 0]), torch.arange(4)
    print("MovieLens ratings, from GroupLens Research")
    print(f"Python       test RMSE {movielens.rmse(model(*test[:2]) - test.ratings):.6f}")
    for kind, name in (("TorchScript", "model.pt"), ("AOTInductor", "model.pt2")):
        command = folder / "server", folder / "runtime.so", folder / name, "2"
        refusal, scores = ask(command, [bad, test[:2]])
        assert isinstance(scores, Tensor), scores
        print(f"{kind}  test RMSE {movielens.rmse(scores - test.ratings):.6f}")
        print(f"  and to a bad request: ...{str(refusal).strip()[-70:]}")
    print(f"The server and its files are in {options.folder}")


if __name__ == "__main__":
    main()
