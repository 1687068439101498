"""Commands for runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import click

from duly.cli import completion, costs, deliveries, drawing, output
from duly.cli.options import Json, Seconds, deployment, json_option
from duly.errors import UsageError

if TYPE_CHECKING:
    from duly.ledger import Ledger, Record
    from duly.operations.deployment import Deployment

_STATES = ("queued", "running", "waiting", "succeeded", "skipped", "failed", "cancelled")
_state = click.option("--state", type=click.Choice(_STATES), help="Only runs in this state.")
_since = click.option(
    "--since", type=Seconds(needs_unit=True), help="Only runs created in the last 2h, 7d, ..."
)
_name = click.option("--name", help="Every run of this job or flow.")
_follow = click.option(
    "-f", "--follow", is_flag=True, help="Print each step, and wait for the end."
)


@click.command()
@click.argument("name", shell_complete=completion.names)
@click.option("--input", "given", type=Json(), help="An object of arguments, one value, or @FILE.")
@click.option("--idempotency-key", "key", help="The run's id. The same key twice is one run.")
@click.option("--slot", help='Run a job\'s slot, unless it has run: "latest", or its time.')
@click.option(
    "--sample",
    type=click.IntRange(1),
    metavar="N",
    help="Try it on its first N items, deliver nothing, and project the cost.",
)
@click.option("--shadow", is_flag=True, help="Do all but send, and show what would be sent.")
@_follow
@json_option
def run(
    name: str,
    slot: str | None,
    given: Any,
    key: str | None,
    sample: int | None,
    shadow: bool,
    follow: bool,
    as_json: bool,
) -> None:
    """Start a job or a flow now."""
    from duly.operations.history import runs

    here = deployment()
    if (sample or shadow) and (slot or key):
        raise UsageError("A trial must not take a real run's id. Leave out --slot and the key.")
    if sample or shadow:
        from duly.operations.history import samples

        trial = samples.start(here, name, given, sample)
        return _report(here, trial, True, as_json, sample=bool(sample))
    if slot and (key or given is not None):
        raise UsageError(
            "A slot has its own id and the job's input. Leave out --slot, or the others."
        )
    if slot:
        from duly.operations.schedule.scheduling import run_slot

        return _report(here, run_slot(here, name, slot), follow, as_json)
    return _report(here, runs.start(here, name, given, key), follow, as_json)


def _report(
    here: Deployment, run_id: str, follow: bool, as_json: bool, *, sample: bool = False
) -> None:
    from duly.operations.history import runs, samples

    if follow:
        from duly.operations.processes.follow import follow as follow_run

        click.echo(f"run {run_id}", err=as_json)
        try:
            drawing.narrate(follow_run(here, run_id, output.note), err=as_json)
        except KeyboardInterrupt:
            output.note(
                f"\nThe run stays in the ledger, and goes on. `duly cancel {run_id}` ends it."
            )
            raise click.exceptions.Exit(130) from None
    view, _ = runs.show(here.ledger, run_id, most=None if as_json else 0, details=as_json)
    projection = samples.project(here, run_id) if sample and view.state == "succeeded" else None
    if as_json:
        output.print_json(vars(view) | {"sample": projection} if sample else view)
    elif not follow:
        click.echo(run_id)
    elif view.delivery.unsent and view.delivery.state != "silent":
        deliveries.print_unsent(view)
    elif view.state == "succeeded" or (deliveries.advice(view) and view.output is not None):
        click.echo(output.value_text(view.output).rstrip("\n"))
    elif view.error:
        output.note(output.plain(view.traceback or view.error).rstrip())
    if projection and not as_json:
        click.echo(f"\n{costs.projection_text(projection)}")
    if view.reason and not as_json and not (follow and deliveries.advice(view)):
        output.note(f"{view.state}: {output.plain(view.reason)}")
    if follow and not as_json:
        for line in filter(None, [*deliveries.lines(view), deliveries.advice(view)]):
            output.note(line)
    if follow and view.state in ("failed", "cancelled"):
        raise click.exceptions.Exit(1)


@click.command("runs")
@click.argument("name", required=False, shell_complete=completion.names)
@click.option("--limit", type=click.IntRange(1), default=20, show_default=True)
@_state
@_since
@json_option
def list_runs(
    name: str | None, limit: int, state: str | None, since: float | None, as_json: bool
) -> None:
    """List runs, newest first."""
    from duly.operations.history import runs

    here = deployment()
    views = runs.recent(here.ledger, runs.Filter(name, state, since), limit, full=as_json)
    if as_json:
        return output.print_json(views)
    if not views:
        hint = runs.hint_for(here, name) if name else ""
        return click.echo(f"No runs match.{hint}" if name or state or since else "No runs yet.")
    rows = (
        (
            view.id,
            view.name,
            output.state_text(view.state),
            output.time_text(view.created_at),
            output.span_text(view.started_at, view.ended_at),
            output.one_line(view.error or view.reason, 70),
        )
        for view in views
    )
    return output.print_table(("RUN", "NAME", "STATE", "CREATED", "TOOK", "NOTE"), rows)


@click.command()
@click.argument("run", shell_complete=completion.names)
@click.option("--all", "everything", is_flag=True, help="List every item of a large each or group.")
@json_option
def show(run: str, everything: bool, as_json: bool) -> None:
    """Draw a run, and say what it waits for.

    RUN is an id, the start of one, or a name for its latest run.
    """
    from duly.operations.history import runs

    view, rows = runs.show(deployment().ledger, run, most=None if everything or as_json else 12)
    output.print_json(view) if as_json else drawing.draw(view, rows)


@click.command()
@click.argument("run", required=False, shell_complete=completion.names)
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends.")
@json_option
def logs(run: str | None, follow: bool, as_json: bool) -> None:
    """Print what a run's steps logged. By default, the latest run's."""
    from duly.operations.history import runs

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
@_name
@_state
@_since
@click.option("--reason", help="Recorded with the run.")
@json_option
def cancel(ids: tuple[str, ...], reason: str | None, as_json: bool, **wanted: Any) -> None:
    """Stop runs, with their running steps and their children."""
    from duly.operations.history import bulk

    ledger = deployment().ledger
    chosen = _chosen(ledger, ids, wanted, lambda record: "ended" not in record)
    _in_bulk(ledger, chosen, lambda run: bulk.cancel(ledger, run, reason), "Cancelled", as_json)


@click.command()
@click.argument("ids", metavar="[RUN]...", nargs=-1)
@click.option("--from", "step", help="Run this step anew, and all that follows it.")
@_name
@_state
@_since
@_follow
@json_option
def retry(
    ids: tuple[str, ...], step: str | None, follow: bool, as_json: bool, **wanted: Any
) -> None:
    """Resume runs at their failed steps.

    A filter picks failed runs, unless --state says otherwise.
    """
    from duly.operations.history import runs

    here = deployment()
    chosen = _chosen(
        here.ledger, ids, wanted, lambda r: r["state"] == (wanted["state"] or "failed")
    )
    if follow and len(chosen) != 1:
        raise UsageError(f"--follow is for one run, and {len(chosen)} were chosen.")
    if follow:
        runs.retry(here.ledger, chosen[0], step)
        return _report(here, chosen[0]["id"], follow, as_json)
    return _in_bulk(
        here.ledger, chosen, lambda run: runs.retry(here.ledger, run, step), "Retrying", as_json
    )


def _chosen(
    ledger: Ledger, ids: tuple[str, ...], wanted: dict[str, Any], fits: Callable[[Record], bool]
) -> list[Record]:
    from duly.operations.history import runs

    if bool(ids) == any(value is not None for value in wanted.values()):
        raise UsageError("Give either runs' ids, or a filter: --name, --state or --since.")
    if ids:
        return [runs.find(ledger, text) for text in ids]
    return list(filter(fits, runs.matching(ledger, runs.Filter(**wanted))))


def _in_bulk(
    ledger: Ledger, chosen: list[Record], act: Callable[[Record], None], verb: str, as_json: bool
) -> None:
    from duly.operations.history import bulk
    from duly.operations.history.views import summary

    outcome = bulk.apply(reversed(chosen), act)
    done, status = outcome.done, 0
    for error in outcome.refusals:
        output.note(f"Error: {error}")
        status = error.exit_code
    if as_json:
        output.print_json(
            [summary(ledger, run, values=False) for run in ledger.history.records(done)]
        )
    elif done or not chosen:
        click.echo("\n".join(f"{verb} {run}." for run in done) or "No runs match.")
    raise click.exceptions.Exit(status)


@click.command()
@click.argument("event")
@click.argument("payload", type=Json(), required=False)
@click.option("--input", "--data", "given", type=Json(), help="The payload, as an option.")
@json_option
def emit(event: str, payload: Any, given: Any, as_json: bool) -> None:
    """Send an event, with a JSON payload, to runs that wait_for it."""
    from duly.operations.history import runs

    woken = runs.emit(deployment().ledger, event, payload if given is None else given)
    if as_json:
        output.print_json({"event": event, "woken": woken})
    else:
        click.echo(
            f"Steps woken: {woken}."
            if woken
            else "Nothing waits for it yet; it is kept for 30 days."
        )


COMMANDS = [run, list_runs, show, logs, cancel, retry, emit]
