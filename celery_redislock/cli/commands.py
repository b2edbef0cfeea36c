"""`list`, `show`, `release` and `check`."""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

import click

from .. import operations
from ..operations.listing import each_in_use
from ..operations.release import DEFAULT_TIMEOUT
from ..operations.targets import declarations_of
from ..values.errors import LockError, LockUnavailable
from ..values.text import printable
from . import views

F = TypeVar("F", bound=Callable[..., Any])

_TABLE_LIMIT = 200


class _Command(click.Command):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except LockError as error:
            _print_error(error)
            ctx.exit(os.EX_UNAVAILABLE if isinstance(error, LockUnavailable) else os.EX_CONFIG)


def _arguments_option(flag: str, kind: type, example: str) -> Callable[[F], F]:
    def parse(_context: click.Context, _option: click.Parameter, text: str | None) -> Any:
        if text is None:
            return None
        with suppress(ValueError):
            if isinstance(parsed := json.loads(text), kind):
                return parsed
        raise click.BadParameter(f"give JSON such as '{example}'.")

    about = f"With a task's name: the call's, such as '{example}'."
    return click.option(flag, metavar="JSON", callback=parse, help=about)


_args_option = _arguments_option("--args", list, '[7, "eu"]')
_kwargs_option = _arguments_option("--kwargs", dict, '{"id": 7}')
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _app_with_tasks(context: Any) -> Any:
    context.app.loader.import_default_modules()
    return context.app


def _print(lines: Iterable[str]) -> None:
    click.echo("\n".join(lines))


def _print_error(error: LockError) -> None:
    click.echo(f"Error: {printable(error)}", err=True)


@click.command("list", cls=_Command)
@click.argument("pattern", default="*")
@_json_option
@click.option(
    "--limit",
    type=click.IntRange(0),
    help=f"The most locks to print; 0 is all. Default: {_TABLE_LIMIT}, or all with --json.",
)
@click.option("--watch", is_flag=True, help="Print it again and again, until Ctrl-C.")
@click.option(
    "--interval", type=click.FloatRange(0.1, 3600), default=2.0, help="Seconds. Default: 2."
)
@click.pass_obj
def list_(
    context: Any, pattern: str, as_json: bool, limit: int | None, watch: bool, interval: float
) -> None:
    """List the locks that are held or waited for.

    In PATTERN, * stands for any text, as in 'order:*'.
    """
    live = watch and not as_json and sys.stdout.isatty()

    def view() -> list[str]:
        most = limit
        if most is None and not as_json:
            most = max(1, shutil.get_terminal_size().lines - 4) if live else _TABLE_LIMIT
        names = operations.lock_names(context.app, pattern)
        chosen = names[: most or None]
        locks = each_in_use(context.app, chosen)
        if as_json:
            return [views.as_json_list(locks)]
        heading = [time.strftime("%X")] if watch else []
        return [*heading, *views.list_lines(list(locks), pattern, len(names) - len(chosen))]

    if watch:
        _watch(view, interval, redraw=live)
    else:
        _print(view())


def _watch(view: Callable[[], list[str]], interval: float, redraw: bool) -> None:
    with suppress(KeyboardInterrupt):
        while True:
            try:
                lines = view()
            except LockUnavailable as error:
                _print_error(error)
            else:
                if redraw:
                    click.clear()
                _print(lines)
            time.sleep(interval)


@click.command(cls=_Command)
@click.argument("name")
@_args_option
@_kwargs_option
@_json_option
@click.pass_obj
def show(context: Any, name: str, args: Any, kwargs: Any, as_json: bool) -> None:
    """Show a lock's holders, waiting calls and periods.

    NAME is a lock's name, or a task's.
    """
    app = _app_with_tasks(context)
    lock = operations.show_lock(app, name, args, kwargs)
    if as_json:
        return _print([views.as_json(lock)])
    _print(
        [*views.detail_lines(lock, app.timezone), *views.doubts(name, lock, declarations_of(app))]
    )


@click.command(cls=_Command)
@click.argument("name")
@_args_option
@_kwargs_option
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
@click.option("--force", is_flag=True, help="Free the key at once, while the holder still runs.")
@click.option(
    "--timeout",
    type=click.FloatRange(0),
    default=DEFAULT_TIMEOUT,
    help=f"Seconds to wait for the holder to stop. Default: {DEFAULT_TIMEOUT:g}.",
)
@click.pass_obj
def release(
    context: Any, name: str, args: Any, kwargs: Any, yes: bool, force: bool, timeout: float
) -> None:
    """Stop a lock's holder, and then let the next one in.

    NAME is a lock's name, or a task's. Parked calls keep their place.
    """
    app = _app_with_tasks(context)
    lock = operations.show_lock(app, name, args, kwargs)
    _print([*views.holder_lines(lock), *views.doubts(name, lock, declarations_of(app))])
    if not lock.holders:
        return
    if not yes:
        forced = "Free it now, so that another may run beside the holder?"
        click.confirm(forced if force else "Stop the holder and free the lock?", abort=True)
    if not force and any(holder.owner for holder in lock.holders):
        click.echo("Waiting for the holder, which learns of this at its next renewal.")
    result = operations.release_lock(app, lock, force=force, timeout=timeout)
    click.echo(views.OUTCOMES[result.outcome])
    if not result.done:
        sys.exit(1)


@click.command(cls=_Command)
@_json_option
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.pass_obj
def check(context: Any, as_json: bool, strict: bool) -> None:
    """Check that Redis is a safe place for locks."""
    findings = operations.check_locks(_app_with_tasks(context))
    _print([views.as_json_list(findings)] if as_json else views.finding_lines(findings))
    failing = ("error", "warning") if strict else ("error",)
    if any(finding.level in failing for finding in findings):
        sys.exit(1)


COMMANDS: dict[str, click.Command] = {
    "list": list_,
    "show": show,
    "release": release,
    "check": check,
}
