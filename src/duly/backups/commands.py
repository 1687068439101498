"""Commands that copy the ledger and the history, bring them back, and move them."""

from pathlib import Path

import click

from duly.cli import HelpSection, output
from duly.cli.options import deployment, json_option


@click.command()
@click.argument("file", required=False, type=click.Path())
@json_option
def backup(file: str | None, as_json: bool) -> None:
    """Copy the ledger, history and reports to one file.

    FILE may be a folder, which is made if need be. By default it is .duly/backups. The file has
    runs' inputs and outputs, so only its owner can read it. It restores into SQLite or Postgres,
    whichever it was taken from.
    """
    from duly.backups.backup import backup

    here = deployment()
    made = backup(here, file or here.workspace.private("backups"))
    output.print_json(made) if as_json else click.echo(made.file)


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--replace", is_flag=True, help="Discard the runs that the ledger has now.")
@json_option
def restore(file: Path, replace: bool, as_json: bool) -> None:
    """Go back to a backup, holding schedules and effects.

    Stop workers, schedulers and the web process first. Nothing is changed until the whole file has
    been read. Everyone is signed out of the dashboard. A run that history has as forgotten stays so,
    unless the backup has it unfinished, but the backup can bring back its report file.

    If the ledger was lost, an OAuth login whose token has rotated since must be given again. Budgets
    still hold on a host that has its .duly/spend.
    """
    from duly.backups.restore import restore

    done = restore(deployment(), file, replace=replace)
    if as_json:
        return output.print_json(done)
    click.echo(f"Restored the ledger as of {output.time_text(done.taken_at)}.")
    click.echo(f"Runs in Redis: {done.runs:,}. Runs in history: {done.saved:,}.")
    click.echo("Whatever was done since then is not known, and may be done again:")
    for name, count in done.unfinished.items():
        click.echo(f"  {name}: the remaining steps of its unfinished runs ({count:,})")
    for name, slot in done.due.items():
        click.echo(f"  {name}: its slots from {output.time_text(slot)}, as its catch_up says")
    click.echo("  any id, event or effect that was first used since, if it comes again")
    return click.echo(
        "Those runs, all schedules and all effects are held. `duly cancel` the runs and "
        f"`duly pause` the jobs that must not repeat, then: duly approve {done.item}"
    )


@click.command()
@click.option("--redis", "redis_url", metavar="URL", help="The server that takes the ledger.")
@click.option(
    "--history", "history_url", metavar="URL", help="The Postgres that takes the history."
)
@click.option("--replace", is_flag=True, help="Discard the runs that the new Redis has now.")
@json_option
def move(redis_url: str | None, history_url: str | None, replace: bool, as_json: bool) -> None:
    """Move to a Redis and a Postgres that hosts can share.

    Stop duly first. Either option works alone, and the new Redis must be no older than the present one.
    The old data stays: delete .duly/data and .duly/history.sqlite once `duly runs` shows your runs.
    """
    from duly.backups.moving import move

    if not (redis_url or history_url):
        raise click.UsageError("Give --redis, --history or both.")
    moved = move(deployment(), redis_url, history_url, replace=replace)
    for name in moved.overridden:
        output.note(f"The environment sets {name}, and wins over .env. Change it there too.")
    if as_json:
        return output.print_json(moved)
    return click.echo(
        f"The ledger is at {moved.ledger}, and the history at {moved.history}.\n"
        "Give every host the settings that .env now has, and start duly again."
    )


COMMANDS = [HelpSection("Upkeep", [backup, restore, move], 72)]
