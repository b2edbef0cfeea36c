"""`once_per` on a simulated clock: which ticks run."""

import itertools
from datetime import datetime, timedelta, timezone
from random import Random
from zoneinfo import ZoneInfo

import pytest
from celery import Celery
from celery.schedules import crontab
from hypothesis import given
from hypothesis import strategies as st

from celery_redislock.values.periods import Cron, Every, LastRun, restated

UTC, BERLIN = timezone.utc, ZoneInfo("Europe/Berlin")
HOUR = 3600.0
START = datetime(2030, 1, 7, tzinfo=UTC).timestamp()  # A Monday.
HOURLY = [Every(HOUR), Cron(crontab(minute=0))]

hourly = pytest.mark.parametrize("period", HOURLY, ids=["duration", "crontab"])
tenth = st.sampled_from([-0.1, 0.1]) | st.floats(-0.1, 0.1)
phases = st.lists(st.floats(0, 1, exclude_max=True), min_size=1, max_size=6)


def runs(period, ticks, length=0.0, zone=UTC, queued=False):
    """When the job starts. A tick that meets a run is skipped, or if `queued` waits behind it."""
    last, starts = None, []
    for now in sorted(ticks):
        if last and queued:
            now = max(now, last.ended)
        if last is None or now >= max(last.opens, last.ended):
            last = LastRun.loads(period.after(now, now + length, last, zone).dumps())
            starts.append(now)
    return starts


def hours(offsets):
    return [START + offset * HOUR for offset in offsets]


def gaps(times):
    return [(later - earlier) / HOUR for earlier, later in itertools.pairwise(times)]


@hourly
@given(phases=phases, n=st.integers(1, 60), length=st.floats(0, 0.4))
def test_n_periods_give_n_runs_for_any_beats(period, phases, n, length):
    ticks = hours(k + phase for phase in phases for k in range(n))
    assert abs(len(runs(period, ticks, length * HOUR)) - n) <= 1


@given(phases=phases, n=st.integers(1, 100), seed=st.integers())
def test_jittery_beats_give_n_runs_evenly_spread(phases, n, seed):
    random = Random(seed)
    ticks = hours(k + phase + random.uniform(-0.1, 0.1) for phase in phases for k in range(n))
    starts = runs(Every(HOUR), ticks)
    assert abs(len(starts) - n) <= 1
    assert all(0.499 < gap < 1.701 for gap in gaps(starts))


@hourly
def test_a_flood_of_calls_cannot_speed_the_job_up(period):
    assert len(runs(period, hours(k / 50 for k in range(50 * 40)))) in (40, 41)


@hourly
@given(errors=st.lists(tenth, min_size=2, max_size=60), length=st.floats(0, 0.75))
def test_one_beat_loses_no_tick_to_jitter_or_skew(period, errors, length):
    ticks = hours(k + error for k, error in enumerate(errors))
    assert runs(period, ticks, length * HOUR) == ticks


@given(drift=st.floats(0, 0.1), errors=st.lists(tenth, min_size=40, max_size=100))
def test_a_beat_that_drifts_late_loses_no_tick(drift, errors):
    ticks = hours(k * (1 + drift) + error for k, error in enumerate(errors))
    assert runs(Every(HOUR), ticks) == ticks


@given(phases=phases, drifts=st.lists(st.floats(0, 0.01), min_size=6, max_size=6))
def test_beats_that_drift_apart_keep_the_rate_and_never_run_back_to_back(phases, drifts):
    beats = list(zip(phases, drifts, strict=False))
    offsets = [phase + k * (1 + drift) for phase, drift in beats for k in range(200)]
    starts = runs(Every(HOUR), hours(offset for offset in offsets if offset < 200))
    assert 200 / 1.01 - 1 <= len(starts) <= 201
    assert min(gaps(starts)) > 0.499


@hourly
def test_a_tick_that_a_busy_queue_delays_does_not_cost_the_next_one(period):
    ticks = hours([0, 1, 2.45, 3, 4])
    assert runs(period, ticks) == ticks


@hourly
@pytest.mark.parametrize(("length", "every"), [(0.999, 1), (1.5, 2), (2.9, 3)])
def test_after_a_long_run_the_next_tick_runs(period, length, every):
    assert runs(period, hours(range(12)), length * HOUR) == hours(range(0, 12, every))


def test_an_early_long_run_does_not_cost_a_tick_that_comes_after_it():
    period = Every(HOUR)
    first = period.after(0, 1, None, UTC)
    second = period.after(0.8 * HOUR, 1.9 * HOUR, first, UTC)
    assert second.opens <= second.due == 2 * HOUR


@hourly
@given(back_at=st.floats(2, 50), length=st.floats(0, 3))
def test_a_backlog_runs_once(period, back_at, length):
    last = period.after(START, START + 1, None, UTC)
    started = START + back_at * HOUR
    ended = started + length * HOUR
    assert started >= last.opens
    assert ended < period.after(started, ended, last, UTC).opens


@hourly
def test_the_ticks_after_a_backlog_run(period):
    ticks = hours([0, *[5.02] * 5, 6, 7])
    assert runs(period, ticks, 0.8 * HOUR, queued=True) == hours([0, 5.02, 6, 7])


@pytest.mark.parametrize(
    ("changed", "due"),
    [(Every(60.0), 60), (Every(24 * HOUR), 24 * HOUR), (Cron(crontab("*/5")), 300)],
)
def test_a_changed_period_takes_effect_at_once(changed, due):
    last = Every(HOUR).after(START, START + 1, None, UTC)
    assert restated(changed, last, UTC).due == START + due


