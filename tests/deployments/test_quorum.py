"""A quorum of independent servers."""

import threading
import time

import pytest

from celery_redislock import LockConfigError, LockLost, Locks, LockUnavailable
from celery_redislock.storage import fanout
from celery_redislock.storage.fanout import Fanout
from celery_redislock.storage.quorum import CONFIRM, UNDO
from celery_redislock.storage.store import ACQUIRE, RENEW
from testbed import FaultyProxy, RedisServer, wait_until
from tests.locks.helpers import (
    SAFE_LEASE,
    hear_every_server,
    in_thread,
    is_free,
    snapshot,
    take_turn,
    wait_for_waiters,
)

pytestmark = pytest.mark.shared_redis

KEY = "redislock:{a}"


@pytest.fixture
def servers(started, monkeypatch):
    hear_every_server(monkeypatch)
    return [started(RedisServer()) for _ in range(3)]


@pytest.fixture
def new_locks(servers, locks_at):
    return lambda: locks_at([server.url for server in servers])


def holding(servers):
    return [server.client.exists(KEY) for server in servers]


@pytest.fixture
def after(monkeypatch):
    """Calls `then(keys, args)` after each request for that script, in any quorum store."""

    def watch(script, then):
        ask = Fanout.ask

        def watched(self, asked, calls, *args, **options):
            replies = ask(self, asked, calls, *args, **options)
            if asked is script:
                then(*calls[0])
            return replies

        monkeypatch.setattr(Fanout, "ask", watched)

    return watch


def arrive_late(server, script, keys, args):
    server.client.eval(script.source, len(keys), *keys, *args)


@pytest.mark.parametrize("fault", ["stop", "freeze"])
def test_it_works_without_a_minority_and_refuses_without_a_majority(servers, new_locks, fault):
    locks, rival = new_locks(), new_locks()
    with locks.lock("a") as lock:
        getattr(servers[0], fault)()
        assert not is_free(rival, "a")
        waiter = in_thread(take_turn, rival, "a")
        wait_for_waiters(locks, "a", 1)
    tokens = [lock.token, waiter.result(30), *(take_turn(locks, "a") for _ in range(300))]
    assert tokens == sorted(set(tokens))
    getattr(servers[1], fault)()
    with pytest.raises(LockUnavailable, match=f"no majority.*{servers[1].port}"):
        is_free(locks, "a")
    wait_until(lambda: not servers[2].client.exists(KEY), 10)


def test_a_partial_grant_is_undone(servers, new_locks):
    for server in servers[:2]:
        server.client.set(KEY, "another", px=60_000)
    assert not is_free(new_locks(), "a")
    wait_until(lambda: holding(servers) == [1, 1, 0], 10)


@pytest.mark.parametrize("tokens_agree", [False, True])
def test_a_late_undo_does_not_take_a_later_grant_away(servers, new_locks, after, tokens_agree):
    undone = []

    def let_the_other_go(*request):
        if undone:  # A rival's bid may be undone too.
            return
        undone.append(request)
        for server in servers:
            server.client.delete(KEY)
            if tokens_agree:
                server.client.set("redislock:token", 5 * 10**15)

    for server in servers[1:]:
        server.client.set(KEY, "another", px=60_000)
    after(UNDO, let_the_other_go)
    with new_locks().lock("a", max_wait=30):
        for server in servers:
            arrive_late(server, UNDO, *undone[0])
        assert not is_free(new_locks(), "a")


def test_a_late_confirmation_does_not_bring_an_old_token_back(servers, new_locks, monkeypatch):
    """The bidder is cut off after its grants, and what it sent arrives once another has held."""
    locks, rival, tokens = new_locks(), new_locks(), []
    bidder = locks.keeper.store._fanout
    ask = bidder.ask

    def cut_off(script, calls, *args, **options):
        if script is not CONFIRM:
            return ask(script, calls, *args, **options)
        monkeypatch.setattr(bidder, "ask", ask)
        tokens.append(take_turn(rival, "a"))
        wait_until(lambda: not any(holding(servers)))
        for server in servers:
            arrive_late(server, CONFIRM, *calls[0])
        return [None] * 3, "timed out"

    monkeypatch.setattr(bidder, "ask", cut_off)
    with rival.lock("a"):
        waiter = in_thread(lambda: take_turn(locks, "a", lease=SAFE_LEASE))
        wait_for_waiters(rival, "a", 1)
    assert waiter.result(60) > tokens[0]


