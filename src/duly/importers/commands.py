"""Commands for moving jobs from and to other schedulers."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

import click

from duly.cli import HelpSection, completion, output
from duly.cli.options import deployment, json_option
from duly.errors import DulyError, UsageError
from duly.jobs.commands import note_refusal, print_changed

if TYPE_CHECKING:
    from duly.importers.importing import Report
    from duly.importers.sources import Format

_UNSEEN = "cannot be seen from here, so make sure it is off"
_tz = click.option("--tz", help="The zone of the other scheduler's host. By default, this host's.")


@click.command("import")
@click.argument("file", default="-")
@click.option(
    "--format",
    type=click.Choice(["crontab", "system-crontab", "openclaw"]),
    help="What FILE is, if duly cannot tell.",
)
@click.option("--user", help="Whose crontab it is. By default, yours.")
@_tz
@click.option("--dry-run", is_flag=True, help="Report, and write nothing.")
@json_option
def import_jobs(
    file: str, format: Format | None, user: str | None, tz: str | None, dry_run: bool, as_json: bool
) -> None:
    """Take over the jobs of a crontab or of OpenClaw, paused.

    FILE is a crontab, OpenClaw's jobs.json or openclaw.sqlite, or - for standard input:

    \b
      crontab -l | duly import -
      openclaw cron list --all --json | duly import -
    """
    from duly.importers.importing import import_jobs

    if file == "-" and sys.stdin.isatty():
        raise click.UsageError("Give a FILE, or pipe one in, as in `crontab -l | duly import -`.")
    report = import_jobs(deployment(), file, format=format, user=user, tz=tz, dry_run=dry_run)
    if as_json:
        output.print_json(report)
    else:
        click.echo(output.plain("\n".join(_report_lines(report, dry_run))))
    if report.jobs and all(job.outcome == "not imported" for job in report.jobs):
        raise click.exceptions.Exit(1)


def _report_lines(report: Report, dry_run: bool) -> Iterator[str]:
    for job in report.jobs:
        if job.reason:
            yield f"NOT IMPORTED: {job.original}: {job.reason.rstrip('.')}."
        elif job.schedule:
            yield f"{job.name}: {job.schedule}; from {job.original}"
        else:
            yield f"{job.name}: already imported from {job.original}"
        yield from (f"    {note}" for note in job.notes)
    counts = Counter(job.outcome for job in report.jobs)
    outcomes = ", ".join(f"{number:,} {outcome}" for outcome, number in counts.most_common())
    yield from ["", *report.notes, f"{outcomes}."] if counts else ["There are no jobs in it."]
    if dry_run:
        yield "This was a dry run, so nothing was written."
    elif counts["imported"]:
        yield f"The new jobs are in {report.file}, paused. Next: duly resume --imported"


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option(
    "--format", type=click.Choice(["crontab", "openclaw"]), default="crontab", show_default=True
)
@_tz
@json_option
def export(
    names: tuple[str, ...], format: Literal["crontab", "openclaw"], tz: str | None, as_json: bool
) -> None:
    """Print lines by which cron or OpenClaw starts the jobs."""
    from duly.importers.exporting import export

    result = export(deployment(), names, format, tz)
    output.print_json(result) if as_json else click.echo(result.text())
    left_out = [f"Left out {job.name!r}: {job.reason}." for job in result.jobs if job.reason]
    for note in [*left_out, *result.notes]:
        output.note(note)
    if left_out and (names or len(left_out) == len(result.jobs)):
        raise click.exceptions.Exit(1)


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1, shell_complete=completion.names)
@click.option("--imported", is_flag=True, help="Every imported job whose original was on.")
@click.option("--force", is_flag=True, help="Even if an original is still on.")
@json_option
def resume(names: tuple[str, ...], imported: bool, force: bool, as_json: bool) -> None:
    """Let paused jobs fire again, from their next slots."""
    from duly.importers import importing
    from duly.importers.originals import originals
    from duly.jobs import scheduling
    from duly.jobs.current import job_registry

    if bool(names) == imported:
        raise UsageError("Give either jobs' names, or --imported.")
    here = deployment()
    jobs = importing.awaiting_resume(here) if imported else list(map(job_registry(here).get, names))
    for name, why in importing.held_back(here).items() if imported else ():
        output.note(output.plain(f"Job '{name}' stays paused: {why}"))
    found = originals(job for job in jobs if job.policy.paused)
    for name, (still_on, how_to_turn_off) in found.items():
        if still_on is not False:
            state = "is still on" if still_on else _UNSEEN
            output.note(output.plain(f"The original of '{name}' {state}. {how_to_turn_off}"))
    if not force and any(original.still_on for original in found.values()):
        raise DulyError(
            "Nothing was resumed, as the jobs would fire twice. Turn the originals off first."
        )
    scheduling.resume(here, jobs)
    note_refusal(here)
    print_changed([job.name for job in jobs], "resumed", as_json)


COMMANDS = [HelpSection("Jobs", [resume], 21), HelpSection("Moving", [import_jobs, export], 30)]
