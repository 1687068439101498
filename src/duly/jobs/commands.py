"""Commands for jobs. `resume` is in importers/, since it checks the originals of imported jobs."""

import time
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from duly.cli import HelpSection, completion, output
from duly.cli.options import Json, Moment, Seconds, deployment, json_option, without_gc
from duly.errors import DulyError

if TYPE_CHECKING:
    from duly.operations.deployment import Deployment


@click.command()
@click.argument("name")
@click.option("--schedule", help='"0 6 * * *", "15m" or "2027-03-01T09:00".')
@click.option("--cron", hidden=True)
@click.option("--every", hidden=True)
@click.option("--at", hidden=True)
@click.option("--after", help="Run when this other job succeeds, with its output.")
@click.option("--on", help="Run for each event of this hook, with its payload.")
@click.option("--tz", help="An IANA zone. By default the workspace's.")
@click.option("--task", "--prompt", "prompt", help="The work, as a prompt for a model.")
@click.option("--model", help="A tier, or provider/model.")
@click.option("--command", help="The work, as a shell line.")
@click.option("--flow", help="The work, as a flow's name.")
@click.option("--input", type=Json(), help="The flow's arguments.")
@click.option("--when", help="A shell line that exits 1, silently, when there is no work.")
@click.option(
    "--verify", help="A shell line that gets the output, and fails the run unless it exits 0."
)
@click.option("--deliver", help="The channel that gets its output.")
@click.option("--urgent", is_flag=True, default=None, help="Pass any backlog, and quiet hours.")
@click.option("--approve", is_flag=True, default=None, help="Deliver only what you have approved.")
@click.option("--timeout", type=Seconds(), help="For each attempt: 300, 5m, 2h. By default 15m.")
@click.option("--on-failure", help="next (the default), retry, review, or a policy of your own.")
@click.option("--overlap", help="skip (the default), queue, replace or allow.")
@click.option("--catch-up", help="latest (the default), all or none.")
@click.option("--exact", is_flag=True, default=None, help="Never stagger it.")
@click.option(
    "--stagger", is_flag=True, help="Take the next free five minutes, if these are taken."
)
@click.option("--file", default="jobs.toml", show_default=True, help="Which file under beat/.")
@json_option
def add(
    name: str, schedule: str | None, stagger: bool, file: str, as_json: bool, **options: Any
) -> None:
    """Write a new job to beat/."""
    from duly.config.durations import in_words
    from duly.jobs import scheduling

    if options["timeout"] is not None:
        options["timeout"] = in_words(options["timeout"])
    order = [
        parameter.name for parameter in add.params if options.get(parameter.name or "") is not None
    ]
    table = scheduling.read_schedule(schedule) if schedule else {}
    here = deployment()
    added = scheduling.add(
        here, name, table | {k: options[k] for k in order if k}, file, move=stagger
    )
    note_refusal(here)
    if as_json:
        return output.print_json(added)
    if added.next_run_at:
        click.echo(
            f"Job '{name}' scheduled at {added.schedule}. Next run: {added.next_run_at.isoformat()}."
        )
    else:
        click.echo(f"Job '{name}' added. It runs {added.schedule or 'on demand'}.")
    if added.needs:
        output.note(f"It stays off until .env or the environment has {', '.join(added.needs)}.")
    if added.held:
        click.echo(f"It runs on time, but {added.held}. With --urgent they are not.")
    if added.shares_with:
        names = ", ".join(added.shares_with[:5]) + ", ..." * (len(added.shares_with) > 5)
        advice = f"The next free one is {added.free}; adding it with --stagger takes that."
        click.echo(
            f"It shares a five-minute slot with {names}. {advice if added.free else 'None is free.'}"
        )
    return None


_NOT_KEYS = ("name", "stagger", "file", "as_json")


