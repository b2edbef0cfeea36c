"""Finding the server programs, and installing those that are missing."""

import fcntl
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable

from testbed.resource import PROJECT_ROOT

TOOLS = PROJECT_ROOT / ".tools"
REDIS_SERVER_VARIABLE = "TESTBED_REDIS_SERVER"

# Debian's /usr/sbin/rabbitmq-server is a wrapper that switches to the system's own instance.
DEBIAN_RABBITMQ = "/usr/lib/rabbitmq/bin"


class MissingProgram(RuntimeError):
    pass


def find_redis_server() -> str:
    """The server that $TESTBED_REDIS_SERVER names, else Redis or Valkey from PATH."""
    if chosen := os.environ.get(REDIS_SERVER_VARIABLE):
        if found := shutil.which(chosen):
            return os.path.abspath(found)
        raise MissingProgram(f"{REDIS_SERVER_VARIABLE} is {chosen!r}, which is not a program")
    return _obtain(
        "redis-server",
        lambda: (
            shutil.which("redis-server")
            or shutil.which("valkey-server")
            or _in_tools("redis", "redis-server")
        ),
        lambda: _apt_install("redis-server"),
        lambda: _brew_install("redis"),
        lambda: _conda_install("redis", "redis-server"),
    )


def redis_8_server() -> str:
    return _from_conda_forge("redis-8", "redis-server=8", "redis-server")


def valkey_server() -> str:
    return _from_conda_forge("valkey", "valkey-server", "valkey-server")


def find_rabbitmq_server() -> str:
    return _obtain(
        "rabbitmq-server",
        lambda: (
            shutil.which("rabbitmq-server", path=DEBIAN_RABBITMQ) or shutil.which("rabbitmq-server")
        ),
        lambda: _apt_install("rabbitmq-server"),
        lambda: _brew_install("rabbitmq"),
    )


def find_python(version: str) -> str:
    """An interpreter of a version such as "3.10", from PATH, pyenv or conda-forge."""
    name = f"python{version}"

    def find() -> str | None:
        candidates = [shutil.which(name), _in_tools(name, name)]
        if shutil.which("pyenv"):
            candidates += _output("pyenv", "whence", "--path", name).splitlines()
        # A pyenv shim is on PATH even when it refuses to run.
        return next((path for path in candidates if path and _output(path, "--version")), None)

    return _obtain(name, find, lambda: _conda_install(name, f"python={version}"))


def _from_conda_forge(directory: str, package: str, program: str) -> str:
    return _obtain(
        package, lambda: _in_tools(directory, program), lambda: _conda_install(directory, package)
    )


def _obtain(name: str, find: Callable[[], str | None], *installers: Callable[[], None]) -> str:
    TOOLS.mkdir(exist_ok=True)
    with (TOOLS / f"{name}.installing").open("w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # Parallel test processes install once.
        if found := find():
            return found
        print(f"{name} was not found, so it will be installed.", file=sys.stderr)
        for install in installers:
            install()
            if found := find():
                return found
    raise MissingProgram(
        f"{name} could not be installed. Install it yourself, or put micromamba, mamba or conda "
        "on PATH for the programs that come from conda-forge."
    )


def _in_tools(directory: str, program: str) -> str | None:
    return shutil.which(program, path=TOOLS / directory / "bin")


def _apt_install(package: str) -> None:
    as_root = [] if os.geteuid() == 0 else ["sudo"]
    if all(map(shutil.which, [*as_root, "apt-get"])):
        apt_get = [*as_root, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        _run(*apt_get, "update")
        _run(*apt_get, "install", "-y", "--no-install-recommends", package)


def _brew_install(package: str) -> None:
    if shutil.which("brew"):
        _run("brew", "install", package)


def _conda_install(directory: str, package: str) -> None:
    if conda := next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None):
        channel = ["--override-channels", "-c", "conda-forge"]
        _run(conda, "create", "-q", "-y", "-p", str(TOOLS / directory), *channel, package)


def _run(*command: str) -> None:
    print("+", shlex.join(command), file=sys.stderr, flush=True)
    subprocess.run(command, stdout=sys.stderr, check=False)


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout
