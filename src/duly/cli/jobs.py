"""Commands for jobs."""

import time
from datetime import datetime
from typing import Any

import click

from duly.cli import completion, output
from duly.cli.options import Json, Moment, Seconds, deployment, json_option
from duly.errors import DulyError, UsageError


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
@click.option("--urgent", is_flag=True, default=None, help="Deliver in quiet hours too.")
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
    from duly.operations.schedule import scheduling
    from duly.policies.durations import in_words

    if options["timeout"] is not None:
        options["timeout"] = in_words(options["timeout"])
    order = [
        parameter.name for parameter in add.params if options.get(parameter.name or "") is not None
    ]
    table = scheduling.read_schedule(schedule) if schedule else {}
    added = scheduling.add(
        deployment(), name, table | {k: options[k] for k in order if k}, file, move=stagger
    )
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


@click.command()
@click.argument("name", shell_complete=completion.names)
@json_option
def remove(name: str, as_json: bool) -> None:
    """Take a job out of its file. Its history stays."""
    from duly.operations.schedule import scheduling

    file = scheduling.remove(deployment(), name)
    output.print_json({"name": name, "file": file}) if as_json else click.echo(
        f"Job '{name}' removed from {file}."
    )


@click.command()
@click.argument(
    "names", metavar="NAME...", nargs=-1, required=True, shell_complete=completion.names
)
@json_option
def pause(names: tuple[str, ...], as_json: bool) -> None:
    """Skip a job's slots until it is resumed."""
    from duly.operations.schedule import scheduling

    scheduling.pause(deployment(), names)
    _tell(names, "paused", as_json)


@click.command()
@click.argument("names", metavar="[NAME]...", nargs=-1, shell_complete=completion.names)
@click.option("--imported", is_flag=True, help="Every imported job whose original was on.")
@click.option("--force", is_flag=True, help="Even if an original is still on.")
@json_option
def resume(names: tuple[str, ...], imported: bool, force: bool, as_json: bool) -> None:
    """Let paused jobs fire again, from their next slots."""
    from duly.operations.schedule import importing, scheduling

    if bool(names) == imported:
        raise UsageError("Give either jobs' names, or --imported.")
    here = deployment()
    jobs = importing.awaiting_resume(here) if imported else list(map(here.catalogue.get, names))
    for name, why in importing.held_back(here).items() if imported else ():
        output.note(output.plain(f"Job '{name}' stays paused: {why}"))
    originals = importing.originals(
        [job for job in jobs if job.policy.imported and job.policy.paused]
    )
    for original in originals:
        if original.still_on is not False:
            state = (
                "is still on"
                if original.still_on
                else "cannot be seen from here, so make sure it is off"
            )
            output.note(
                output.plain(
                    f"The original of '{original.job}' {state}. {original.how_to_turn_off}"
                )
            )
    if not force and any(original.still_on for original in originals):
        raise DulyError(
            "Nothing was resumed, as the jobs would fire twice. Turn the originals off first."
        )
    scheduling.resume(here, jobs)
    _tell([job.name for job in jobs], "resumed", as_json)


def _tell(names: Any, done: str, as_json: bool) -> None:
    if as_json:
        output.print_json({done: list(names)})
    else:
        click.echo(
            "\n".join(f"Job '{name}' {done}." for name in names) or f"No job was left to be {done}."
        )


@click.command("list")
@json_option
def list_jobs(as_json: bool) -> None:
    """Say what runs when, and how it last went."""
    from duly.operations.schedule import jobs

    here = deployment()
    views = jobs.overview(here)
    rows = [
        (
            view.name,
            view.schedule,
            "paused"
            if view.paused
            else "off"
            if view.needs
            else output.time_text(view.next_run_at),
            output.time_text(view.last_run.created_at if view.last_run else None),
            output.state_text(view.state or ""),
            "; ".join(view.notes),
        )
        for view in views
    ]
    if as_json:
        output.print_json(views)
    elif rows:
        zone = time.strftime("%Z")
        output.print_table(
            ("NAME", "SCHEDULE", f"NEXT RUN ({zone})", "LAST RUN", "OUTCOME", ""), rows
        )
    elif not here.catalogue.problems:
        click.echo("No jobs or flows yet. `duly add` writes a job, and flows go in flows/.")
    for problem in here.catalogue.problems:
        output.note(f"Error: {problem}")
    raise click.exceptions.Exit(2 if here.catalogue.problems else 0)


@click.command("next")
@click.argument("name", shell_complete=completion.names)
@click.option(
    "--after", type=Moment(), help="By default now. Without an offset, in the job's zone."
)
@click.option("--count", type=click.IntRange(1, 1_000_000), default=5, show_default=True)
@json_option
def next_slots(name: str, after: datetime | None, count: int, as_json: bool) -> None:
    """List a job's coming slots."""
    from duly.operations.schedule import jobs

    job = deployment().catalogue.get(name)
    slots = [slot.isoformat() for slot in jobs.upcoming(job, after or time.time(), count)]
    output.print_json(slots) if as_json else click.echo(
        "\n".join(slots) or f"None. {job.policy.in_words()}."
    )


@click.command()
@click.argument("name", shell_complete=completion.names)
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True)
@json_option
def why(name: str, limit: int, as_json: bool) -> None:
    """Account for a job's latest slots: ran, skipped, missed or waiting."""
    from duly.operations.schedule import jobs

    here = deployment()
    slots = jobs.why(here, name, limit)
    if as_json:
        return output.print_json(slots)
    [view] = jobs.overview(here, only=name)
    upcoming = f"Next run: {output.time_text(view.next_run_at)}." if view.next_run_at else ""
    click.echo(f"{name}: {view.schedule}. {'Paused.' if view.paused else upcoming}")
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

    Times without an offset are in the job's zone.
    """
    from duly.operations.schedule import scheduling

    started = scheduling.backfill(deployment(), name, start, end)
    output.print_json(started) if as_json else click.echo(
        "\n".join(started) or "No slot in that range is left to run."
    )


COMMANDS = [add, remove, pause, resume, list_jobs, next_slots, why, backfill]
