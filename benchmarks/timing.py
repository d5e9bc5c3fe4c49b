"""Times several contenders in alternating bursts, so that noise falls on all alike."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

Calls = Sequence[Callable[[], object]]

ROUNDS = 15
BURST_SECONDS = 0.08


def race(
    contenders: Mapping[str, Calls], wait: Callable[[], None] = lambda: None
) -> dict[str, list[float]]:
    """Seconds per call in each round. Each contender goes round its calls, one for each batch."""
    turns = {name: itertools.cycle(calls) for name, calls in contenders.items()}

    def burst(name: str, count: int) -> float:
        wait()
        start = time.perf_counter()
        for call in itertools.islice(turns[name], count):
            call()
        wait()
        return (time.perf_counter() - start) / count

    for name in turns:
        burst(name, 2)
    counts = {name: max(1, round(BURST_SECONDS / burst(name, 2))) for name in turns}
    seconds: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(ROUNDS):
        for name in turns:
            seconds[name].append(burst(name, counts[name]))
    return seconds


def speedup(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The median over the rounds of how many times as fast ours was."""
    return statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
