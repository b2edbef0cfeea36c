"""A TCP proxy on loopback that fails on request."""

import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from testbed.resource import HOST, Resource


@dataclass(eq=False)
class _Link:
    client: socket.socket
    server: socket.socket
    awaits_reply: bool = False
    loses_reply: bool = False

    def sever(self) -> None:
        for end in (self.client, self.server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class FaultyProxy(Resource):
    """Forwards `port` to `target_port`. Reach a server by `server.url_for(port=proxy.port)`.

    Set `delay` to add that many seconds to each request. `round_trips` counts the requests that
    were answered, a pipeline as one, and `dropped_replies` the answers that were thrown away.
    """

    def __init__(self, target_port: int) -> None:
        self.target_port = target_port
        self.delay = 0.0
        self.round_trips = 0
        self.dropped_replies = 0
        self._cut = False
        self._doomed_request: bytes | None = None
        self._flowing = threading.Event()
        self._flowing.set()
        self._links: set[_Link] = set()
        self._state = threading.Lock()

    @property
    def connections(self) -> int:
        """How many are open. One that its client has closed counts until all is forwarded."""
        return len(self._links)

    def cut(self) -> None:
        """Close every connection, and each new one at once."""
        with self._state:
            self._cut = True
            for link in self._links:
                link.sever()

    def freeze(self) -> None:
        """Be a black hole: connections stay open, and nothing arrives until `heal()`."""
        self._flowing.clear()

    def drop_reply(self, to: bytes = b"") -> None:
        """Deliver the next request that contains `to`, then hang up instead of answering."""
        self._doomed_request = to

    def heal(self) -> None:
        """End every fault."""
        with self._state:
            self._cut, self._doomed_request, self.delay = False, None, 0.0
        self._flowing.set()

    def _open(self) -> None:
        self._listener = self._cleanup.enter_context(socket.create_server((HOST, 0)))
        self.port: int = self._listener.getsockname()[1]
        self._closing = False
        self._acceptor = threading.Thread(target=self._accept, name="proxy", daemon=True)
        self._acceptor.start()
        self._cleanup.callback(self._close)

    def _close(self) -> None:
        self.cut()
        self._flowing.set()
        self._closing = True
        socket.create_connection((HOST, self.port)).close()  # Wakes accept().
        self._acceptor.join()

    def _accept(self) -> None:
        while True:
            client, _ = self._listener.accept()
            if self._closing:
                client.close()
                return
            threading.Thread(target=self._serve, args=[client], name="proxy", daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        target = (HOST, self.target_port)
        with client, suppress(OSError), socket.create_connection(target) as server:
            link = _Link(client, server)
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with self._state:
                if self._cut:
                    return
                self._links.add(link)
            replies = threading.Thread(
                target=self._forward_replies, args=[link], name="proxy", daemon=True
            )
            replies.start()
            self._forward_requests(link)
            replies.join()
            with self._state:
                self._links.remove(link)

    def _receive(self, source: socket.socket) -> bytes:
        data = source.recv(65536)
        self._flowing.wait()
        return data

    def _forward_requests(self, link: _Link) -> None:
        with suppress(OSError):
            while request := self._receive(link.client):
                if self.delay:
                    time.sleep(self.delay)
                with self._state:
                    link.awaits_reply = True
                    if self._doomed_request is not None and self._doomed_request in request:
                        link.loses_reply, self._doomed_request = True, None
                link.server.sendall(request)
        link.sever()

    def _forward_replies(self, link: _Link) -> None:
        with suppress(OSError):
            while reply := self._receive(link.server):
                with self._state:
                    if link.loses_reply:
                        self.dropped_replies += 1
                        break
                    self.round_trips += link.awaits_reply
                    link.awaits_reply = False
                link.client.sendall(reply)
        link.sever()
