import logging

import pytest
import torch

from fbgemm_jit.compat.training import monitoring
from tests.compat.twins import assert_same_or_both_refuse


@pytest.mark.parametrize("number", [-1, 0, 3])
def test_configs_create_what_the_wheels_do(number):
    def steps(reporter):
        return reporter and [step for step in range(8) if reporter.should_report(step)]

    for program in (
        lambda m: steps(m.StdLogStatsReporterConfig(number).create_reporter()),
        lambda m: steps(m.StdLogStatsReporter(number)),
        lambda m: m.TBEStatsReporterConfig(number).create_reporter(),
        lambda m: m.TBEInputMultiplexerConfig(number).create_tbe_input_multiplexer(None),
    ):
        assert_same_or_both_refuse("tbe.monitoring", program)


def test_reporter_logs(caplog):
    caplog.set_level(logging.INFO)
    reporter = monitoring.StdLogStatsReporter(1)
    reporter.report_duration(3, "wait", 1.5, "users", "a", "us")
    reporter.report_data_amount(4, "weights", 64, "items", "b")
    assert caplog.messages == [
        "step 3, module a, table users: wait is 1.5 us",
        "step 4, module b, table items: weights is 64 bytes",
    ]


def test_timer_reports_spans_in_order_once_they_have_ended(monkeypatch):
    events, reports = [], []

    class Event:
        reached = 0

        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.stream, self.time = stream, len(events) ** 2
            events.append(self)

        def query(self):
            return self.time <= Event.reached

        def elapsed_time(self, end):
            return end.time - self.time

    monkeypatch.setattr(torch.cuda, "Event", Event)
    timer = monitoring.AsyncSeriesTimer(lambda *report: reports.append(report))
    for context in "ab":
        with timer.recording(context, "stream"):
            pass
    assert not reports
    assert {event.stream for event in events} == {"stream"}
    with pytest.raises(AssertionError, match="not running"):
        timer.stop("c")
    Event.reached = 9
    timer.start()
    assert reports == [("a", 1), ("b", 5)]
    with pytest.raises(AssertionError, match="already running"):
        timer.start()
