"""The manual's tables say what the code has."""

import dataclasses
import inspect
import re
from typing import get_args

import pytest

import celery_redislock
from celery_redislock import LockError, LockStatus, cached, operations, signals, singleton_task
from celery_redislock.cli.commands import COMMANDS
from celery_redislock.locks import settings
from celery_redislock.metrics.series import METRICS
from celery_redislock.tasks.declaration import OPTION_NAMES
from celery_redislock.tasks.policies import POLICIES
from celery_redislock.values.options import OnLocked, OnLost, OnUnavailable, TaskOptions
from tests.docs.pages import PAGES, names, table

WAITS = {"10 s": 10, "1 hour": 3600, "none": float("inf")}


def first_column(page, heading):
    return sorted(name for row in table(page, heading) for name in names(row[0]))


def field_names(kind):
    return {field.name for field in dataclasses.fields(kind)}


def test_task_options_and_their_defaults():
    assert first_column("reference", "Option") == sorted(OPTION_NAMES)
    defaults = dataclasses.asdict(TaskOptions())
    for option, default, _ in table("reference", "Option"):
        real = defaults.get(names(option)[0])
        if real is None:
            assert not re.search(r"[\d`]", default), option
        else:
            assert default.strip('`"') == str(real).removesuffix(".0"), option


@pytest.mark.parametrize(
    ("option", "choices"), [("on_lost", OnLost), ("on_unavailable", OnUnavailable)]
)
def test_choices(option, choices):
    (row,) = [row for row in table("reference", "Option") if names(row[0]) == [option]]
    assert set(re.findall(r'`"(\w+)"`', " ".join(row))) == set(get_args(choices))


def test_policies_and_their_patience():
    assert first_column("policies", "`on_locked`") == sorted(get_args(OnLocked))
    for policy, _, wait in table("policies", "`on_locked`"):
        assert not wait or WAITS[wait] == POLICIES[names(policy)[0]].max_wait, policy


def test_cache_options():
    assert first_column("cache", "Option") == sorted(inspect.signature(cached).parameters)


def test_settings():
    assert first_column("reference", "Setting") == sorted(settings._KNOWN)


def test_no_page_names_a_setting_that_does_not_exist():
    others = {"redislock_call", "redislock_reset"}  # A header and a fixture.
    for page, path in PAGES.items():
        named = re.findall(r"`(redislock_\w+)(?<!_total)(?<!_seconds)\b", path.read_text())
        assert set(named) <= {*settings._KNOWN, *others}, page


def test_errors():
    exported = [getattr(celery_redislock, name) for name in celery_redislock.__all__]
    errors = [kind.__name__ for kind in LockError.__subclasses__() if kind in exported]
    assert first_column("reference", "Error") == sorted(errors)


def test_signals_and_what_they_carry():
    assert first_column("reference", "Signal") == sorted(signals.__all__)
    for signal, carries in table("reference", "Signal"):
        real = getattr(signals, names(signal)[0]).providing_args
        listed = names(re.split(r"[.:]", carries)[0])
        assert {"name", "task_id", *listed} == real, signal


def test_lock_status():
    (meaning,) = [row[1] for row in table("reference", "Name") if "lock_status" in row[0]]
    assert field_names(LockStatus) <= set(names(meaning))


def test_every_public_name_is_in_the_manual():
    manual = "".join(path.read_text() for path in PAGES.values())
    public = {*celery_redislock.__all__, *operations.__all__} - {"Cached"}  # Only a type.
    assert [name for name in public if not re.search(rf"\b{name}\b", manual)] == []


def test_the_options_of_the_commands():
    real = {param.opts[0] for command in COMMANDS.values() for param in command.params}
    documented = set(re.findall(r"(?<![\w-])--[a-z]+", PAGES["operations"].read_text()))
    assert documented == {option for option in real if option.startswith("--")}


def test_the_results_of_operations():
    for result, fields in table("operations", "Result"):
        listed = set(names(fields.partition(":")[0])) - {"show_lock", "done"}
        assert listed == field_names(getattr(operations, names(result)[0])), result


def test_metrics_and_their_labels():
    real = {
        metric._name + "_total" * (metric._type == "counter"): list(metric._labelnames)
        for metric in METRICS.values()
    }
    assert {names(row[0])[0]: names(row[1]) for row in table("operations", "Metric")} == real


@pytest.mark.parametrize("old", ["once", "unique_on", "raise_on_duplicate", "lock_expiry"])
def test_an_option_left_over_from_another_plugin_is_refused(old):
    assert f"`{old}" in PAGES["migration"].read_text()
    with pytest.raises(celery_redislock.LockConfigError, match=old):
        singleton_task(**{old: True})(lambda: None)