def test_a_renewal_that_crosses_the_release_takes_no_server_again(servers, new_locks, after):
    voted, released = threading.Event(), threading.Event()
    locks = new_locks()

    def stall(*_):
        if not holding(servers)[0]:
            voted.set()
            released.wait(30)

    with locks.lock("a", lease=SAFE_LEASE):
        wait_until(lambda: all(holding(servers)))
        after(RENEW, stall)  # Not sooner: it may take a renewal to reach every server.
        servers[0].client.delete(KEY)
        assert voted.wait(30)
    released.set()
    tick_is_over = threading.Event()
    locks.keeper.watchdog.repeat(lambda *_: tick_is_over.set(), 30)
    assert tick_is_over.wait(30)
    wait_until(lambda: not any(holding(servers)), SAFE_LEASE / 2, "the release, not the expiry")


def test_a_holder_takes_a_server_that_came_free_during_its_bid(
    servers, new_locks, after, monkeypatch
):
    monkeypatch.setattr(fanout, "_COURTESY", 30)  # Hear its refusal.
    servers[0].client.set(KEY, "another", px=60_000)
    after(CONFIRM, lambda _, args: b"take" in args or servers[0].client.delete(KEY))
    with new_locks().lock("a", renew=False) as lock:
        wait_until(lambda: all(holding(servers)), 10)
        assert {int(server.client.get(KEY).split()[1]) for server in servers} == {lock.token}


@pytest.fixture(params=["refusal heard", "refusal late"])
def stalling_locks(request, servers, new_locks, after, monkeypatch):
    """Two servers grant the next bid and the third refuses. Then `stalled` hang."""

    def prepare(*stalled):
        locks, pending = new_locks(), list(stalled)

        def stall(*_):
            if pending:
                servers[2].thaw()
                monkeypatch.setattr(fanout, "_COURTESY", 0.005)
                monkeypatch.setattr(fanout, "_PATIENCE", 0.5)
            while pending:
                pending.pop().freeze()

        servers[2].client.set(KEY, "another", px=60_000)
        if request.param == "refusal heard":
            monkeypatch.setattr(fanout, "_COURTESY", 30)
        else:
            servers[2].freeze()
        after(ACQUIRE, stall)
        return locks

    return prepare


def test_a_first_bid_waits_when_a_granting_server_falls_silent(servers, stalling_locks):
    waiter = in_thread(take_turn, stalling_locks(servers[1]), "a")
    wait_until(lambda: waiter.done() or servers[0].client.exists(f"{KEY}:line"))
    assert not waiter.done(), waiter.result()
    servers[2].client.delete(KEY)
    assert waiter.result(30)


def test_a_bid_that_does_not_wait_is_then_refused_and_undone(servers, stalling_locks):
    assert not is_free(stalling_locks(servers[1]), "a")
    servers[1].thaw()
    wait_until(lambda: holding(servers) == [0, 0, 1], 10)


def test_a_first_bid_does_not_wait_when_a_majority_falls_silent(servers, stalling_locks):
    waiter = in_thread(take_turn, stalling_locks(*servers[:2]), "a")
    with pytest.raises(LockUnavailable, match=r"no majority.*timed out"):
        waiter.result(30)


def test_grants_that_keep_vanishing_do_not_pass_for_a_holder(servers, new_locks, after):
    servers[2].stop()
    servers[0].client.set("redislock:token", 5 * 10**15)  # Tokens that differ need confirming.
    after(ACQUIRE, lambda *_: servers[0].client.delete(KEY))
    with pytest.raises(LockUnavailable, match="took its grant back"):
        is_free(new_locks(), "a")


def test_a_server_that_wakes_up_late_keeps_no_grant(servers, new_locks):
    locks = new_locks()
    take_turn(locks, "a")
    servers[0].freeze()
    take_turn(locks, "a")
    servers[0].thaw()
    take_turn(locks, "b")
    wait_until(lambda: holding(servers) == [0, 0, 0], 10)


def test_tokens_rise_when_the_server_with_the_fastest_clock_drops_out(servers, new_locks):
    locks = new_locks()
    servers[0].client.set("redislock:token", int((time.time() + 3600) * 1e6))
    servers[2].stop()
    first = take_turn(locks, "a")
    assert first > (time.time() + 3000) * 1e6
    servers[0].stop()
    servers[2].start()
    assert take_turn(locks, "a") > first


def test_restarted_servers_are_used_again_at_once(servers, new_locks):
    locks = new_locks()
    first = take_turn(locks, "a")
    for server in servers:
        server.restart()
    second = take_turn(locks, "a")
    for server in servers:
        server.client.script_flush()
    assert first < second < take_turn(locks, "a")


