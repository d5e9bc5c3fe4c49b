"""Times several contenders in alternating bursts, so that noise falls on all alike."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

Calls = Sequence[Callable[[], object]]
# Makes so many calls, and gives the seconds that each took.
Burst = Callable[[int], float]

ROUNDS = 9
BURST_SECONDS = 0.08


def burst_of(calls: Calls, wait: Callable[[], None] = lambda: None) -> Burst:
    """Goes round the calls, of which there is one for each batch."""
    turns = itertools.cycle(calls)

    def burst(count: int) -> float:
        wait()
        start = time.perf_counter()
        for call in itertools.islice(turns, count):
            call()
        wait()
        return (time.perf_counter() - start) / count

    return burst


def race(
    contenders: Mapping[str, Calls | Burst], wait: Callable[[], None] = lambda: None
) -> dict[str, list[float]]:
    """Gives each contender's seconds per call in each round."""
    bursts = {name: c if callable(c) else burst_of(c, wait) for name, c in contenders.items()}
    for burst in bursts.values():
        burst(2)
    counts = {name: max(1, round(BURST_SECONDS / burst(2))) for name, burst in bursts.items()}
    seconds: dict[str, list[float]] = {name: [] for name in bursts}
    for _ in range(ROUNDS):
        for name, burst in bursts.items():
            seconds[name].append(burst(counts[name]))
    return seconds


def speedup(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """The median over the rounds of how many times as fast ours was."""
    return statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
