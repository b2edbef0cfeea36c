"""Data in format version 1, written out by hand, must open in every later release."""

import hashlib
import json
import re
import time
from importlib import resources
from pathlib import Path

import pytest

from celery_redislock import LockConfigError
from celery_redislock.values.names import job_of
from tests.locks.helpers import in_thread, is_free, snapshot, take_turn, wait_for_waiters

OWNER = "0123456789abcdef0123456789abcdef"
RECORD = (
    f"{OWNER} 1700000000000001 1700000000000 "
    '{"task":"shop.pay","id":"id-1","worker":"w@h","job":"j","message":"m","unknown":1}'
)
YEAR_2100 = 4102444800
PERIOD = (
    '{"started":1700000000.0,"ended":1700000001.5,'
    '"due":4102444800.0,"opens":4102443900.0,"period":"every 3600.0"}'
)
QUEUE_JOB, HOURLY_JOB = "9c6bb3a61e580814f0c995c6a0d04c40", "ec9bc8191a022f0a9b681b6ea949e2f1"
TICKET = (
    '{"v":1,"app":"tests","id":"id-2","message":"m-2","task":"queue","kind":"queue","limit":1,'
    f'"lease":10000,"since":1700000000000,"sent":1700000000000,"job":"{QUEUE_JOB}"}}'
)
ENVELOPE = (
    '{"v": 1, "options": {"exchange": "", "routing_key": "celery", "delivery_mode": 2, "headers": '
    '{"lang": "py", "task": "queue", "id": "id-2", "shadow": null, "eta": null, "expires": null, '
    '"group": null, "group_index": null, "retries": 0, "timelimit": [null, null], '
    '"root_id": "id-2", "parent_id": null, "argsrepr": "(\'q\', 5)", "kwargsrepr": "{}", '
    '"origin": "gen1@h", "ignore_result": false, "redislock_call": '
    f'{{"id": "id-2", "message": "m-2", "lock": "q", "job": "{QUEUE_JOB}"}}}}, '
    '"correlation_id": "id-2", "content_type": "application/json", "content_encoding": "utf-8"}}\n'
    '[["q", 5], {}, {"callbacks": null, "errbacks": null, "chain": null, "chord": null}]'
)


@pytest.fixture
def locks(redis_url, locks_at):
    return locks_at(redis_url)


def digest(*parts):
    return hashlib.sha256("".join(f"{len(p)}:{p}" for p in parts).encode()).hexdigest()[:32]


@pytest.mark.parametrize(
    ("name", "options", "key"),
    [
        ("order:42", {}, "redislock:{order:42}"),
        ("}a", {}, "redislock:{\\}a}"),
        ("\\a", {}, "redislock:{\\\\a}"),
        ("x" * 1025, {}, f"redislock:{{{'x' * 64}#{digest('x' * 1025)}}}"),
        ("a", {"stripes": 97}, f"redislock:{{stripe:{int(digest('a'), 16) % 97}/97}}"),
    ],
    ids=range(5),
)
def test_what_a_holder_writes(locks, redis_client, name, options, key):
    with locks.lock(name, **options) as lock:
        _, token, since, about = re.fullmatch(
            r"([0-9a-f]{32}) (\d+) (\d+) (.*)", redis_client.get(key).decode()
        ).groups()
    assert int(token) == lock.token == int(redis_client.get("redislock:token"))
    assert abs(int(since) / 1000 - time.time()) < 600
    assert "worker" in json.loads(about)


def test_the_format_lists_every_key_that_a_script_names():
    lua = resources.files("celery_redislock.storage") / "lua"
    source = "".join(file.read_text() for file in lua.iterdir())
    of_a_lock = re.findall(r"\b(?:lock|key|KEYS\[1\]) \.\. '(:\w+)", source)
    of_a_shard = re.findall(r"KEYS\[2\] \.\. '(\w+)", source)
    named = {"L" + end for end in of_a_lock} | {"S" + end for end in of_a_shard}
    manual = (Path(__file__).parents[2] / "docs" / "format.md").read_text()
    assert named == set(re.findall(r"`(L:\w+|S[a-z]+)", manual))


def test_jobs():
    assert job_of("queue") == digest("queue", "") == QUEUE_JOB
    assert job_of("queue", "q") == digest("queue", "q") == "8c8cee7b3fa5bd45499c274b67d4a097"


def test_a_stored_mutex_and_token_floor(locks, redis_client):
    redis_client.set("redislock:{a}", RECORD, px=60_000)
    redis_client.set("redislock:token", YEAR_2100 * 10**6)
    (holder,) = snapshot(locks, "a").holders
    assert (holder.owner, holder.token, holder.since) == (OWNER, 1700000000000001, 1700000000)
    assert (holder.task, holder.task_id, holder.worker) == ("shop.pay", "id-1", "w@h")
    assert take_turn(locks, "b") == YEAR_2100 * 10**6 + 1


def test_a_stored_semaphore_and_line(locks, redis_client):
    redis_client.hset("redislock:{a}", mapping={"limit": 2, OWNER: f"{YEAR_2100}000 {RECORD}"})
    assert is_free(locks, "a", limit=2)
    with pytest.raises(LockConfigError, match="limit=2"):
        is_free(locks, "a")
    place = "redislock:wake:0011223344556677" + "f" * 32
    redis_client.zadd("redislock:{a}:line", {place: 1700000000000000})
    redis_client.zadd("redislock:{a}:patience", {place: YEAR_2100 * 1000})
    assert not is_free(locks, "a", limit=2)


def script(name):
    source = (resources.files("celery_redislock.storage") / "lua" / f"{name}.lua").read_text()
    return re.sub(r"--#include (\w+)", lambda match: script(match[1]), source)


def test_another_language_can_run_the_scripts_as_documented(locks, redis_client):
    keys = "redislock:{a}", "redislock:"
    token = redis_client.eval(script("acquire"), 2, *keys, OWNER, 60_000, 1, "{}", "")
    waiter = in_thread(take_turn, locks, "a")
    wait_for_waiters(locks, "a", 1)
    assert redis_client.eval(script("renew"), 1, keys[0], OWNER, 60_000, 1) == 1
    assert redis_client.eval(script("release"), 2, *keys, OWNER, 1, "") == 1
    assert waiter.result(30) > token


def test_a_worker_opens_a_stored_parked_call_period_claim_and_header(start_celery, patient_caller):
    setup = start_celery("tests.deployments.tasks", pool="solo")
    client, tasks = setup.redis.client, setup.tasks
    for gate in "qh":
        setup.journal.open_gate(gate)

    client.hset("redislock:{q}:bodies", "m-2", ENVELOPE)
    client.hset("redislock:{q}:tickets", "m-2", TICKET)
    client.zadd("redislock:{q}:parked", {"m-2": 1})
    client.zadd("redislock:due", {"redislock:{q}": 1700000000000})
    assert setup.app.AsyncResult("id-2").get(30) == 5

    client.set(f"redislock:{{h}}:period:{HOURLY_JOB}", PERIOD)
    skipped = setup.app.send_task("hourly", ["h"]).get(30)
    assert skipped == {"redislock": "skipped", "reason": "period", "lock": "h", "holder": None}
    run_now = {"redislock": {"ignore_period": True}}
    assert setup.app.send_task("hourly", ["h", 7], headers=run_now).get(30) == 7

    claim = {"id": "id-3", "since": 1700000000000, "published": YEAR_2100 * 1000}
    client.hset(f"redislock:{{c}}:queued:{digest('auto', '')}", mapping=claim)
    assert tasks.auto.delay("c").id == "id-3"
