"""The `duly` command, and how a plug-in adds to it."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import click

from duly.cli import audit, completion, inbox, output, runs
from duly.errors import DulyError, PluginError, suggest
from duly.plugins import ExtensionPoint


@dataclass(frozen=True)
class HelpSection:
    """Commands under a title in `duly --help`. Several plug-ins may add to one title."""

    title: str
    commands: Sequence[click.Command]
    order: int = 100
    """Lower comes first, among titles and within one. duly's own are from 10 to 79."""


COMMANDS = ExtensionPoint[click.Command | HelpSection](
    "commands", "COMMANDS", (click.Command, HelpSection)
)
"""A plug-in's click commands. One that is in no `HelpSection` is listed under "Plug-ins".

    @click.command()
    def hello() -> None:
        click.echo(f"Hello from {deployment().workspace.root}")

    COMMANDS = [hello]

`duly.cli.options` has `deployment()` and the shared options, and `duly.cli.output` prints tables
and JSON. A `DulyError` is shown as one line. `duly --help` imports every `commands.py`, so import
anything slow inside the command.
"""

APP = "DULY_APP"
"""An adopted Celery app, as for `duly -A`."""
_AS_JSON = "duly.as_json"
_CORE = [
    HelpSection("Start", [completion.completion], 19),
    HelpSection("Runs", [runs.list_runs, runs.show, runs.logs, runs.cancel], 41),
    HelpSection("Runs", [runs.emit, runs.drain], 43),
    HelpSection("Upkeep", [runs.forget], 73),
    HelpSection("People", [inbox.inbox, inbox.approve, inbox.reject], 60),
    HelpSection("People", [audit.audit], 68),
]


def _sections() -> list[HelpSection]:
    sections, names = list(_CORE), set(_by_name(_CORE))
    for item in COMMANDS.items:
        sections.append(item if isinstance(item, HelpSection) else HelpSection("Plug-ins", [item]))
        for name in (str(command.name) for command in sections[-1].commands):
            if name in names:
                raise PluginError(
                    f"The plug-in {COMMANDS.package_of(item)!r} adds the command {name!r}, which "
                    "exists already. Rename it."
                )
            names.add(name)
    return sections


def _by_name(sections: list[HelpSection]) -> dict[str, click.Command]:
    return {str(x.name): x for section in sections for x in section.commands}


class _Duly(click.Group):
    """It holds the core's commands, and loads the plug-ins' only for a name that is not one."""

    def main(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().main(*args, **kwargs)
        except DulyError as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(error.exit_code)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        ctx.meta[_AS_JSON] = "--json" in args  # here, as the command may refuse its arguments
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except (DulyError, click.UsageError) as error:
            if ctx.meta.get(_AS_JSON):
                output.print_problem(error)
            raise
        except BrokenPipeError:  # as in `duly runs | head`, where click would exit with 1
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_by_name(_sections()))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command = self.commands.get(cmd_name) or _by_name(_sections()).get(cmd_name)
        if not command and not ctx.resilient_parsing and not cmd_name.startswith("-"):
            ctx.fail(f"No such command {cmd_name!r}.{suggest(cmd_name, self.list_commands(ctx))}")
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows: dict[str, list[tuple[str, str]]] = {}
        for section in sorted(_sections(), key=lambda section: section.order):
            for command in section.commands:
                if not command.hidden:
                    row = (str(command.name), command.get_short_help_str(68))
                    rows.setdefault(section.title, []).append(row)
        for title, listed in rows.items():
            with formatter.section(title):
                formatter.write_dl(listed)


@click.group(
    cls=_Duly, commands=_by_name(_CORE), context_settings={"help_option_names": ["-h", "--help"]}
)
@click.option("-A", "--app", envvar=APP, help="An adopted Celery app, as for `celery -A`.")
@click.version_option(package_name="duly")
def main(app: str | None) -> None:
    """Durable, scheduled workflows.

    Exit status: 0 for success, 1 for failure, 2 for wrong usage or configuration.
    """
