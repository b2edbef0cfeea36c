"""The demo's timeline is a table."""

from examples.periodic_refresh.history import REBUILD, Event
from examples.periodic_refresh.report import RebuildCalls, timeline


def test_the_callers_row_is_labelled_and_lines_up():
    events = [
        Event("started", REBUILD, "long", "worker-1", 0),
        Event("skipped", REBUILD, None, "caller", 2.5, reason="duplicate", holder="long"),
    ]
    assert list(timeline(events, REBUILD, RebuildCalls("long", "long", "skip", "retry"))) == [
        "  0.0 s  worker-1  long run           RUNS",
        "  2.5 s  caller    second delay()     skipped: the same job is running (long run)",
    ]