def test_an_unchanged_period_keeps_its_due_time():
    last = LastRun(1.0, 2.0, 1234.0, 1000.0, Every(HOUR).describe(UTC))
    assert restated(Every(HOUR), last, UTC) == last


def test_a_changed_time_zone_takes_effect_at_once():
    nine = Cron(crontab(0, 9))
    assert restated(nine, nine.after(START, START, None, UTC), BERLIN).due == START + 8 * HOUR


def beat_ticks(fields, zone, start, count):
    """When Celery's own crontab says that a beat sends."""
    app = Celery(set_as_current=False)
    app.conf.timezone = zone.key
    now, ticks = start, []
    schedule = crontab(*fields, nowfun=lambda: now, app=app)
    for _ in range(count):
        begin, delta, _ = schedule.remaining_delta(now)
        now = (begin + delta).astimezone(UTC).astimezone(zone)
        ticks.append(now.timestamp())
    return ticks


def some(values):
    return st.just("*") | st.sets(st.sampled_from(values), min_size=1, max_size=3)


crontabs = st.tuples(
    some(range(60)), some(range(24)), some(range(7)), some(range(1, 29)), some(range(1, 13))
)


@given(fields=crontabs, errors=st.lists(tenth, min_size=6, max_size=6))
def test_an_irregular_crontab_runs_once_at_each_of_beats_times(fields, errors):
    zone = ZoneInfo("Asia/Kolkata")
    times = beat_ticks(fields, zone, datetime.fromtimestamp(START, zone), 8)
    shorter_gaps = [min(pair) * HOUR for pair in itertools.pairwise(gaps(times))]
    ticks = [t + e * gap for t, e, gap in zip(times[1:-1], errors, shorter_gaps, strict=True)]
    second_beat = [tick + 1 for tick in ticks]
    assert runs(Cron(crontab(*fields)), ticks + second_beat, zone=zone) == ticks


def test_a_late_tick_does_not_pass_for_the_next_of_two_close_times():
    ticks = hours([9 + 2 / 60, 9 + 5 / 60])
    assert runs(Cron(crontab("0,5", 9)), ticks) == ticks


summer_time = pytest.mark.parametrize(
    ("zone", "eve"),
    [
        (BERLIN, datetime(2030, 3, 30)),
        (BERLIN, datetime(2030, 10, 26)),
        (ZoneInfo("America/New_York"), datetime(2030, 11, 2)),
        (ZoneInfo("America/Santiago"), datetime(2030, 4, 6)),
        (ZoneInfo("America/Santiago"), datetime(2030, 9, 7)),
    ],
    ids=str,
)


@summer_time
@pytest.mark.parametrize(("minute", "step"), [("*/15", 900), ("0", 3600)])
def test_a_job_for_every_hour_keeps_its_pace_across_summer_time(zone, eve, minute, step):
    first = eve.replace(tzinfo=zone).timestamp()
    ticks = [first + k * step for k in range(48 * 3600 // step)]
    assert runs(Cron(crontab(minute)), ticks + [t + 60 for t in ticks], zone=zone) == ticks


@summer_time
@pytest.mark.parametrize("hour", [0, 1, 2, 3, 23])
def test_a_daily_job_runs_once_a_day_across_summer_time(zone, eve, hour):
    walls = [eve.replace(hour=hour, minute=30, tzinfo=zone) + timedelta(d) for d in range(-1, 3)]
    # The time may not exist, or exist twice, and beats differ in which reading they take.
    readings = [{wall.replace(fold=fold).timestamp() for fold in (0, 1)} for wall in walls]
    for ticks in ([*map(min, readings)], [*map(max, readings)], set().union(*readings)):
        assert len(runs(Cron(crontab(30, hour)), ticks, zone=zone)) == 4


@summer_time
@pytest.mark.parametrize(
    "fields", [(0, "*"), (30, "*"), (30, "*/3"), (30, "1,2,3"), (30, 2), (0, 9)], ids=str
)
def test_no_tick_of_celerys_own_beat_is_lost_across_summer_time(zone, eve, fields):
    app = Celery(set_as_current=False)
    app.conf.timezone = zone.key
    now = sent = eve.replace(minute=45, tzinfo=zone)
    schedule, ticks = crontab(*fields, nowfun=lambda: now, app=app), []
    for _ in range(3 * 24 * 4):
        now = datetime.fromtimestamp(now.timestamp() + 900, zone)
        if schedule.is_due(sent).is_due:
            sent = now
            ticks.append(now.timestamp())
    assert len(ticks) >= 3
    assert runs(Cron(schedule), ticks, zone=zone) == ticks


def test_a_leap_day_is_found():
    last = Cron(crontab(0, 0, day_of_month=29, month_of_year=2)).after(START, START, None, BERLIN)
    assert last.due <= datetime(2036, 2, 29, tzinfo=BERLIN).timestamp()
    assert datetime.fromtimestamp(last.due, BERLIN).strftime("%m-%d %H") == "02-29 00"


def test_a_date_that_never_comes_is_refused():
    schedule = crontab(month_of_year=2)
    schedule.day_of_month = {30}  # Celery 5.5 accepts this as an argument too.
    with pytest.raises(ValueError, match="No date has that day and month"):
        Cron(schedule)
