"""The call scripts against a model: a broker that loses and repeats, and workers that die.

Redis is real. The clock is the test's, so that leases and pauses pass without waiting.
"""

import json
import random
import secrets
from types import SimpleNamespace

import pytest

from celery_redislock import Locks
from celery_redislock.storage.records import Bid, CallRef, Closing
from celery_redislock.storage.store import RedisStore

LEASE = 1_000_000
DAY = 86_400_000
STEPS = 120
LOCK = b"redislock:{model}"


class ShakyLink:
    """Runs scripts on the test's clock, and some of them twice, as if a reply had been lost."""

    def __init__(self, link, client, chance):
        self._link, self._client, self._chance = link, client, chance
        self._scripts = {}

    def __getattr__(self, name):
        return getattr(self._link, name)

    def run(self, script, keys, args, timeout=None):
        reply = self._once(script, keys, args)
        if self._chance.random() < 0.15:
            once = self._contents()
            reply = self._once(script, keys, (*args, "again") if script.resend_mark else args)
            assert self._contents() == once, f"{script.name}.lua is not safe to run twice"
        return reply

    def _contents(self):
        # A second run may move the time of the next sweep, which does no harm.
        keys = self._client.keys("redislock:{*")
        with self._client.pipeline() as pipeline:
            for key in keys:
                pipeline.hgetall(key) if key.endswith(b":tickets") else pipeline.dump(key)
            contents = dict(zip(keys, pipeline.execute(), strict=True))
        # Lua writes a ticket's fields in any order.
        tickets = contents.get(LOCK + b":tickets", {})
        tickets.update({message: json.loads(ticket) for message, ticket in tickets.items()})
        return contents

    def run_many(self, script, calls, timeout=None):
        return [self.run(script, keys, args) for keys, args in calls]

    def _once(self, script, keys, args):
        if script.name not in self._scripts:
            clock = b"redis.call('TIME')"
            assert script.source.count(clock) == 1
            source = script.source.replace(clock, b"redis.call('HMGET', 'clock', 's', 'us')")
            self._scripts[script.name] = self._client.register_script(source)
        return self._scripts[script.name](keys, args)


