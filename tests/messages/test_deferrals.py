"""Retries, replacements and deferrals, and the canvases that they are part of."""

import contextlib
import queue
from datetime import datetime, timedelta, timezone

import pytest
from celery import chain, chord, group
from celery.events.state import State
from celery.exceptions import ChordError

from celery_redislock import LockHeld, was_skipped
from testbed import wait_until
from tests.messages.scene import POLICIES, TIMEOUT, get

every_policy = pytest.mark.parametrize("policy", POLICIES)


@every_policy
def test_a_retry_that_meets_its_own_attempt_runs(scene, policy):
    result = scene.app.tasks[f"retrying.{policy}"].delay(scene.key)
    scene.held_back(result)
    scene.finish("unwind")
    assert get(result) == "try1"
    assert scene.started() == ["try0", "try1"]


@pytest.mark.parametrize("policy", ["auto", "skip", "raise"])
def test_a_retry_outlasts_a_call_that_took_the_key_meanwhile(scene, policy):
    result = scene.app.tasks[f"retrying.{policy}"].delay(scene.key, countdown=0.3)
    scene.wait_for("ended", name="try0")
    with scene.lock_after("unwind"):
        scene.held_back(result, count=len(scene.events("contended", id=result.id)) + 1)
        assert scene.started() == ["try0"]
    assert get(result) == "try1"


@every_policy
def test_autoretry_gets_all_its_attempts(scene, policy):
    assert get(scene.app.tasks[f"autoretrying.{policy}"].delay(scene.key)) == "try2"
    assert scene.started() == ["try0", "try1", "try2"]


@every_policy
def test_a_replacement_that_meets_its_own_task_runs(scene, policy):
    result = scene.app.tasks[f"replacing.{policy}"].delay(scene.key)
    scene.held_back(result)
    scene.finish("unwind")
    assert get(result) == "second"
    assert scene.started() == ["first", "second"]


@every_policy
def test_a_holders_call_for_its_own_key_runs_after_it(scene, policy):
    scene.app.tasks[f"calling.{policy}"].delay(scene.key)
    called = scene.wait_for("called")
    scene.held_back(called)
    scene.finish("first")
    assert not called.deduplicated
    assert get(scene.app.AsyncResult(called.id)) == "second"
    assert scene.most_at_once() == 1


@pytest.mark.parametrize("policy", ["retry", "queue"])
def test_a_deferral_keeps_what_the_message_carried(scene, policy):
    tasks, key = scene.tasks, scene.key
    options = {
        "lock": {"on_locked": policy},
        "queue": "side",
        "priority": 3,
        "expires": datetime.now(timezone.utc) + timedelta(hours=1),
        "soft_time_limit": 100,
        "time_limit": 200,
        "headers": {"tenant": "acme"},
        "serializer": "pickle",
        "compression": "gzip",
        "argsrepr": "(hidden)",
        "kwargsrepr": "{hidden}",
        "shadow": "alias",
        "root_id": "root",
        "link": tasks.echo.s(key),
    }

    def send():
        signature = tasks.describe.s(key, secret={1j})
        signature.stamp(batch="b7")
        return signature.apply_async(**options)

    undisturbed = get(send())
    scene.wait_for("echoed")
    with scene.lock():
        result = send()
        scene.held_back(result)
    assert get(result) == undisturbed | {"id": result.id}
    assert (undisturbed["secret"], undisturbed["route"]) == ("{1j}", ["side", 3])
    assert scene.wait_for("echoed", count=2).value["id"] == result.id
    assert "1j" not in scene.setup.worker.logs().replace("'secret': '{1j}'", "")


@pytest.mark.parametrize("policy", ["retry", "queue"])
def test_a_deferred_call_keeps_its_errback(scene, policy):
    with scene.lock():
        signature = scene.tasks.job[policy].s(scene.key, "fails")
        scene.held_back(signature.on_error(scene.tasks.errback.s(scene.key)).delay())
    assert scene.wait_for("errback").error == "ValueError"


