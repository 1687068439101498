"""Commands that read, cancel and forget runs, and what other commands for runs share with them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import TYPE_CHECKING, TypedDict, TypeVar, Unpack

import click

from duly.cli import completion, output
from duly.cli.options import Json, PastTime, deployment, json_option, without_gc
from duly.errors import UsageError
from duly.operations.formatting import length_text

if TYPE_CHECKING:
    from duly.ledger import Ledger, RunRecord
    from duly.operations.bulk import Outcome

_STATES = ("queued", "running", "waiting", "succeeded", "skipped", "failed", "cancelled")


def _tags(_context: click.Context, _option: object, texts: tuple[str, ...]) -> object:
    if not texts:
        return ()
    from duly.operations.runs import tag

    return tuple(map(tag, texts))


name_option = click.option("--name", help="Every run of this job or flow.")
tag_option = click.option(
    "--tag",
    "tags",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_tags,
    help="Only runs with this tag.",
)
_FILTERS = [
    click.option("--state", type=click.Choice(_STATES), help="Only runs in this state."),
    click.option(
        "--since", type=PastTime(), help="Only runs created since 2h ago, 2027-03-01, ..."
    ),
    click.option("--until", type=PastTime(), help="Only runs created before such a time."),
    tag_option,
    click.option("--error", metavar="TEXT", help="Only runs whose error has this text."),
]
Function = TypeVar("Function", bound=Callable[..., object])


def filter_options(command: Function) -> Function:
    for option in reversed(_FILTERS):
        command = option(command)
    return command


class Filters(TypedDict):
    """What `name_option` and `filter_options` pass to a command."""

    name: str | None
    state: str | None
    since: float | datetime | None
    until: float | datetime | None
    tags: tuple[tuple[str, str], ...]
    error: str | None


@click.command("runs")
@click.argument("name", required=False, shell_complete=completion.names)
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True)
@filter_options
@json_option
@without_gc()
def list_runs(limit: int, as_json: bool, **filters: Unpack[Filters]) -> None:
    """List runs, newest first."""
    from duly.operations import runs

    here, wanted = deployment(), runs.Filter(**filters)
    views = runs.recent(here.ledger, wanted, limit, full=as_json)
    if as_json:
        return output.print_json(views)
    if not views:
        hint = runs.hint_for(here, wanted.name) if wanted.name else ""
        return click.echo(f"No runs match.{hint}" if wanted else "No runs yet.")
    rows = (
        (
            view.id,
            view.name,
            output.state_text(view.state),
            output.time_text(view.created_at),
            "" if view.seconds is None else length_text(view.seconds),
            output.one_line(view.error or view.reason, 70),
        )
        for view in views
    )
    return output.print_table(("RUN", "NAME", "STATE", "CREATED", "TOOK", "NOTE"), rows)


@click.command()
@click.argument("run", shell_complete=completion.names)
@click.option("--all", "everything", is_flag=True, help="List every item of a large each or group.")
@json_option
@without_gc()
def show(run: str, everything: bool, as_json: bool) -> None:
    """Draw a run, and say what it waits for.

    RUN is an id, the start of one, or a name for its latest run.
    """
    from duly.cli import drawing
    from duly.operations import runs

    view, rows = runs.show(deployment().ledger, run, most=None if everything or as_json else 12)
    output.print_json(view) if as_json else drawing.draw(view, rows)


@click.command()
@click.argument("run", required=False, shell_complete=completion.names)
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends.")
@json_option
def logs(run: str | None, follow: bool, as_json: bool) -> None:
    """Print what a run's steps logged. By default, the latest run's."""
    from duly.operations import runs

    ledger = deployment().ledger
    record = runs.find(ledger, run) if run else next(ledger.history.runs(), None)
    lines: Iterable[runs.LogLine] = (
        () if record is None else (runs.follow_log if follow else runs.log)(ledger, record)
    )
    if as_json:
        return output.print_json(list(lines))
    if record and not follow and not (lines := list(lines)):
        output.note(f"Run {record['id']} ({record['state']}) has no log lines.")
    for line in lines:
        item = line.address.rpartition("/")[2].partition(".")[2]
        step = (
            output.short_name(line.step)
            + f"[{item}]" * bool(item)
            + f"#{line.attempt}" * (line.attempt > 1)
        )
        click.echo(f"{output.time_text(line.at)} {step} {line.level}: {output.plain(line.text)}")
    return None


@click.command()
@click.argument("ids", metavar="[RUN]...", nargs=-1)
@name_option
@filter_options
@click.option("--reason", help="Recorded with the run.")
@json_option
def cancel(
    ids: tuple[str, ...], reason: str | None, as_json: bool, **wanted: Unpack[Filters]
) -> None:
    """Stop runs, with their running steps and their children."""
    from duly.operations import bulk

    ledger = deployment().ledger
    chosen = select_runs(ledger, ids, wanted, lambda record: "ended" not in record)
    apply_to_runs(
        ledger, chosen, lambda run: bulk.cancel(ledger, run, reason), "Cancelled", as_json
    )


@click.command()
@click.argument("ids", metavar="[RUN]...", nargs=-1)
@tag_option
@click.option("--dry-run", is_flag=True, help="List them, and erase nothing.")
@json_option
def forget(
    ids: tuple[str, ...], tags: tuple[tuple[str, str], ...], dry_run: bool, as_json: bool
) -> None:
    """Erase the inputs, outputs and logs of ended runs, for good.

    Their children go with them, and so do the runs that came `after` them and the alerts that quote
    them. Report files, capsules, events' payloads, inbox items and results in Celery's backend are
    erased too. Postgres frees the old rows at its next vacuum.

    A run keeps its id, name, state, times, tags and costs, and so does the audit trail. Its saved
    state, its effects' results and the events that it emitted stay, since later runs depend on them.
    A daily summary may have quoted the start of its error: forget that run of duly.alert too.
    Backups, a capsule's branch and whatever was sent elsewhere are out of reach.
    """
    from duly.operations import forgetting, runs

    if bool(ids) == bool(tags):
        raise UsageError("Give either runs' ids, or --tag.")
    ledger = (here := deployment()).ledger
    chosen = [runs.find(ledger, text) for text in ids]
    for text, run in zip(ids, chosen, strict=True):
        # Other commands take a name for its latest run, which is too vague for erasing.
        if text == run["name"] != run["id"]:
            raise UsageError(
                f"{text!r} is a name. Give a run's id, which `duly runs {text}` lists."
            )
    outcome = forgetting.forget(
        here, chosen or runs.matching(ledger, runs.Filter(tags=tags)), dry_run=dry_run
    )
    _report(ledger, outcome, "Would forget" if dry_run else "Forgot", as_json)


def select_runs(
    ledger: Ledger, ids: tuple[str, ...], wanted: Filters, fits: Callable[[RunRecord], bool]
) -> list[RunRecord]:
    """Return the runs with these ids, or else those that match the filters and `fits`."""
    from duly.operations import runs

    if bool(ids) == bool(runs.Filter(**wanted)):
        raise UsageError(
            "Give either runs' ids, or a filter such as --name, --state, --since or --tag."
        )
    if ids:
        return [runs.find(ledger, text) for text in ids]
    chosen = list(filter(fits, runs.matching(ledger, runs.Filter(**wanted))))
    output.note(f"Runs that match the filter: {len(chosen):,}.")
    return chosen


def apply_to_runs(
    ledger: Ledger,
    chosen: list[RunRecord],
    act: Callable[[RunRecord], None],
    verb: str,
    as_json: bool,
) -> None:
    """Act on each run, oldest first, print the results, and exit."""
    from duly.operations import bulk

    _report(ledger, bulk.apply(reversed(chosen), act), verb, as_json)


def _report(ledger: Ledger, outcome: Outcome, verb: str, as_json: bool) -> None:
    from duly.operations.views import summary

    done, status = outcome.done, 0
    for error in outcome.refusals:
        output.note(f"Error: {error}")
        status = error.exit_code
    if as_json:
        output.print_json(
            [summary(ledger, run, values=False) for run in ledger.history.records(done)]
        )
    elif done or not outcome.refusals:
        click.echo("\n".join(f"{verb} {run}." for run in done) or "No runs match.")
    raise click.exceptions.Exit(status)


@click.command()
@click.argument("event")
@click.argument("payload", type=Json(), required=False)
@click.option("--input", "--data", "given", type=Json(), help="The payload, as an option.")
@json_option
def emit(event: str, payload: object, given: object, as_json: bool) -> None:
    """Send an event, with a JSON payload, to runs that wait_for it."""
    from duly.operations import runs

    woken = runs.emit(deployment().ledger, event, payload if given is None else given)
    if as_json:
        output.print_json(runs.Emitted(event, woken))
    else:
        click.echo(
            f"Steps woken: {woken}."
            if woken
            else "Nothing waits for it yet; it is kept for 30 days."
        )


@click.command()
def drain() -> None:
    """Empty the ledger of an app that goes back to stock Celery."""
    from duly.celery.durable import draining

    shown = None
    for left in draining.drain(deployment().engine):
        if (text := ", ".join(f"{count:,} {why}" for why, count in left.items())) != shown:
            output.note(f"Open runs: {(shown := text)}.")
    click.echo("The ledger has no open runs.")
