"""How near the kernels come to a loop that only moves the same bytes, and how threads help."""

import ctypes
import functools
import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from benchmarks import native
from benchmarks.contenders import Ours
from benchmarks.shapes import Batch, Shape, make_batches
from benchmarks.timing import Calls, race, speedup
from fbgemm_jit.runtime.memory import prefer_huge_pages
from fbgemm_jit.runtime.structs import TEAM
from fbgemm_jit.runtime.threads import thread_team

LOPSIDED = (
    Shape("even", 1_000_000, (64,), 16384, 20),
    Shape("one long bag", 1_000_000, (64,), 1, 16384 * 20),
    Shape("one hot row", 1_000_000, (64,), 16384, 20, zipf=5),
)
_DISTANCES = 8, 16, 32, 64, 128


def run(shapes: Sequence[Shape], thread_counts: Sequence[int]) -> None:
    """Prints the loop's time as a share of ours, for the shapes whose tables have one width."""
    print("| Shape | Threads | Forward, ms | of the limit | Step, ms | of the limit |")
    print("|---|--:|--:|--:|--:|--:|")
    for shape in (shape for shape in shapes if len(set(shape.dims)) == 1):
        ours, batches, grad = Ours(shape, "adagrad"), make_batches(shape, 8), shape.gradient()
        forwards, steps = {"ours": ours.forwards(batches)}, {"ours": ours.steps(batches, grad)}
        loops = [_Loop(ours, batch, grad) for batch in batches]
        for ahead in _DISTANCES:
            forwards[str(ahead)] = [functools.partial(loop.forward, ahead) for loop in loops]
            steps[str(ahead)] = [functools.partial(loop.step, ahead) for loop in loops]
        for threads in thread_counts:
            torch.set_num_threads(threads)
            cells = torch.no_grad()(_against_best)(forwards), _against_best(steps)
            print(f"| {shape.name} | {threads} | {' | '.join(cells)} |", flush=True)
        del ours, forwards, steps, loops


def _against_best(sides: dict[str, Calls]) -> str:
    ours, *loops = race(sides).values()
    share = speedup(ours, min(loops, key=statistics.median))
    return f"{1e3 * statistics.median(ours):.2f} | {share:.0%}"


def run_lopsided(shapes: Sequence[Shape] = LOPSIDED) -> None:
    every = torch.get_num_threads()
    print(f"| Batch | Forward, {every} threads against 1 | Backward |\n|---|--:|--:|")

    def on(threads: int, call: Callable[[], object]) -> Callable[[], object]:
        def run_on() -> object:
            torch.set_num_threads(threads)
            return call()

        return run_on

    for shape in shapes:
        ours, grad = Ours(shape, "adagrad"), shape.gradient()
        forwards = [ours.forward(batch) for batch in make_batches(shape, 4)]
        backwards = [functools.partial(f().backward, grad, retain_graph=True) for f in forwards]
        gains = []
        for calls in (forwards, backwards):
            sides = {"all": every, "one": 1}
            seconds = race({name: [on(n, call) for call in calls] for name, n in sides.items()})
            gains.append(f"{speedup(seconds['all'], seconds['one']):.2f}")
        print(f"| {shape.name} | {' | '.join(gains)} |", flush=True)
    torch.set_num_threads(every)


class _Loop:
    """The traffic of one batch, from addresses that are listed and sorted beforehand."""

    def __init__(self, ours: Ours, batch: Batch, grad: Tensor) -> None:
        tables = ours.tables()
        states = [ours.module.table_state(t)["sum"] for t in range(len(tables))]
        self.move = native.load("limits", f"-DROW_BYTES={tables[0][0].nbytes}").move
        self.move.argtypes = ctypes.c_char_p, *[ctypes.c_int64] * 6
        self.grad = grad
        self.rows = _addresses(tables, batch.ids_by_table())
        self.distinct, self.states = (_addresses(of, batch.used_rows()) for of in (tables, states))

    def forward(self, ahead: int) -> None:
        self._run(self.rows, 0, prefer_huge_pages(torch.empty_like(self.grad)), ahead)

    def step(self, ahead: int) -> None:
        self.forward(ahead)
        self._run(self.distinct, self.states.data_ptr(), self.grad, ahead)

    def _run(self, rows: Tensor, states: int, matrix: Tensor, ahead: int) -> None:
        team = TEAM.packer()(*thread_team())
        self.move(team, rows.data_ptr(), states, len(rows), matrix.data_ptr(), matrix.nbytes, ahead)


def _addresses(tables: Sequence[Tensor], ids: Sequence[Tensor]) -> Tensor:
    return torch.cat([t.data_ptr() + i * t[0].nbytes for t, i in zip(tables, ids, strict=True)])
