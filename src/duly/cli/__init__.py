"""The `duly` command. Each command imports what it needs, so that the others start quickly."""

import gc
import os
import sys
from typing import Any

import click

from duly.cli import (
    backups,
    completion,
    costs,
    dashboard,
    events,
    jobs,
    moving,
    people,
    runs,
    simulate,
    stages,
    start,
)
from duly.errors import DulyError, suggest

_SECTIONS: dict[str, list[click.Command]] = {
    "Start": [*start.COMMANDS, dashboard.dashboard, completion.completion],
    "Jobs": [*jobs.COMMANDS, simulate.simulate],
    "Moving": moving.COMMANDS,
    "Runs": [*runs.COMMANDS, stages.report],
    "Events": events.COMMANDS,
    "People": people.COMMANDS,
    "Upkeep": [costs.costs, stages.clean, *backups.COMMANDS],
}
_BRIEF = {"list", "runs", "show", "costs", "why", "next", "status", "inbox"}  # they print and end


class _Duly(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DulyError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(error.exit_code)
        except BrokenPipeError:  # as in `duly runs | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands and not ctx.resilient_parsing and cmd_name[:1] != "-":
            ctx.fail(f"No such command {cmd_name!r}.{suggest(cmd_name, self.commands)}")
        return super().get_command(ctx, cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(str(c.name), c.get_short_help_str(68)) for c in commands])


@click.group(
    cls=_Duly,
    commands=[command for commands in _SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.option("-A", "--app", envvar="DULY_APP", help="An adopted Celery app, as for `celery -A`.")
@click.version_option(package_name="duly")
def main(app: str | None) -> None:
    """Durable, scheduled workflows.

    Exit status: 0 for success, 1 for failure, 2 for wrong usage or configuration.
    """
    context = click.get_current_context()
    if context.invoked_subcommand in _BRIEF:
        # Looking for cycles among imported modules, as they load and at exit, takes a quarter of the time.
        gc.disable()
        context.call_on_close(gc.enable)
        context.call_on_close(gc.freeze)
