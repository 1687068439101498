"""The command that suspends quiet hours."""

import click

from duly.cli import HelpSection, output
from duly.cli.options import Seconds, deployment, json_option


@click.command()
@click.option(
    "--for",
    "length",
    type=Seconds(needs_unit=True),
    default="2h",
    show_default=True,
    help="0 ends it.",
)
@json_option
def awake(length: float, as_json: bool) -> None:
    """Release held messages, and suspend quiet hours for a while."""
    from duly.delivery import progress
    from duly.operations import status

    ledger = deployment().ledger
    done = progress.awake(ledger, length)
    if as_json:
        return output.print_json(done)
    if not length:
        return click.echo("Quiet hours apply again.")
    until = output.time_text(done.ends_at)
    click.echo(f"Quiet hours are suspended until {until}. Messages released: {done.released:,}.")
    if done.released and not status.workers(ledger):
        output.note("No worker is running, so nothing is sent until `duly up`.")
    return None


COMMANDS = [HelpSection("People", [awake], 61)]
