"""Whatever another program keeps at a lock's key counts as a holder, and is left as it is."""

import pytest

from celery_redislock import LockConfigError, LockHeld, LockLost
from celery_redislock.storage.quorum import CONFIRM, UNDO
from celery_redislock.storage.store import END, RENEW, SETTLE, START
from tests.locks.helpers import in_thread, is_free, snapshot, take_turn, wait_for_waiters

OWNER = "a" * 32
LAPSED = f"1 {OWNER} 1 1 {{}}"
FOREIGN = {
    "string": ("SET", "theirs"),
    "string like a record": ("SET", "cafe 1 2 {theirs"),
    "list": ("RPUSH", "theirs"),
    "set": ("SADD", "theirs"),
    "sorted set": ("ZADD", 1, "theirs"),
    "hash": ("HSET", "name", "theirs"),
    "hash with a number": ("HSET", "address", "12 High Street"),
    "hash with a limit": ("HSET", "limit", 100),
    "hash with both": ("HSET", "limit", 2, "address", "12 High Street"),
    "hash with a far number": ("HSET", "limit", 2, "card", "4000000000000002 visa"),
    "semaphore with a stray field": ("HSET", "limit", 2, OWNER, LAPSED, "name", "theirs"),
}
READ = {
    b"none": ("EXISTS",),
    b"string": ("GET",),
    b"list": ("LRANGE", 0, -1),
    b"set": ("SMEMBERS",),
    b"zset": ("ZRANGE", 0, -1),
    b"hash": ("HGETALL",),
}


@pytest.fixture(params=FOREIGN)
def occupy(request, deployment, label):
    """Puts the data in the place of the lock "a". `is_intact()` says if it is unchanged."""
    key, (command, *values), written = f"{label}:{{a}}", FOREIGN[request.param], []

    def contents(client):
        read, *args = READ[client.type(key)]
        return client.execute_command(read, key, *args), client.pttl(key)

    def write():
        for client in deployment.clients:
            client.delete(key)
            client.execute_command(command, key, *values)
            written.append(contents(client))

    write.is_intact = lambda: list(map(contents, deployment.clients)) == written
    return write


def test_it_is_read_and_waited_for_as_another_client(deployment, locks, label, occupy):
    occupy()
    assert list(map(str, snapshot(locks, "a").holders)) == ["another client"]
    with pytest.raises(LockHeld, match="another client"), locks.lock("a", max_wait=0):
        pass
    with pytest.raises(LockConfigError, match="limit="):
        is_free(locks, "a", limit=2)
    waiter = in_thread(take_turn, locks, "a")
    wait_for_waiters(locks, "a", 1)
    assert occupy.is_intact()
    for client in deployment.clients:
        client.delete(f"{label}:{{a}}")
    assert waiter.result(30)


def test_a_holder_whose_key_it_replaced_leaves_it_alone(deployment, locks, label, occupy):
    lock = locks.lock("a", renew=False)
    assert lock.acquire()
    deployment.wait_for_key(f"{label}:{{a}}")
    occupy()
    with pytest.raises(LockLost):
        lock.release()
    assert occupy.is_intact()


def test_no_script_changes_it(locks, occupy):
    store, owner = locks.keeper.store, "b" * 32
    keys = store.keys("a")
    occupy()
    for link in store.links if store.calls else store.links[-2:]:  # The first may be hung.
        assert link.run(START, keys, (owner, 9000, 1, "{}", "", "j", "m", ""))[0] == b"held"
        assert link.run(SETTLE, keys, ("j", "m", "disown", 0, ""))[0] == b"ok"
        assert link.run(CONFIRM, keys, (owner, 9000, 1, "{}", 1, "take")) == 0
        assert link.run(UNDO, keys, (owner, 9000, "", 2)) == 0
        for limit in (1, 2):
            assert link.run(RENEW, keys[:1], (owner, 9000, limit)) == 0
            assert link.run(END, keys, (owner, limit, "", "j", "m", ""))[0] == 0
    assert list(map(str, store.stop(keys, [""]))) == ["another client"]
    assert store.stop(keys, [owner], force=True) == []
    assert occupy.is_intact()
