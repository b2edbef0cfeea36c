"""One Redis or Valkey server."""

import subprocess
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlencode

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from testbed.process import Process
from testbed.programs import find_redis_server
from testbed.resource import HOST
from testbed.waiting import wait_until


class RedisServer(Process):
    """A server with `url`, `port` and a connected `client`.

    `config` holds lines of redis.conf, such as `"maxmemory 1mb"` or `"user ann on >pw ~* +@all"`.
    With `tls`, it speaks only TLS, under the self-signed `certificate`. With `unix_socket`, it
    also listens at `socket_path`. `freeze()` and `thaw()` make it hang and go on.
    """

    def __init__(
        self,
        *config: str,
        password: str | None = None,
        tls: bool = False,
        unix_socket: bool = False,
        binary: str | None = None,
    ) -> None:
        super().__init__([binary or find_redis_server()])
        self.host = HOST
        self.password = password
        self._config = list(config)
        self._tls = tls
        self._unix_socket = unix_socket

    def _prepare(self) -> None:
        self.port = self._reserve_port()
        self.socket_path = self.directory / "redis.sock"
        self.certificate = self.directory / "certificate.pem"
        self.private_key = self.directory / "key.pem"
        lines = [f"bind {HOST}", f'dir "{self.directory}"', *self._role_config()]
        lines += self._tls_config() if self._tls else [f"port {self.port}"]
        if self._unix_socket:
            lines.append(f'unixsocket "{self.socket_path}"')
        if self.password:
            escaped = "".join(f"\\x{byte:02x}" for byte in self.password.encode())
            lines += [f'requirepass "{escaped}"', f'masterauth "{escaped}"']
        config_path = self.directory / "redis.conf"
        config_path.write_text("\n".join([*lines, *self._config, ""]))
        self.command.insert(1, str(config_path))
        self.client = self.connect()

    def _role_config(self) -> list[str]:
        return ['save ""', "repl-diskless-sync-delay 0"]

    def _tls_config(self) -> list[str]:
        request = ["openssl", "req", "-x509", "-nodes", "-newkey", "rsa:2048"]
        request += ["-days", "2", "-subj", "/CN=localhost"]
        request += ["-addext", f"subjectAltName=DNS:localhost,IP:{HOST}"]
        request += ["-keyout", str(self.private_key), "-out", str(self.certificate)]
        subprocess.run(request, check=True, capture_output=True)
        return [
            "port 0",
            f"tls-port {self.port}",
            f'tls-cert-file "{self.certificate}"',
            f'tls-ca-cert-file "{self.certificate}"',
            f'tls-key-file "{self.private_key}"',
            "tls-auth-clients optional",
        ]

    def _is_ready(self) -> bool:
        try:
            return bool(self.client.ping())
        except redis.AuthenticationError:
            return True  # `config` has locked the default user out.
        except redis.ConnectionError:
            return False

    @property
    def url(self) -> str:
        return self.url_for()

    def url_for(self, *, db: int = 0, port: int | None = None) -> str:
        """The URL of another database, or of this server behind a proxy's `port`."""
        credentials = f":{quote(self.password, safe='')}@" if self.password else ""
        location = f"{credentials}{HOST}:{port or self.port}/{db}"
        if not self._tls:
            return f"redis://{location}"
        trust = urlencode({"ssl_cert_reqs": "required", "ssl_ca_certs": self.certificate})
        return f"rediss://{location}?{trust}"

    def connect(self, *, db: int = 0, **options: Any) -> Any:
        """A new `redis.Redis` that is closed with the server. It reconnects but never waits."""
        retry = {"retry": Retry(NoBackoff(), 1), "retry_on_error": [redis.ConnectionError]}
        client = redis.Redis.from_url(self.url_for(db=db), **{**retry, **options})
        self._cleanup.callback(client.close)
        return client

    def stop(self, *, keep_data: bool = False) -> None:
        """Crash. `start()` brings it back on the same port, empty unless `keep_data`."""
        if keep_data:
            self.client.save()
        self.kill()
        if not keep_data:
            (self.directory / "dump.rdb").unlink(missing_ok=True)

    def restart(self, *, keep_data: bool = False) -> None:
        self.stop(keep_data=keep_data)
        self.start()

    @property
    def replication(self) -> Mapping[str, Any]:
        info: Mapping[str, Any] = self.client.info("replication")
        return info

    def follow(self, master: "RedisServer") -> None:
        """Become a replica of `master`, and wait until its writes arrive."""
        self.client.replicaof(HOST, master.port)
        self.wait_in_sync(master)

    def wait_in_sync(self, master: "RedisServer") -> None:
        """Wait until this replica has all that `master` has now."""
        wait_until(
            lambda: self.replication.get("master_link_status") == "up",
            message=f"{self} to connect to its master",
        )
        # After a full sync the master holds writes back until the replica's first report.
        # A message shows when they flow, and leaves no key behind.
        master.client.publish("testbed", "sync")
        offset = master.replication["master_repl_offset"]
        wait_until(
            lambda: self.replication["slave_repl_offset"] >= offset,
            message=f"{self} to catch up with its master",
        )
