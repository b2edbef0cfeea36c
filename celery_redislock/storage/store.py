"""The store: what the lock needs from Redis, whichever way it is deployed."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ..values.errors import LockUnavailable
from .calls import Calls
from .layout import Layout
from .link import Keys, Link, ScriptCall
from .records import Answer, Bid, Closing, Holder, Offer, Released, Snapshot
from .scripts import Script
from .server import Server
from .wire import Command

ACQUIRE = Script("acquire")
START = Script("start")
RENEW = Script("renew")
RELEASE = Script("release", resend_mark=True)
END = Script("end", resend_mark=True)
SETTLE = Script("settle")
INSPECT = Script("inspect")
STOP = Script("stop")

RENEWED, GONE, STOPPED = 1, 0, -1
_HELD, _NOT_HELD = Released(True), Released(False)


class Store(Protocol):
    """Every method is safe to call twice, and raises `LockUnavailable` if it cannot answer."""

    layout: Layout

    @property
    def calls(self) -> Calls | None:
        """Claims and parked calls. None where they, and limits above 1, cannot be made safe."""

    @property
    def links(self) -> Sequence[Link]: ...

    @property
    def keys(self) -> Callable[[str], Keys]:
        """From a lock's name to the KEYS of its scripts."""

    def acquire(self, bid: Bid) -> int | Answer:
        """The token, or an answer that may also be a grant."""

    def renew(self, bids: Sequence[Bid], timeout: float) -> list[int | LockUnavailable]:
        """For each bid: RENEWED, GONE, STOPPED, or the error that left it open."""

    def release(
        self,
        bid: Bid,
        closing: Closing | None = None,
        timeout: float | None = None,
        again: bool = False,
    ) -> Released:
        """Gives up a permit or a place in line. `again` says that an earlier try may have."""

    def settle(
        self,
        keys: Keys,
        job: str,
        message: str,
        action: str,
        ttl: int = 0,
        actor: bytes = b"",
        timeout: float | None = None,
    ) -> tuple[str, list[Offer]]:
        """Changes a message's state outside a lease, as settle.lua describes."""

    def inspect(self, keys: Keys, job: str = "", tickets: int = 0) -> Snapshot: ...

    def inspect_many(self, locks: Sequence[Keys], tickets: int = 0) -> list[Snapshot]: ...

    def stop(self, keys: Keys, owners: Sequence[str], force: bool = False) -> list[Holder]:
        """Ends those holders' leases. The owner "" is another client's key."""

    def broadcasters(self) -> Sequence[Callable[[], Server]]:
        """Where to listen, so as to hear every wake-up."""

    def clone(self) -> "Store":
        """The same store on connections of its own."""

    def close(self) -> None: ...


def bid_request(bid: Bid) -> tuple[Script, Command]:
    args = bid.owner, bid.ttl, bid.limit, bid.about, bid.channel
    return (ACQUIRE, args) if bid.call is None else (START, args + bid.call)


def renewal(bid: Bid) -> ScriptCall:
    return bid.keys[:1], (bid.owner, bid.ttl, bid.limit)


def release_request(bid: Bid, closing: Closing | None, again: bool) -> tuple[Script, Command]:
    script = RELEASE
    args: Command = (bid.owner, bid.limit, bid.channel)
    if closing is not None and bid.call is not None:
        writes_records = closing.message_state or closing.period
        script, args = END, args + bid.call[:2] + (closing if writes_records else closing[:1])
    return script, script.resent(args) if again else args


def parse_release(keys: Keys, reply: Any) -> Released:
    if type(reply) is int:
        return _HELD if reply else _NOT_HELD
    if reply == b"joiners":
        return Released(False, wants_outcome=True)
    return Released(bool(reply[0]), Offer.parse_all(keys, reply[1]), awaited=bool(reply[2]))


class RedisStore:
    """One server, one Sentinel group or one cluster."""

    def __init__(self, link: Link, layout: Layout) -> None:
        self.layout = layout
        self.link = link
        self.links = (link,)
        self.calls = Calls(link, layout)
        self.keys = layout.keys if isinstance(link, Server) else self._keys_in_shard

    def acquire(self, bid: Bid) -> int | Answer:
        script, args = bid_request(bid)
        reply = self.link.run(script, bid.keys, args)
        return reply if type(reply) is int else Answer.parse(bid.keys, reply)

    def renew(self, bids: Sequence[Bid], timeout: float) -> list[int | LockUnavailable]:
        return self.link.run_many(RENEW, list(map(renewal, bids)), timeout)

    def release(
        self,
        bid: Bid,
        closing: Closing | None = None,
        timeout: float | None = None,
        again: bool = False,
    ) -> Released:
        script, args = release_request(bid, closing, again)
        reply = self.link.run(script, bid.keys, args, timeout)
        return _HELD if reply == 1 else parse_release(bid.keys, reply)

    def settle(
        self,
        keys: Keys,
        job: str,
        message: str,
        action: str,
        ttl: int = 0,
        actor: bytes = b"",
        timeout: float | None = None,
    ) -> tuple[str, list[Offer]]:
        status, offers = self.link.run(SETTLE, keys, (job, message, action, ttl, actor), timeout)
        return status.decode(), Offer.parse_all(keys, offers)

    def inspect(self, keys: Keys, job: str = "", tickets: int = 0) -> Snapshot:
        return Snapshot.parse(self.link.run(INSPECT, keys, (job, tickets)))

    def inspect_many(self, locks: Sequence[Keys], tickets: int = 0) -> list[Snapshot]:
        replies = self.link.run_many(INSPECT, [(keys, ("", tickets)) for keys in locks])
        for reply in replies:
            if isinstance(reply, LockUnavailable):
                raise reply
        return list(map(Snapshot.parse, replies))

    def stop(self, keys: Keys, owners: Sequence[str], force: bool = False) -> list[Holder]:
        records = self.link.run(STOP, keys, ("force" if force else "", *owners))
        return [Holder.parse(record) for record in records]

    def broadcasters(self) -> Sequence[Callable[[], Server]]:
        return (self.link.broadcaster,)

    def clone(self) -> "RedisStore":
        return RedisStore(self.link.clone(), self.layout)

    def close(self) -> None:
        self.link.close()

    def _keys_in_shard(self, name: str) -> Keys:
        key, root = self.layout.keys(name)
        return key, root + self.link.shard_of(key)
