"""Commands for moving jobs from and to other schedulers, and duly itself into a service."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from duly.cli import output
from duly.cli.options import Seconds, deployment, json_option
from duly.cli.start import up

if TYPE_CHECKING:
    from duly.operations.schedule.importing import Report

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
def import_jobs(file: str, as_json: bool, **options: Any) -> None:
    """Take over the jobs of a crontab or of OpenClaw, paused.

    FILE is a crontab, OpenClaw's jobs.json or openclaw.sqlite, or - for standard input:

    \b
      crontab -l | duly import -
      openclaw cron list --all --json | duly import -
    """
    from duly.operations.schedule.importing import import_jobs

    if file == "-" and sys.stdin.isatty():
        raise click.UsageError("Give a FILE, or pipe one in, as in `crontab -l | duly import -`.")
    report = import_jobs(deployment(), file, **options)
    if as_json:
        output.print_json(report)
    else:
        click.echo(output.plain("\n".join(_told(report, options["dry_run"]))))
    if report.jobs and all(job.outcome == "not imported" for job in report.jobs):
        raise click.exceptions.Exit(1)


def _told(report: Report, dry_run: bool) -> Iterator[str]:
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
def export(names: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Print lines by which cron or OpenClaw starts the jobs."""
    from duly.operations.schedule.exporting import export

    result = export(deployment(), names, **options)
    output.print_json(result) if as_json else click.echo(result.text())
    left_out = [f"Left out {job.name!r}: {job.reason}." for job in result.jobs if job.reason]
    for note in [*left_out, *result.notes]:
        output.note(note)
    if left_out and (names or len(left_out) == len(result.jobs)):
        raise click.exceptions.Exit(1)


@click.command()
@click.argument("up_options", metavar="[-- OPTIONS OF UP]", nargs=-1)
@click.option(
    "--format",
    "manager",
    type=click.Choice(["systemd", "launchd"]),
    default="launchd" if sys.platform == "darwin" else "systemd",
    show_default=True,
)
@click.option(
    "--system/--user",
    default=os.getuid() == 0,
    help="Under the system's manager, as for root by default, or under your own.",
)
@click.option(
    "--stop-timeout",
    "patience",
    type=Seconds(),
    default="16m",
    show_default=True,
    help="How long running steps have to finish.",
)
@click.option(
    "-o",
    "--output",
    "file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where to write it, or - to print it. By default, in .duly.",
)
@json_option
def service(up_options: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Write the systemd or launchd unit for `duly up`."""
    from duly.operations.processes.service import write_service

    up.make_context("duly up", list(up_options))  # a wrong option must not wait for the first start
    printed = options["file"] == Path("-")
    options["file"] = None if printed else options["file"]
    written = write_service(deployment(), options=up_options, **options)
    if as_json or printed:
        output.print_json(written) if as_json else click.echo(written.text, nl=False)
        return
    click.echo("\n  ".join([f"Wrote {written.file}. To turn it on:", *written.enable]))
    click.echo("\n  ".join(["To turn it off again:", *written.disable]))
    for note in written.notes:
        output.note(note)


COMMANDS = [import_jobs, export, service]