def test_a_dial_that_failed_before_a_restart_does_not_count(servers, new_locks, monkeypatch):
    locks, refused, asked = new_locks(), threading.Event(), threading.Event()
    server, readable = locks.keeper.store.links[2], fanout._readable
    connect = server.dedicated_wire

    def report_late():
        try:
            return connect()
        finally:
            refused.set()
            asked.wait(30)

    monkeypatch.setattr(server, "dedicated_wire", report_late)
    servers[2].stop()
    snapshot(locks, "a")
    assert refused.wait(30)
    servers[2].start()
    servers[0].stop()
    monkeypatch.setattr(fanout, "_readable", lambda *args: asked.set() or readable(*args))
    assert is_free(locks, "a")


def test_a_holder_takes_the_servers_that_it_lacks(servers, new_locks):
    with new_locks().lock("a", lease=SAFE_LEASE) as lock:
        for server in servers[:2]:
            wait_until(lambda: holding(servers) == [1, 1, 1])
            server.restart()
        wait_until(lambda: holding(servers) == [1, 1, 1])
        lock.check()


def test_a_holder_that_lost_the_majority_is_told(servers, new_locks):
    lock = new_locks().lock("a", lease=SAFE_LEASE)
    assert lock.acquire()
    for server in servers[:2]:
        server.client.set(KEY, "another", px=60_000)
    wait_until(lambda: not lock.held)
    with pytest.raises(LockLost, match="new holder"):
        lock.release()


def test_a_minority_cannot_renew(servers, new_locks):
    lock = new_locks().lock("a", lease=SAFE_LEASE)
    assert lock.acquire()
    for server in servers[:2]:
        server.stop()
    wait_until(lambda: not lock.held)
    with pytest.raises(LockLost, match="could not be renewed"):
        lock.release()


def test_a_grant_that_took_longer_than_its_lease_is_not_trusted(servers, started, locks_at):
    proxies = [started(FaultyProxy(server.port)) for server in servers]
    locks = locks_at(
        [server.url_for(port=p.port) for server, p in zip(servers, proxies, strict=True)]
    )
    take_turn(locks, "a")
    for proxy in proxies:
        proxy.delay = 0.3
    with pytest.raises(LockUnavailable):
        locks.lock("a", lease=0.2).acquire(blocking=False)


def test_lost_replies_neither_lose_nor_leak_the_lock(servers, started, locks_at):
    proxies = [started(FaultyProxy(server.port)) for server in servers]
    locks = locks_at(
        [server.url_for(port=p.port) for server, p in zip(servers, proxies, strict=True)]
    )
    take_turn(locks, "b")
    for proxy in proxies:
        proxy.drop_reply(to=KEY.encode())
    with locks.lock("a"):
        for proxy in proxies:
            proxy.drop_reply(to=KEY.encode())
    assert sum(proxy.dropped_replies for proxy in proxies) >= 4
    wait_until(lambda: holding(servers).count(1) <= 1, 10)


def test_a_split_vote_is_tried_again(servers, new_locks, monkeypatch):
    servers[0].client.set(KEY, "a" * 32 + " 1 1 {}")
    servers[1].client.set(KEY, "b" * 32 + " 1 1 {}")
    locks = new_locks()
    vote = locks.keeper.store._vote

    def vote_and_let_a_rival_withdraw(*args):
        answer = vote(*args)
        servers[0].client.delete(KEY)
        monkeypatch.setattr(locks.keeper.store, "_vote", vote)
        return answer

    monkeypatch.setattr(locks.keeper.store, "_vote", vote_and_let_a_rival_withdraw)
    assert is_free(locks, "a")


def test_of_simultaneous_bids_exactly_one_wins(new_locks):
    contenders, start = [new_locks() for _ in range(3)], threading.Barrier(3, timeout=60)

    def bid(locks):
        wins = []
        for name in range(15):
            start.wait()
            lock = locks.lock(name)
            wins.append(lock.acquire(blocking=False))
            start.wait()
            if wins[-1]:
                lock.release()
        return wins

    results = [future.result(100) for future in [in_thread(bid, each) for each in contenders]]
    assert [sum(wins) for wins in zip(*results, strict=True)] == [1] * 15


@pytest.mark.slow
def test_a_thousand_leases_are_renewed_beside_a_hung_server(servers, new_locks):
    locks, rival = new_locks(), new_locks()
    servers[0].freeze()
    with locks.lock_all(range(1000), lease=SAFE_LEASE, max_wait=60):
        assert not rival.lock(999).acquire(timeout=SAFE_LEASE + 0.5)


def test_what_a_quorum_cannot_make_safe_is_refused():
    urls = [f"redis://127.0.0.1:{port}" for port in (1, 2, 3)]
    with pytest.raises(LockConfigError, match="limit=2"):
        Locks(" , ".join(urls)).lock("a", limit=2)
    with pytest.raises(LockConfigError, match="min_replicas"):
        Locks(urls, min_replicas=1)
