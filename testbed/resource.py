"""What every part of the testbed shares: a `with` block, ports and a directory."""

import socket
import sys
import tempfile
from abc import ABC, abstractmethod
from contextlib import ExitStack
from pathlib import Path

from typing_extensions import Self

HOST = "127.0.0.1"
PROJECT_ROOT = Path(__file__).resolve().parent.parent


class Resource(ABC):
    """Opens on entering `with`, and gives everything back on leaving it or failing to open."""

    def __enter__(self) -> Self:
        self._cleanup = ExitStack()
        try:
            self._open()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    @abstractmethod
    def _open(self) -> None: ...

    def _make_directory(self) -> Path:
        return Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="testbed-")))

    def _reserve_port(self) -> int:
        # Linux lets a server listen on a port that we keep bound, and gives that port to nobody
        # else, also while the server is stopped. Other systems need it released.
        reservation = self._cleanup.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((HOST, 0))
        port: int = reservation.getsockname()[1]
        if sys.platform != "linux":
            reservation.close()
        return port