def test_a_retrying_call_gives_up_after_max_wait(scene):
    holder = scene.hold(scene.tasks.other)
    result = scene.tasks.job["retry"].apply_async([scene.key], lock={"max_wait": 0.3})
    with pytest.raises(LockHeld) as raised:
        get(result)
    assert (raised.value.name, raised.value.holder) == (scene.key, holder.id)


@every_policy
def test_a_chain_of_one_key_runs_every_step(scene, policy):
    steps = [scene.tasks.job[policy].si(scene.key, name) for name in "abc"]
    assert get(chain(steps).delay()) == "c"
    assert scene.started() == ["a", "b", "c"]


@every_policy
def test_a_chord_of_one_key_completes(scene, policy):
    job, key = scene.tasks.job[policy], scene.key
    scene.hold(job)
    members = [job.si(key, name) for name in "ab"]
    ids = [member.freeze() for member in members]
    result = chord(members, scene.tasks.echo.s(key)).delay()
    # Under "latest", a member that reaches Redis after the newer one is skipped at once.
    wait_until(
        lambda: all(
            scene.events("contended", id=member.id) or scene.events("skipped", id=member.id)
            for member in ids
        ),
        TIMEOUT,
    )
    scene.finish()
    if policy == "raise":
        with pytest.raises((ChordError, LockHeld)):
            get(result)
        return
    values = ["skipped" if was_skipped(value) else value for value in get(result)]
    expected = {"skip": ["skipped", "skipped"], "join": ["holder", "holder"]}
    if policy == "latest":
        assert values == ["skipped", "b"]
    else:
        assert values == expected.get(policy, ["a", "b"])
    assert scene.most_at_once() == 1


def _nested(scene, head):
    echo, job, key = scene.tasks.echo, scene.tasks.job["auto"], scene.key
    inner = group(echo.s(key), chain(echo.s(key), job.si(key, "inner")))
    return chain(head, inner, echo.s(key), group(echo.s(key), echo.s(key)))


@pytest.mark.parametrize("policy", [policy for policy in POLICIES if policy != "raise"])
def test_a_nested_canvas_behind_a_held_lock_completes(scene, policy):
    job = scene.tasks.job[policy]
    scene.hold(job)
    result = _nested(scene, job.si(scene.key, "head")).delay()
    scene.wait_for("contended")
    scene.finish()
    values = get(result)
    if policy == "skip":
        assert list(map(was_skipped, values)) == [True, True]
        assert (scene.started(), scene.events("echoed")) == (["holder"], [])
    else:
        assert values == [["holder" if policy == "join" else "head", "inner"]] * 2


def test_steps_and_links_after_a_skip_end_skipped(scene):
    job, echo, key = scene.tasks.job["skip"], scene.tasks.echo, scene.key
    holder = scene.hold(job)
    link = echo.s(key)
    linked = link.freeze()
    last = chain(job.si(key).set(link=[link]), echo.s(key), echo.s(key)).delay()
    marker = {"redislock": "skipped", "reason": "duplicate", "lock": key, "holder": holder.id}
    for result in (last, last.parent, last.parent.parent, linked):
        assert get(result) == marker
        assert was_skipped(result)
    assert not scene.events("echoed")
    assert scene.wait_for("skipped").holder == holder.id


def test_a_chord_body_runs_when_a_member_chain_is_skipped(scene):
    job, echo, key = scene.tasks.job["skip"], scene.tasks.echo, scene.key
    scene.hold(job)
    skipped, plain = get(chord([job.si(key) | echo.s(), echo.si(1)], echo.s()).delay())
    assert was_skipped(skipped)
    assert plain == 1


@every_policy
def test_map_and_chunks_take_the_lock_for_each_item(scene, policy):
    job, key = scene.tasks.job[policy], scene.key
    assert get(job.map([key, key]).delay()) == ["run", "run"]
    assert get(job.chunks([(key, "a"), (key, "b")], 2).apply_async()) == [["a", "b"]]
    assert len({event.token for event in scene.events("started")}) == 4