@click.command(params=[x for x in add.params if x.name not in _NOT_KEYS])
@click.argument("name", shell_complete=completion.names)
@click.argument("settings", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--unset", metavar="KEY", multiple=True, help="Remove a key.")
@json_option
def edit(
    name: str, settings: tuple[str, ...], unset: tuple[str, ...], as_json: bool, **options: Any
) -> None:
    """Change a job's keys, and keep its file's comments.

    A new trigger replaces the old one. If the change would add a fault, nothing is written. Give
    any key as KEY=VALUE, or use the options of `add`:

    \b
      duly edit news cron="0 7 * * *" budget.day=2 --unset timeout
    """
    from duly.config.durations import in_words
    from duly.jobs import changes

    given = {key: value for key, value in options.items() if value is not None}
    given |= {"timeout": in_words(given["timeout"])} if "timeout" in given else {}
    edited = changes.edit(here := deployment(), name, settings, given, unset)
    note_refusal(here)
    if as_json:
        return output.print_json(edited)
    upcoming = f" Next run: {edited.next_run_at.isoformat()}." if edited.next_run_at else ""
    click.echo(f"Job '{name}' changed in {edited.file}.{upcoming}")
    if edited.needs:
        output.note(f"It stays off until .env or the environment has {', '.join(edited.needs)}.")
    return None


@click.command()
@click.argument("name", shell_complete=completion.names)
@json_option
def remove(name: str, as_json: bool) -> None:
    """Take a job out of its file. Its history stays."""
    from duly.jobs import scheduling

    file = scheduling.remove(here := deployment(), name)
    note_refusal(here)
    output.print_json(scheduling.Removed(name, file)) if as_json else click.echo(
        f"Job '{name}' removed from {file}."
    )


@click.command()
@click.argument("old", shell_complete=completion.names)
@click.argument("new")
@json_option
def rename(old: str, new: str, as_json: bool) -> None:
    """Rename a job, with its history and every reference.

    It keeps its pause, spend, state and open runs, and everything may stay up. Runs keep their ids,
    and reports their paths. If this is interrupted, run it again. To rename a flow that has a
    schedule, edit its code first.
    """
    from duly.jobs import renaming

    renamed = renaming.rename(deployment(), old, new)
    if as_json:
        return output.print_json(renamed)
    files = f" Changed: {', '.join(renamed.files)}." * bool(renamed.files)
    click.echo(f"Job '{old}' is now '{new}'.{files}")
    if renamed.mentions:
        output.note(f"'{old}' is still written at {'; '.join(renamed.mentions[:10])}.")
    return None


@click.command()
@click.argument(
    "names", metavar="NAME...", nargs=-1, required=True, shell_complete=completion.names
)
@json_option
def pause(names: tuple[str, ...], as_json: bool) -> None:
    """Skip a job's slots until it is resumed.

    Slots that are queued are skipped too, and none is caught up afterwards.
    """
    from duly.jobs import scheduling

    scheduling.pause(deployment(), names)
    print_changed(names, "paused", as_json)


def note_refusal(here: "Deployment") -> None:
    """Say so if the files, as a command has just left them, are not in force."""
    from duly.config.snapshot import REFUSED

    if refused := here.engine.read_config().refused:
        output.note("\n".join([*(f"Error: {fault}" for fault in refused.values()), REFUSED]))


def print_changed(names: Sequence[str], done: str, as_json: bool) -> None:
    if as_json:
        output.print_json({done: list(names)})
    else:
        click.echo(
            "\n".join(f"Job '{name}' {done}." for name in names) or f"No job was left to be {done}."
        )


@click.command("list")
@json_option
@without_gc()
def list_jobs(as_json: bool) -> None:
    """Say what runs when, and how it last went. What needs attention comes first."""
    from duly.config.snapshot import REFUSED
    from duly.jobs import listing, overview
    from duly.jobs.current import job_registry

    here = deployment()
    views = overview.overview(here)
    if as_json:
        output.print_json(views)
    elif views:
        click.echo("\n".join(listing.lines(overview.attention_first(views), output.width())))
    elif not job_registry(here).problems:
        click.echo("No jobs or flows yet. `duly add` writes a job, and flows go in flows/.")
    for problem in job_registry(here).problems:
        output.note(f"Error: {problem}")
    if job_registry(here).config.refused:
        output.note(REFUSED)
    raise click.exceptions.Exit(2 if job_registry(here).problems else 0)


@click.command("next")
@click.argument("name", shell_complete=completion.names)
@click.option(
    "--after", type=Moment(), help="By default now. Without an offset, in the job's zone."
)
@click.option("--count", type=click.IntRange(1, 1_000_000), default=5, show_default=True)
@json_option
@without_gc()
def next_slots(name: str, after: datetime | None, count: int, as_json: bool) -> None:
    """List a job's coming slots."""
    from duly.jobs import overview
    from duly.jobs.current import job_registry

    job = job_registry(deployment()).get(name)
    slots = [slot.isoformat() for slot in overview.upcoming(job, after or time.time(), count)]
    output.print_json(slots) if as_json else click.echo(
        "\n".join(slots) or f"None. {job.policy.in_words()}."
    )


@click.command()
@click.argument("name", shell_complete=completion.names)
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True)
@json_option
@without_gc()
def why(name: str, limit: int, as_json: bool) -> None:
    """Account for a job's latest slots: ran, skipped, missed or waiting."""
    from duly.jobs import overview

    here = deployment()
    slots = overview.why(here, name, limit)
    if as_json:
        return output.print_json(slots)
    [view] = overview.overview(here, only=name)
    upcoming = f"Next run: {output.time_text(view.next_run_at)}." if view.next_run_at else ""
    click.echo(f"{name}: {view.schedule}. {'Paused.' if view.paused else upcoming}")
    if view.trouble:
        state, since = output.state_text(view.trouble.state), output.time_text(view.trouble.since)
        click.echo(f"{state} since {since}: {output.plain(str(view.trouble))}")
    if view.last_done_at:
        click.echo(
            f"It last did its work, or found none, at {output.time_text(view.last_done_at)}."
        )
    for note in view.notes:
        click.echo(f"Note: {note}.")
    if not slots:
        return click.echo(
            "It has had no slot or run yet. Slots count from when a scheduler first sees a job."
        )
    rows = (
        (
            output.time_text(slot.slot),
            output.state_text(slot.state),
            f"{slot.slots:,} slots, to {output.time_text(slot.last_slot)}: " * (slot.slots > 1)
            + output.one_line(slot.why, 200),
        )
        for slot in slots
    )
    return output.print_table((f"SLOT ({time.strftime('%Z')})", "OUTCOME", "WHY"), rows)


