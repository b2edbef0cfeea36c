"""Carrying out a plan on real workers."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from logging.handlers import BufferingHandler
from math import inf
from time import monotonic, sleep
from uuid import uuid4

from celery_redislock import was_skipped
from testbed import FaultyProxy, RedisServer
from tests.chaos import recording
from tests.chaos.faults import Node
from tests.chaos.history import LiveHistory
from tests.chaos.plan import CALLER, LEASE, WORKERS
from tests.chaos.recording import NODE_VARIABLE, STALL, record, record_restored
from tests.support.celery_setup import local_setup

LOCKS_DB = 1
SLOTS = 4
#: After the last call and fault. What has not ended by then counts as stuck.
LONGEST_DRAIN = 120
_TICK = 0.1


def run(calls, faults, directory):
    """Returns the history, which is also left in `directory` with the workers' logs."""
    recording.journal.directory = directory
    with ExitStack() as cleanup:
        file = cleanup.enter_context((directory / "events.jsonl").open("a+b"))
        history = LiveHistory(file)
        redis = cleanup.enter_context(RedisServer())
        proxies = {n: cleanup.enter_context(FaultyProxy(redis.port)) for n in (CALLER, *WORKERS)}

        def config(node):
            return {"redislock_url": redis.url_for(db=LOCKS_DB, port=proxies[node].port)}

        setup = local_setup("tests.chaos.tasks", redis=redis, workers=0, config=config(CALLER))
        setup, workers = cleanup.enter_context(setup), {}
        for name, pool in WORKERS.items():
            env = {NODE_VARIABLE: name, **recording.journal.env}
            options = {"pool": pool, "concurrency": SLOTS, "env": env, "config": config(name)}
            workers[name] = setup.add_worker(name=name, wait=False, **options).process
            cleanup.callback(_save_log, workers[name], directory)
        for worker in workers.values():
            worker.wait_ready()

        app, stopping = setup.tasks.app, threading.Event()
        threads = cleanup.enter_context(ThreadPoolExecutor(len(proxies) + 1))
        cleanup.callback(stopping.set)
        logger, warnings = logging.getLogger("celery_redislock"), BufferingHandler(inf)
        logger.addHandler(warnings)
        cleanup.callback(logger.removeHandler, warnings)
        start = monotonic()
        caretaker = threads.submit(_take_care, app, stopping)
        sufferers = [
            threads.submit(
                Node(name, proxy, workers.get(name), history, stopping).suffer,
                [fault for fault in faults if fault.target == name],
                start,
            )
            for name, proxy in proxies.items()
        ]
        for call in calls:
            sleep(max(0, start + call.at - monotonic()))
            _make(app, call, warnings)
        for sufferer in sufferers:
            sufferer.result()

        for key in _drain(redis, history):
            record("left_behind", key=key)
        for name, worker in workers.items():
            if not worker.running:
                record("exited", node=name)
        stopping.set()
        caretaker.result()
        record_restored(redis.client)
        for task_id in {call.id for call in history.events["called"]}:
            _record_result(app, task_id)
        history.catch_up()
    return history


def _save_log(worker, directory):
    (directory / f"{worker.name}.log").write_text(worker.log)


def _take_care(app, stopping):
    """Returns overdue messages to the queue, which kombu does only every 100 s.

    It also notices when Redis or this process, which runs the proxies, gets no CPU.
    """
    with app.connection_for_write() as connection:
        began = monotonic()
        while not stopping.wait(_TICK):
            connection.default_channel.qos.restore_visible(num=1000, interval=1)
            if (now := monotonic()) - began > _TICK + STALL:
                record("machine_stalled", began=began, time=now)
            began = now


def _make(app, call, warnings):
    warnings.flush()
    about = {"kind": call.kind, "key": call.key, "number": call.number, "began": monotonic()}
    options = {"task_id": str(uuid4())} if call.own_id else {}
    arguments = (call.key, call.number, call.seconds, call.ending)
    try:
        result = app.tasks[call.kind].apply_async(arguments, **options)
    except Exception as error:
        record("call_failed", error=repr(error), **about)
        return
    record("called", id=result.id, own_id=call.own_id, deduplicated=result.deduplicated, **about)
    if warnings.buffer:  # Redis could not be asked.
        record("warned", **about)


def _drain(redis, history):
    """Waits until the workers have nothing more to do. Returns the keys that should be gone."""
    locks, give_up = redis.connect(db=LOCKS_DB), monotonic() + LONGEST_DRAIN
    busy_at, attempts = monotonic(), 0
    while monotonic() < give_up:
        sleep(LEASE / 4)
        history.catch_up()
        if redis.client.exists("celery", "unacked") or len(history.attempts) > attempts:
            busy_at, attempts = monotonic(), len(history.attempts)
        elif monotonic() - busy_at > LEASE and not _leftovers(locks):
            break
    return _leftovers(locks)


def _leftovers(locks):
    """Locks, and whatever would never expire, such as parked calls."""
    keys = locks.keys()
    with locks.pipeline(transaction=False) as pipeline:
        for key in keys:
            pipeline.pttl(key)
        lifetimes = zip(keys, pipeline.execute(), strict=True)
    return sorted(key.decode() for key, ttl in lifetimes if ttl == -1 or key.endswith(b"}"))


def _record_result(app, task_id):
    meta = app.backend.get_task_meta(task_id, cache=False)
    value = meta["result"]
    record(
        "result",
        id=task_id,
        state=meta["status"],
        skipped=value["reason"] if was_skipped(value) else None,
        value=value.get("attempt") if isinstance(value, dict) else None,
        error=type(value).__name__ if isinstance(value, BaseException) else None,
    )
