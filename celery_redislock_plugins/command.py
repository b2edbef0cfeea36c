"""`celery locks`."""

from typing import Any

import click
from celery.bin.base import handle_preload_options


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_commands())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _commands().get(cmd_name)


def _commands() -> dict[str, click.Command]:
    from celery_redislock.cli.commands import COMMANDS

    return COMMANDS


@click.group(cls=_LazyGroup)
@click.pass_context
@handle_preload_options  # type: ignore[untyped-decorator]
def locks(ctx: click.Context, **preload_options: Any) -> None:
    """List, show, release and check Redis locks."""
