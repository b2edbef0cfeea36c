"""A granted call and its `once_per`: is the run due, and what does its success record?"""

from datetime import datetime
from time import monotonic

from ..storage.records import Answer, Closing
from ..values.options import milliseconds
from ..values.periods import Period, restated
from .call import Call

_DAY = 86400.0


class PeriodAtGrant:
    def __init__(self, call: Call, period: Period, grant: Answer) -> None:
        self._period, self._zone = period, call.task.app.timezone
        self._started, self._granted_at = grant.now, monotonic()
        self._last = grant.last_run and restated(period, grant.last_run, self._zone)

    def why_not_due(self) -> str | None:
        if self._last is None or self._started >= self._last.opens:
            return None
        ran, due = (
            datetime.fromtimestamp(time, self._zone).isoformat(" ", "seconds")
            for time in (self._last.started, self._last.due)
        )
        return f"had its run at {ran}, and the next is due at {due}"

    def closed(self, closing: Closing) -> Closing:
        ended = self._started + monotonic() - self._granted_at
        record = self._period.after(self._started, ended, self._last, self._zone)
        # Kept well past the due time, for operators and for a once_per that is made longer.
        ttl = max(_DAY, 3 * (record.due - record.started))
        return closing._replace(period=record.dumps(), period_ttl=milliseconds(ttl))
