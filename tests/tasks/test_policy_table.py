"""What each policy decides, for every conflict that there can be."""

import itertools
from dataclasses import fields

import pytest

from celery_redislock.tasks.policies import POLICIES, Conflict, decide, max_wait
from celery_redislock.values.options import TaskOptions

CONFLICTS = [
    Conflict(*facts) for facts in itertools.product([False, True], repeat=len(fields(Conflict)))
]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_protected_message_is_never_skipped_or_failed(policy):
    messages = [conflict for conflict in CONFLICTS if conflict.protected and not conflict.inline]
    assert {decide(POLICIES[policy], c) for c in messages} <= {"retry", "wait", "park"}


@pytest.mark.parametrize("policy", POLICIES)
def test_an_inline_call_never_goes_to_the_broker_and_waits_only_once(policy):
    inline = [conflict for conflict in CONFLICTS if conflict.inline]
    assert {decide(POLICIES[policy], c) for c in inline} <= {"skip", "wait", "raise"}
    assert {decide(POLICIES[policy], c) for c in inline if c.waited} == {"raise"}


def test_default_waits():
    waits = {name: max_wait(TaskOptions(on_locked=name)) for name in ("auto", "retry", "wait")}
    assert waits == {"auto": 3600, "retry": 3600, "wait": 10}
    assert {max_wait(TaskOptions(on_locked=name), inline=True) for name in POLICIES} == {10}