@click.command()
@click.argument("name", shell_complete=completion.names)
@click.option("--from", "--start", "start", type=Moment(), required=True, help="The range's start.")
@click.option(
    "--to",
    "--end",
    "end",
    type=Moment(time_of_day="23:59:59"),
    help="Its end, included. By default now.",
)
@json_option
def backfill(name: str, start: datetime, end: datetime | None, as_json: bool) -> None:
    """Run each past slot in a range that has not run.

    They run in turn, up to 10,000. Times without an offset are in the job's zone, and a date alone
    means that whole day.
    """
    from duly.jobs import scheduling

    started = scheduling.backfill(deployment(), name, start, end)
    output.print_json(started) if as_json else click.echo(
        "\n".join(started) or "No slot in that range is left to run."
    )


@click.command()
@click.argument("run")
@json_option
def report(run: str, as_json: bool) -> None:
    """Print a run's report, from the ledger.

    RUN is an id, the start of one, or a name for its latest run. A name passes over samples, shadow
    runs and trials, if it has a real run.
    """
    from duly.jobs import reports

    ledger = deployment().ledger
    record = reports.find_run(ledger, run)
    if not (found := reports.of(ledger, record["id"])):
        raise DulyError(f"Run {record['id']} ({record['state']}) has no report.")
    output.print_json(found) if as_json else click.echo(output.plain(found.text).rstrip("\n"))


COMMANDS = [
    HelpSection("Jobs", [add, edit, remove, rename, pause], 20),
    HelpSection("Jobs", [list_jobs, next_slots, why, backfill], 22),
    HelpSection("Runs", [report], 44),
]
