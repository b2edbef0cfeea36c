"""When a `once_per` job is due. All times are seconds on Redis's clock."""

import copy
import json
import math
from dataclasses import asdict, dataclass
from datetime import datetime, tzinfo
from typing import Any, Protocol

from .text import compact_json


@dataclass(frozen=True, slots=True)
class LastRun:
    """The record of a job's latest successful run."""

    started: float
    ended: float
    #: When the next run is due, and from when a call that is slightly early counts as that run.
    due: float
    opens: float
    #: The `once_per` that `due` and `opens` were worked out for.
    period: str

    def dumps(self) -> bytes:
        return compact_json(asdict(self)).encode()

    @classmethod
    def loads(cls, record: bytes) -> "LastRun":
        fields = json.loads(record)
        return cls(*(fields[name] for name in cls.__slots__))


class Period(Protocol):
    def describe(self, zone: tzinfo) -> str: ...

    def after(self, started: float, ended: float, last: LastRun | None, zone: tzinfo) -> LastRun:
        """The record to keep after a successful run."""


def restated(period: Period, last: LastRun, zone: tzinfo) -> LastRun:
    """The record as today's `once_per` sees it, so that a change takes effect at once."""
    if last.period == period.describe(zone):
        return last
    return period.after(last.started, last.ended, None, zone)


@dataclass(frozen=True)
class Every:
    """A duration.

    The due time moves a whole period per run, so no number of beats can speed the job up. It
    follows a beat that drifts late, so that jitter never puts two of its ticks in one period.
    """

    seconds: float

    # Two ticks that are each a tenth off can be a fifth too close.
    EARLY = 0.25
    LATE = 0.5

    def describe(self, zone: tzinfo) -> str:
        return f"every {self.seconds!r}"

    def after(self, started: float, ended: float, last: LastRun | None, zone: tzinfo) -> LastRun:
        period = self.seconds
        if last is None or started >= last.opens + period:
            served = started  # A period went by without a run: count afresh.
        else:
            served = max(last.due, started - self.LATE * period)
        due = served + period * (1 + math.floor((ended - started) / period))
        return LastRun(started, ended, due, due - self.EARLY * period, self.describe(zone))


class Cron:
    """A crontab, read in the app's time zone as beat reads it."""

    # A tenth of skew, and a little for beat's own timer.
    EARLY = 0.11

    def __init__(self, schedule: Any) -> None:
        self._schedule = schedule
        fields = ("minute", "hour", "day_of_month", "month_of_year", "day_of_week")
        self._fields = " ".join(_spell(getattr(schedule, field)) for field in fields)

    def describe(self, zone: tzinfo) -> str:
        return f"crontab {self._fields} {zone}"

    def after(self, started: float, ended: float, last: LastRun | None, zone: tzinfo) -> LastRun:
        due = self._next(ended, zone)
        opens = self._opens(due, zone)
        if started >= opens:  # This run was the early one for that time.
            due = self._next(due, zone)
            opens = self._opens(due, zone)
        return LastRun(started, ended, due, opens, self.describe(zone))

    def _opens(self, due: float, zone: tzinfo) -> float:
        """Early by a share of the shorter gap on either side: 9:00 must not pass for 9:05."""
        gap = self._next(due, zone) - due
        if self._next(due - gap, zone) < due:
            # A crontab only looks forward, so bisect for the time before.
            clear, crossed = 0.0, gap
            while crossed - clear > 1:
                middle = (clear + crossed) / 2
                if self._next(due - middle, zone) < due:
                    crossed = middle
                else:
                    clear = middle
            gap = clear
        return due - self.EARLY * gap

    def _next(self, moment: float, zone: tzinfo) -> float:
        """The first scheduled time after `moment`."""
        minute = moment // 60 * 60
        then = datetime.fromtimestamp(minute, zone)
        schedule = copy.copy(self._schedule)
        schedule.nowfun, schedule.tz = (lambda: then), zone
        start, delta, _ = schedule.remaining_delta(then)
        wall = (start + delta).replace(tzinfo=zone)
        # The hour that the end of summer time repeats has two readings.
        readings = (wall.replace(fold=fold).timestamp() for fold in (0, 1))
        return float(next((time for time in readings if time > moment), minute + 60))


def _spell(values: set[int]) -> str:
    first, last = min(values), max(values)
    if len(values) > 1 and len(values) == last - first + 1:
        return f"{first}-{last}"
    return ",".join(map(str, sorted(values)))
