"""A RabbitMQ node that shares nothing with the system's own."""

import os
import secrets
import socket
import subprocess
from pathlib import Path

from testbed.process import Process
from testbed.programs import find_rabbitmq_server
from testbed.resource import HOST


class _PortMapper(Process):
    """Erlang's epmd. A node that finds none starts its own, which would outlive it."""

    def __init__(self, port: int) -> None:
        super().__init__(["epmd", "-address", HOST, "-port", str(port)])
        self._port = port

    def _is_ready(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self._port)) == 0


class RabbitMQ(Process):
    """`config` holds lines of rabbitmq.conf. It takes several seconds to start."""

    def __init__(self, *config: str) -> None:
        super().__init__([find_rabbitmq_server()])
        self._config = config

    def _prepare(self) -> None:
        self.port, distribution_port, epmd_port, self._control_port = (
            self._reserve_port() for _ in range(4)
        )
        self._cleanup.enter_context(_PortMapper(epmd_port))
        home = self.directory
        config = [f"listeners.tcp.1 = {HOST}:{self.port}", *self._config, ""]
        (home / "rabbitmq.conf").write_text("\n".join(config))
        (home / "enabled_plugins").write_text("[].\n")
        # One scheduler that does not spin leaves the cores to the workers.
        erlang = "+S 1:1 +sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false"
        erlang += " -kernel inet_dist_use_interface {127,0,0,1}"
        self.env = {
            "HOME": str(home),
            "ERL_CRASH_DUMP": str(home / "erl_crash.dump"),
            "ERL_EPMD_PORT": str(epmd_port),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(home / "advanced.config"),
            "RABBITMQ_CONF_ENV_FILE": str(home / "rabbitmq-env.conf"),
            "RABBITMQ_CONFIG_FILE": str(home / "rabbitmq.conf"),
            "RABBITMQ_CTL_DIST_PORT_MAX": str(self._control_port),
            "RABBITMQ_CTL_DIST_PORT_MIN": str(self._control_port),
            "RABBITMQ_CTL_ERL_ARGS": erlang,
            "RABBITMQ_DIST_PORT": str(distribution_port),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(home / "enabled_plugins"),
            "RABBITMQ_LOG_BASE": str(home / "log"),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_MNESIA_BASE": str(home / "data"),
            "RABBITMQ_NODENAME": f"testbed{self.port}@localhost",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": erlang,
        }

    def _is_ready(self) -> bool:
        return "Server startup complete" in self._log_since_start

    @property
    def url(self) -> str:
        return self.url_for()

    def url_for(self, *, vhost: str = "/", port: int | None = None) -> str:
        """The URL of another virtual host, or of this node behind a proxy's `port`."""
        return f"amqp://guest:guest@{HOST}:{port or self.port}/{vhost}"

    def add_vhost(self) -> str:
        """Create an empty virtual host, and return its name."""
        name = secrets.token_hex(4)
        self.control("add_vhost", name)
        self.control("set_permissions", "-p", name, "guest", ".*", ".*", ".*")
        return name

    def control(self, *arguments: str) -> str:
        """Run rabbitmqctl against this node, and return its output."""
        command = [str(Path(self.command[0]).with_name("rabbitmqctl")), "--quiet", *arguments]
        return subprocess.check_output(command, env={**os.environ, **self.env}, text=True)
