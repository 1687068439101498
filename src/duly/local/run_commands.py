"""`duly run` and `duly retry`. With --follow they start a worker on this host if none is running."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Unpack

import click

from duly.cli import completion, output
from duly.cli.options import Json, deployment, json_option
from duly.cli.runs import (
    Filters,
    apply_to_runs,
    filter_options,
    name_option,
    select_runs,
)
from duly.errors import UsageError
from duly.operations.formatting import cost_text

if TYPE_CHECKING:
    from duly.jobs.samples import Projection
    from duly.operations.deployment import Deployment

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
    help="Try it on the first N items of `hydrate` and of each outermost `each`, and project the "
    "cost. It spends real money, but sends no `once` effect, saves no state and starts no job.",
)
@click.option("--shadow", is_flag=True, help="Do all but send, and show what would be sent.")
@_follow
@json_option
def run(
    name: str,
    slot: str | None,
    given: object,
    key: str | None,
    sample: int | None,
    shadow: bool,
    follow: bool,
    as_json: bool,
) -> None:
    """Start a job or a flow now."""
    from duly.jobs import samples, scheduling

    here = deployment()
    if (sample or shadow) and (slot or key):
        raise UsageError("A trial must not take a real run's id. Leave out --slot and the key.")
    if sample or shadow:
        trial = samples.start(here, name, given, sample)
        return _print_run(here, trial, True, as_json, sample=bool(sample))
    if slot and (key or given is not None):
        raise UsageError(
            "A slot has its own id and the job's input. Leave out --slot, or the others."
        )
    if slot:
        return _print_run(here, scheduling.run_slot(here, name, slot), follow, as_json)
    return _print_run(here, scheduling.start(here, name, given, key), follow, as_json)


@click.command()
@click.argument("ids", metavar="[RUN]...", nargs=-1)
@click.option("--from", "step", help="Run this step anew, and all that follows it.")
@click.option(
    "--failed-items", is_flag=True, help='Retry what each(errors="keep") went on without.'
)
@name_option
@filter_options
@_follow
@json_option
def retry(
    ids: tuple[str, ...],
    step: str | None,
    failed_items: bool,
    follow: bool,
    as_json: bool,
    **wanted: Unpack[Filters],
) -> None:
    """Resume runs at their failed steps.

    A filter picks failed runs, unless --state says otherwise.
    """
    from duly.operations import runs

    here = deployment()
    chosen = select_runs(
        here.ledger, ids, wanted, lambda r: r["state"] == (wanted["state"] or "failed")
    )
    if follow and len(chosen) != 1:
        raise UsageError(f"--follow is for one run, and {len(chosen)} were chosen.")
    again = partial(runs.retry, here, from_step=step, failed_items=failed_items)
    if follow:
        again(chosen[0])
        return _print_run(here, chosen[0]["id"], follow, as_json)
    return apply_to_runs(here.ledger, chosen, again, "Retrying", as_json)


def _print_run(
    here: Deployment, run_id: str, follow: bool, as_json: bool, *, sample: bool = False
) -> None:
    """Print a run that has just started: its id, or with `follow` its steps and how it ended."""
    from duly.cli import drawing
    from duly.delivery import progress, views
    from duly.jobs import samples
    from duly.operations import runs

    if follow:
        from duly.local.follow import follow as follow_run

        click.echo(f"run {run_id}", err=as_json)
        try:
            drawing.print_progress(follow_run(here, run_id, output.note), err=as_json)
        except KeyboardInterrupt:
            output.note(
                f"\nThe run stays in the ledger, and goes on. `duly cancel {run_id}` ends it."
            )
            raise click.exceptions.Exit(130) from None
    view, _ = runs.show(here.ledger, run_id, most=None if as_json else 0, details=as_json)
    delivery, advice = progress.of_view(view), views.advice(view)
    projection = samples.project(here, run_id) if sample and view.state == "succeeded" else None
    if as_json:
        output.print_json(vars(view) | {"sample": projection} if sample else view)
    elif not follow:
        click.echo(run_id)
    elif delivery.unsent and delivery.state != "silent":
        click.echo("\n".join(views.unsent_lines(view)))
    elif view.state == "succeeded" or (advice and view.output is not None):
        click.echo(output.value_text(view.output).rstrip("\n"))
    elif view.error:
        output.note(output.plain(view.traceback or view.error).rstrip())
    if projection and not as_json:
        click.echo(f"\n{_projection_text(projection)}")
    if view.reason and not as_json and not (follow and advice):
        output.note(f"{view.state}: {output.plain(view.reason)}")
    if follow and not as_json:
        for line in filter(None, [*views.channel_lines(view), advice]):
            output.note(line)
    if follow and view.state in ("failed", "cancelled"):
        raise click.exceptions.Exit(1)


def _projection_text(sample: Projection) -> str:
    items = "Nothing could be left out, so the whole run"
    if sample.of_items is not None:
        items = f"{sample.items:,} of {sample.of_items:,} items"
    text = f"{items} cost {cost_text(sample.cost_usd)}. Nothing was delivered."
    if sample.run_usd is None:
        return f"{text} Give the model a table in [prices] to see a projection."
    text += f"\nA full run would cost about {cost_text(sample.run_usd)}"
    if sample.runs_a_month is not None:
        text += f", and a month of {sample.runs_a_month:,} runs {cost_text(sample.month_usd)}"
    return f"{text}."