@every_policy
def test_chunks_behind_a_held_lock_complete(scene, policy):
    job = scene.tasks.job[policy]
    with scene.lock():
        result = job.chunks([(scene.key, "a")], 1).apply_async()
        scene.wait_for("contended")
    if policy == "raise":
        with pytest.raises(LockHeld):
            get(result)
    else:
        [[value]] = get(result)
        assert was_skipped(value) if policy == "skip" else value == "a"


@every_policy
def test_send_task_takes_the_lock_and_its_header(scene, policy):
    scene.hold(scene.tasks.other)
    headers = {"redislock": {"on_locked": policy}}
    result = scene.app.send_task("other", [scene.key, "sent"], headers=headers)
    scene.held_back(result)
    scene.finish()
    value = get(result, propagate=False)
    if policy in ("auto", "skip"):
        assert was_skipped(value)
    elif policy == "raise":
        assert isinstance(value, LockHeld)
    else:
        assert value == ("holder" if policy == "join" else "sent")


@pytest.mark.parametrize(("policy", "waiting"), [("retry", "RETRY"), ("queue", "PENDING")])
def test_track_started_tells_of_the_body_only(scene, policy, waiting):
    with scene.lock():
        result = scene.tasks.tracked[policy].apply_async(
            (scene.key, "holder", True), countdown=0.01
        )
        scene.held_back(result, count=2 if policy == "retry" else 1)
        assert result.state == waiting
    started = scene.wait_for("started")
    assert (result.state, result.info["pid"]) == ("STARTED", started.pid)
    scene.finish()
    assert get(result) == "holder"


@contextlib.contextmanager
def monitor(app):
    """Yields a function that gives a task's state as Flower would show it, and the events."""
    state, heard = State(), []

    def on_event(event):
        heard.append((event["uuid"], event["type"]))
        # Celery sends this one after the message, so it can come last, and then hides any RETRY.
        if event["type"] != "task-sent" or event["uuid"] not in state.tasks:
            state.event(event)

    with app.connection_for_read() as connection:
        receiver = app.events.Receiver(connection, handlers={"*": on_event})

        def state_of(result):
            with contextlib.suppress(TimeoutError, queue.Empty):
                connection.drain_events(timeout=0.05)
            return getattr(state.tasks.get(result.id), "state", None)

        with connection.Consumer(
            receiver.queue, callbacks=[receiver._receive], accept=["json"], no_ack=True
        ):
            # On Redis the subscription begins with the first read, and earlier events are lost.
            probe = app.AsyncResult("probe")
            with app.events.default_dispatcher() as events:
                wait_until(lambda: events.send("task-sent", uuid=probe.id) or state_of(probe))
            yield state_of, heard


def test_no_held_back_call_stays_started_in_events(scene):
    with monitor(scene.app) as (state_of, heard):

        def expect(states):
            def seen():
                return {policy: state_of(result) for policy, result in results.items()}

            wait_until(lambda: seen() == states, TIMEOUT, lambda: f"{states}, and saw {seen()}")

        with scene.lock():
            results = {
                policy: scene.tasks.job[policy].apply_async([scene.key], countdown=0.01)
                for policy in ("skip", "raise", "queue", "latest", "join")
            }
            ended = {"skip": "SUCCESS", "raise": "FAILURE"}
            expect(dict.fromkeys(results, "RETRY") | ended)
            retrying = results["retry"] = scene.tasks.job["retry"].delay(scene.key, "holder", True)
            wait_until(lambda: state_of(retrying) == "RETRY", TIMEOUT)

        def is_each_deferral_heard():
            state_of(retrying)
            deferrals = scene.events("contended", id=retrying.id)
            return heard.count((retrying.id, "task-retried")) == len(deferrals)

        # As with Celery's own retries, a slow slot's event could come after the next attempt's.
        scene.wait_for("started", name="holder")
        wait_until(is_each_deferral_heard, TIMEOUT)
        scene.finish()
        expect(dict.fromkeys(results, "SUCCESS") | ended)