class World:
    def __init__(self, url, client, kind, limit, seed):
        self.chance, self.redis = random.Random(seed), client
        self.kind, self.limit = kind, limit
        real = Locks(url).keeper.store
        self.store = RedisStore(ShakyLink(real.links[0], client, self.chance), real.layout)
        self.calls = self.store.calls
        self.keys = self.store.keys("model")
        client.hset("clock", mapping={"s": 1_800_000_000, "us": 0})
        #: Messages as (id, body). Calls are numbered, and a call's number is its body.
        self.broker = []
        self.running, self.storing = [], []
        #: For each call, the id of the result that it was given.
        self.made = []
        self.starts, self.ends = [], set()
        #: Under "queue", the calls that have not started, in the order in which they must.
        self.line = []
        self.tokens = []
        self.dead_leases = 0

    def step(self):
        weights = {self.call: 5, self.deliver: 6, self.finish: 4, self.store_result: 4}
        weights |= {self.sweep: 2, self.lose: 1, self.repeat: 1, self.die: 1, self.pass_a_lease: 1}
        weights[self.retry] = 2
        self.redis.hincrby("clock", "us", 1000)
        self.chance.choices(list(weights), list(weights.values()))[0]()
        assert len(self.running) + self.dead_leases <= self.limit

    def call(self, front=False):
        number = len(self.made)
        message = given = f"m{number}"
        if self.kind == "claim":
            duplicate = self.calls.claim(self.keys, "job", message, LEASE, 5)
            given = duplicate.task_id if duplicate else message
            if duplicate is None or duplicate.may_be_lost:
                self.broker.append((given, number))
        else:
            ticket = {"message": message, "id": message, "job": "job", "kind": self.kind}
            ticket |= {"limit": self.limit, "lease": LEASE, "front": front}
            if self.kind == "latest":
                ticket["shareable"] = True
            parked = self.calls.park(self.keys, ticket, str(number).encode())
            assert parked.status in ("parked", "merged")
            given = parked.task_id
            self.publish(parked.offers, own=number)
        self.made.append(given)
        self.line.insert(0 if front else len(self.line), given)

    def retry(self):
        if self.kind == "queue" and self.running:
            self.call(front=True)

    def publish(self, offers, own=None):
        self.broker += [(offer.ticket["id"], int(offer.body or own)) for offer in offers]

    def deliver(self):
        if (delivery := self.pick(self.broker)) is None:
            return
        message, body = delivery
        bid = Bid()
        bid.keys, bid.owner, bid.channel = self.keys, secrets.token_hex(16).encode(), b""
        bid.ttl, bid.limit, bid.call = LEASE, self.limit, CallRef("job", message)
        about = {"id": message, "job": "job", "message": message}
        bid.about = json.dumps(about | {"shareable": True, "returns": True})
        answer = self.store.acquire(bid)
        if isinstance(answer, int):
            answer = SimpleNamespace(status="granted", number=answer, body=None, offers=[])
        self.publish(answer.offers)
        if answer.status == "granted":
            self.start(bid, message, int(answer.body or body), answer.number)
        elif answer.status == "resolved":
            self.end_without_running(bid, delivery, answer.outcome)
        elif answer.status == "finished":
            assert message in self.ends
        elif answer.status != "parked":
            assert answer.status in ("held", "copy")
            self.broker.append(delivery)

    def start(self, bid, message, body, token):
        busy = [run.message for run in self.running] + self.storing
        assert message not in busy, "two deliveries of one message at once"
        assert message not in self.ends, "a finished message ran again"
        if self.kind == "queue" and message not in self.starts:
            ahead = self.line.index(message)
            assert len(self.running) + ahead < self.limit, "a call took the turn of one ahead of it"
            self.line.remove(message)
        if self.kind == "latest":
            shared_by = [number for number, given in enumerate(self.made) if given == message]
            assert body == shared_by[-1], "an update was lost"
        assert token > max(self.tokens, default=0)
        self.tokens.append(token)
        self.starts.append(message)
        self.running.append(SimpleNamespace(bid=bid, message=message, body=body))

    def end_without_running(self, bid, delivery, outcome):
        message = delivery[0]
        status, offers = self.store.settle(self.keys, "job", message, "end-copy", LEASE, bid.owner)
        self.publish(offers)
        assert (self.kind, status) == ("join", "ending")
        assert outcome.decode() in self.starts, "a joiner got a result that no run had"
        self.storing.append(message)

    def finish(self):
        if run := self.pick(self.running):
            closing = Closing(b"?", "ending", LEASE)
            released = self.store.release(run.bid, closing)
            if released.wants_outcome:
                released = self.store.release(run.bid, closing._replace(outcome=run.message))
            assert released.was_held
            self.publish(released.offers)
            self.storing.append(run.message)

    def store_result(self):
        if message := self.pick(self.storing):
            assert message not in self.ends, "a message got two final states"
            self.ends.add(message)
            self.publish(self.store.settle(self.keys, "job", message, "done", DAY)[1])

    def sweep(self):
        for keys in self.calls.due("app"):
            self.publish(self.calls.sweep(keys)[0])

    def lose(self):
        """Only before its first start. After that a message is as safe as the broker makes it."""
        if (delivery := self.pick(self.broker)) and delivery[0] in self.starts:
            self.broker.append(delivery)

    def repeat(self):
        if self.broker:
            self.broker.append(self.chance.choice(self.broker))

    def die(self):
        if run := self.pick(self.running):
            self.dead_leases += 1
            self.broker.append((run.message, run.body))  # As under acks_late.

    def pass_a_lease(self, leases=1):
        while self.storing:
            self.store_result()
        self.redis.hincrby("clock", "s", leases * LEASE // 1000 + 1)
        self.dead_leases = 0
        if self.limit == 1 and not self.running:
            self.redis.delete(LOCK)  # A key's own expiry does not go by the test's clock.
        for run in self.running if self.limit > 1 else ():
            record = self.redis.hget(LOCK, run.bid.owner).split(b" ", 1)[1]
            expires = int(self.redis.hget("clock", "s")) * 1000 + LEASE
            self.redis.hset(LOCK, run.bid.owner, b"%d %s" % (expires, record))

    def pick(self, items):
        return items.pop(self.chance.randrange(len(items))) if items else None

    def drain(self):
        """With no more faults, and no new call, everything must come to an end."""
        for _ in range(4 * len(self.made) + 4):
            self.pass_a_lease(leases=64)
            self.sweep()
            if self.kind == "claim":
                self.revive()
            if not self.broker and not self.running and set(self.made) <= self.ends:
                return
            for _ in range(len(self.broker) + 1):
                self.deliver()
                self.finish()
                self.store_result()

    def revive(self):
        for given in sorted(set(self.made) - self.ends):
            queued = self.calls.claim(self.keys, "job", given, LEASE, 5, only_ask=True)
            if queued and queued.may_be_lost:
                self.broker.append((given, 0))


def test_a_release_that_is_sent_again_ignores_calls_that_joined_too_late(redis_url, redis_client):
    world = World(redis_url, redis_client, "join", limit=1, seed=0)
    world.call()
    world.deliver()
    [run], closing = world.running, Closing(outcome=b"?")
    world.store.release(run.bid, closing)
    world.call()
    released = world.store.release(run.bid, closing, again=True)
    assert (released.was_held, released.wants_outcome) == (True, False)


@pytest.mark.parametrize(
    ("kind", "limit"), [("claim", 1), ("queue", 1), ("queue", 3), ("latest", 1), ("join", 1)]
)
@pytest.mark.parametrize(
    "seeds", [range(4), pytest.param(range(4, 30), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_every_call_ends_once_and_leaves_nothing(redis_url, redis_client, kind, limit, seeds):
    for seed in seeds:
        print("seed", seed)
        redis_client.flushall()
        world = World(redis_url, redis_client, kind, limit, seed)
        for _ in range(STEPS):
            world.step()
        world.drain()
        assert world.ends == set(world.made)
        assert world.starts
        keys = redis_client.keys("redislock:*")
        assert [key for key in keys if redis_client.pttl(key) == -1] == []
