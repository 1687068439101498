"""Commands for moving jobs from and to other schedulers."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import click

from duly.cli import HelpSection, completion, output
from duly.cli.options import deployment, json_option
from duly.errors import DulyError, UsageError
from duly.jobs.commands import note_refusal, print_changed
from duly.operations.formatting import dollars

if TYPE_CHECKING:
    from duly.importers.importing import Report
    from duly.importers.plan import JobReport

_UNSEEN = "cannot be seen from here, so make sure it is off"
_tz = click.option("--tz", help="The zone of the other scheduler's host. By default, this host's.")


@click.command("import")
@click.argument("file", default="-")
@click.option(
    "--format",
    type=click.Choice(["crontab", "system-crontab", "openclaw", "hermes", "nanobot"]),
    help="What FILE is, if duly cannot tell.",
)
@click.option("--user", help="Whose crontab it is. By default, yours.")
@_tz
@click.option(
    "--runner",
    type=click.Choice(["duly", "openclaw"]),
    default="duly",
    show_default=True,
    help="What runs the prompts of OpenClaw's jobs.",
)
@click.option("--dry-run", is_flag=True, help="Report, and write nothing.")
@json_option
def import_jobs(file: str, dry_run: bool, as_json: bool, **options: Any) -> None:
    """Take over the jobs of cron, OpenClaw, Hermes Agent or nanobot, paused.

    FILE is a crontab, a runner's folder, its cron/jobs.json or openclaw.sqlite, or - for stdin:

    \b
      crontab -l | duly import -
      duly import ~/.hermes
      openclaw cron list --all --json | duly import -

    The source is only read, and a second import adds no copy. Exits 1 if every job was left out,
    and 2 if the source cannot be read.
    """
    from duly.importers.importing import import_jobs

    if file == "-" and sys.stdin.isatty():
        raise click.UsageError("Give a FILE, or pipe one in, as in `crontab -l | duly import -`.")
    report = import_jobs(deployment(), file, dry_run=dry_run, **options)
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
    if counts:
        yield from ["", *report.notes, *_readiness_lines(report.jobs), f"{outcomes}."]
    else:
        yield "There are no jobs in it."
    if dry_run:
        yield "This was a dry run, so nothing was written."
    elif counts["imported"]:
        yield f"The new jobs are in {report.file}, paused. Next: duly resume --imported"


def _readiness_lines(reports: list[JobReport]) -> Iterator[str]:
    from duly.importers.readiness import CALLS_WITH_TOOLS

    jobs = [job for job in reports if job.name]
    yield from ["", "What each job still needs, and what a month of it costs:"] if jobs else ()
    for job in jobs:
        cost = "cost unknown" if job.month_usd is None else f"about {dollars(job.month_usd)}"
        cost += (
            ""
            if job.runs_a_month is None
            else f" for {job.runs_a_month:,} run{'s' * (job.runs_a_month != 1)}"
        )
        cost = "no model" if job.runs_a_month is None and job.month_usd == 0 else cost
        needs = f"needs {'; '.join(job.needs)}" if job.needs else "ready"
        yield f"  {job.name} ({cost}): {needs}"
    if paid := [job for job in jobs if job.runs_a_month is not None]:
        unknown = sum(job.month_usd is None for job in paid)
        total = dollars(sum(job.month_usd or 0 for job in paid))
        yield (
            f"In all about {total} a month{f', and {unknown:,} with no price' * bool(unknown)}. "
            f"That guesses {CALLS_WITH_TOOLS} calls a run for a job with tools; `duly costs` will "
            "have the facts. Variables go in .env."
        )
    yield ""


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
    """Print lines by which cron or OpenClaw starts the jobs.

    Each calls `duly run NAME --slot latest --follow`, which runs a slot once however often it is
    called, and even if the job is paused. A crontab line prints only on failure. A schedule that
    five cron fields cannot say gets the nearest times that miss no slot, and a comment. Jobs that
    fire more than once a minute are left out.
    """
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
    """Let paused jobs fire again, from their next slots.

    An imported job is refused while its original is still on. duly looks in the imported file,
    in `crontab -l` and in OpenClaw's database, and only on this host.
    """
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
    for job in (job for job in jobs if job.lacks):
        output.note(f"Job '{job.name}' stays off until .env has {', '.join(job.lacks)}.")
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
