"""The interfaces through which a training module reports its statistics and its inputs."""

import abc
import collections
import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.compat.assertions import expect

_log = logging.getLogger(__name__)
_REPORT = "step %s, module %s, table %s: %s is %s %s"


class TBEStatsReporter(abc.ABC):
    """The base of objects to which a module reports times and sizes."""

    @abc.abstractmethod
    def should_report(self, iteration_step: int) -> bool:
        """Whether this step is one to report."""

    @abc.abstractmethod
    def register_stats(self, stats_name: str, amplifier: int = 1) -> None:
        """Announces the name of a statistic."""

    @abc.abstractmethod
    def report_duration(
        self,
        iteration_step: int,
        event_name: str,
        duration_ms: float,
        embedding_id: str = "",
        tbe_id: str = "",
        time_unit: str = "ms",
        enable_tb_metrics: bool = False,
    ) -> None:
        """Reports the time that an event took."""

    @abc.abstractmethod
    def report_data_amount(
        self,
        iteration_step: int,
        event_name: str,
        data_bytes: int,
        embedding_id: str = "",
        tbe_id: str = "",
        enable_tb_metrics: bool = False,
    ) -> None:
        """Reports a size in bytes."""


class StdLogStatsReporter(TBEStatsReporter):
    """Logs at the level INFO."""

    def __init__(self, report_interval: int) -> None:
        expect(report_interval > 0, f"report_interval must be positive, not {report_interval}")
        self.report_interval = report_interval

    def __repr__(self) -> str:
        return f"{type(self).__name__}(report_interval={self.report_interval})"

    def should_report(self, iteration_step: int) -> bool:
        """Whether the step is a multiple of the interval."""
        return not iteration_step % self.report_interval

    def register_stats(self, stats_name: str, amplifier: int = 1) -> None:
        """Does nothing, since every name is logged, registered or not."""

    def report_duration(
        self,
        iteration_step: int,
        event_name: str,
        duration_ms: float,
        embedding_id: str = "",
        tbe_id: str = "",
        time_unit: str = "ms",
        enable_tb_metrics: bool = False,
    ) -> None:
        """Logs the time that an event took."""
        _log.info(_REPORT, iteration_step, tbe_id, embedding_id, event_name, duration_ms, time_unit)

    def report_data_amount(
        self,
        iteration_step: int,
        event_name: str,
        data_bytes: int,
        embedding_id: str = "",
        tbe_id: str = "",
        enable_tb_metrics: bool = False,
    ) -> None:
        """Logs a size in bytes."""
        _log.info(_REPORT, iteration_step, tbe_id, embedding_id, event_name, data_bytes, "bytes")


@dataclasses.dataclass(frozen=True)
class TBEStatsReporterConfig:
    """The base of settings that make a reporter. This one makes none."""

    interval: int = -1

    def create_reporter(self) -> TBEStatsReporter | None:
        """Makes the reporter, or gives None."""
        expect(self.interval <= 0, "a positive interval needs a subclass that creates a reporter")
        return None


@dataclasses.dataclass(frozen=True)
class StdLogStatsReporterConfig(TBEStatsReporterConfig):
    """Makes a reporter that logs every `interval` steps."""

    def create_reporter(self) -> TBEStatsReporter | None:
        """Makes the reporter, or gives None if the interval is not positive."""
        return StdLogStatsReporter(self.interval) if self.interval > 0 else None


class AsyncSeriesTimer:
    """Times spans on a GPU without waiting. A later call reports those that have ended."""

    def __init__(self, report_functor: Callable[[Any, float], None]) -> None:
        self._report = report_functor
        self._started: Any = None
        self._spans: collections.deque[tuple[Any, Any, Any]] = collections.deque()

    def start(self, stream: torch.cuda.Stream | None = None) -> None:
        """Starts a span."""
        expect(self._started is None, "the timer is already running")
        self._started = _mark(stream)
        self._report_ended()

    def stop(self, context: Any, stream: torch.cuda.Stream | None = None) -> None:
        """Ends the span, which is reported with `context` once its time is known."""
        expect(self._started is not None, "the timer is not running")
        self._spans.append((_mark(stream), self._started, context))
        self._started = None
        self._report_ended()

    def recording(
        self, context: Any, stream: torch.cuda.Stream | None = None
    ) -> "AsyncSeriesTimerRecordedContext":
        """Gives a context manager that times its block."""
        return AsyncSeriesTimerRecordedContext(self, context, stream)

    def _report_ended(self) -> None:
        while self._spans and self._spans[0][0].query():
            end, start, context = self._spans.popleft()
            self._report(context, float(start.elapsed_time(end)))


def _mark(stream: torch.cuda.Stream | None) -> Any:
    event: Any = torch.cuda.Event(enable_timing=True)
    event.record(stream)
    return event


@dataclasses.dataclass(eq=False)
class AsyncSeriesTimerRecordedContext:
    """Times the block of a `with` statement."""

    timer: AsyncSeriesTimer
    context: Any
    stream: torch.cuda.Stream | None = None

    def __enter__(self) -> None:
        self.timer.start(self.stream)

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        self.timer.stop(self.context, self.stream)


@dataclasses.dataclass(frozen=True)
class TBEInfo:
    """Describes a module's tables to a multiplexer."""

    table_names: list[str]
    table_heights: list[int]
    tbe_uuid: str
    feature_table_map: list[int]
    table_dims: list[int]
    full_table_heights: list[int]
    full_table_dims: list[int]
    row_offset: list[int]
    col_offset: list[int]


@dataclasses.dataclass(frozen=True)
class TBEInputInfo:
    """One batch, as a multiplexer gets it."""

    indices: Tensor
    offsets: Tensor
    batch_size_per_feature_per_rank: list[list[int]] | None = None


class TBEInputMultiplexer(abc.ABC):
    """The base of objects that are shown a module's batches."""

    @abc.abstractmethod
    def should_run(self, step: int) -> bool:
        """Whether it wants this step's batch."""

    @abc.abstractmethod
    def run(self, tbe_input_info: TBEInputInfo) -> None:
        """Handles a batch."""


@dataclasses.dataclass(frozen=True)
class TBEInputMultiplexerConfig:
    """The base of settings that make a multiplexer. This one makes none."""

    start_batch: int = -1
    total_batch: int = 0

    def create_tbe_input_multiplexer(self, tbe_info: TBEInfo) -> TBEInputMultiplexer | None:
        """Makes the multiplexer, or gives None."""
        expect(self.start_batch == -1, "start_batch needs a subclass that creates a multiplexer")
        return None
