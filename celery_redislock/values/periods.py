"""When a `once_per` job is due. All times are seconds on Redis's clock."""

import functools
import itertools
import math
from calendar import monthrange
from dataclasses import dataclass
from datetime import date, datetime, timedelta, tzinfo
from typing import Any, Protocol

from msgspec import json

#: The share of a period that the calls behind a run are given to be skipped in.
_BACKLOG = 0.01
_LEAP_YEAR = 2000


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
        return json.encode(self)

    @classmethod
    def loads(cls, record: bytes) -> "LastRun":
        return json.decode(record, type=cls)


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

    # How far a run may be from its due time. Two ticks that are each a tenth off differ by a fifth.
    SLACK = 0.25

    def describe(self, zone: tzinfo) -> str:
        return f"every {self.seconds!r}"

    def after(self, started: float, ended: float, last: LastRun | None, zone: tzinfo) -> LastRun:
        period, slack = self.seconds, self.SLACK * self.seconds
        if last is None or started >= last.due + period - slack:
            served = started  # A period went by without a run: count afresh.
        else:
            served = max(last.due, started - slack)
        due = served + period * (1 + math.floor(_length(served, started, ended) / period))
        opens = _opens(due, slack, ended, period)
        return LastRun(started, ended, due, opens, self.describe(zone))


class Cron:
    """A crontab, read in the app's time zone. Celery's own can only look forward from now."""

    # A tenth of skew, and a little for beat's own timer.
    EARLY = 0.11

    def __init__(self, schedule: Any) -> None:
        names = ("minute", "hour", "day_of_month", "month_of_year", "day_of_week")
        fields: list[set[int]] = [getattr(schedule, name) for name in names]
        self._minutes, self._hours, self._days, self._months, self._weekdays = fields
        longest_month = max((monthrange(_LEAP_YEAR, month)[1] for month in self._months), default=0)
        if not all(fields) or min(self._days) > longest_month:
            raise ValueError("No date has that day and month.")
        self._spelling = " ".join(map(_spell, fields))
        self._times_on = functools.lru_cache(4)(self._list_times)

    def describe(self, zone: tzinfo) -> str:
        return f"crontab {self._spelling} {zone}"

    def after(self, started: float, ended: float, last: LastRun | None, zone: tzinfo) -> LastRun:
        served = self._nearest(started, zone)
        if started < served - self.EARLY * self._gap(served, zone):
            served = self._nearest(served, zone, step=-1)
        due = self._nearest(served + _length(served, started, ended), zone)
        gap = self._gap(due, zone)
        opens = _opens(due, self.EARLY * gap, ended, gap)
        return LastRun(started, ended, due, opens, self.describe(zone))

    def _gap(self, due: float, zone: tzinfo) -> float:
        """The shorter gap on either side: a late 9:00 must not pass for an early 9:05."""
        return min(self._nearest(due, zone) - due, due - self._nearest(due, zone, step=-1))

    def _nearest(self, moment: float, zone: tzinfo, step: int = 1) -> float:
        """The first scheduled time after `moment`, or with `step=-1` the last one before it."""
        # From a day back: summer time can push a time over midnight.
        day = datetime.fromtimestamp(moment, zone).date() - timedelta(step)
        while True:
            if (
                day.month in self._months
                and day.day in self._days
                and day.isoweekday() % 7 in self._weekdays
            ):
                for time in self._times_on(day, zone)[::step]:
                    if (time - moment) * step > 0:
                        return time
            day += timedelta(step)

    def _list_times(self, day: date, zone: tzinfo) -> list[float]:
        """As in cron, only a job for every hour runs twice in the hour that autumn repeats."""
        times = set()
        for hour, minute in itertools.product(self._hours, self._minutes):
            wall = datetime(day.year, day.month, day.day, hour, minute, tzinfo=zone)
            first, second = wall.timestamp(), wall.replace(fold=1).timestamp()
            if first > second:  # Spring skips this time, and a beat may send it at the jump.
                times.add(wall.replace(minute=0).timestamp())
            else:
                times.update((first, second) if len(self._hours) == 24 else (first,))
        return sorted(times)


def _length(served: float, started: float, ended: float) -> float:
    """How far a run reaches past its time. Starting late does not use up the next period."""
    return max(0.0, ended - max(started, served))


def _opens(due: float, early: float, ended: float, period: float) -> float:
    """A call that starts right after a run was waiting behind it, unless it is just on time."""
    drained = ended + _BACKLOG * period
    return max(due - early, min(due, drained) if ended < due else drained)


def _spell(values: set[int]) -> str:
    first, last = min(values), max(values)
    if len(values) > 1 and len(values) == last - first + 1:
        return f"{first}-{last}"
    return ",".join(map(str, sorted(values)))
