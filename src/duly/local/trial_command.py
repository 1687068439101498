"""`duly trial`, which prints each recorded run beside its replay."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

import click

from duly.cli import completion, output
from duly.cli.options import deployment, json_option
from duly.operations.formatting import cost_text

if TYPE_CHECKING:
    from duly.jobs.trials import Comparison, Result

_MOST_LINES, _WIDEST = 20, 80  # of one output


@click.command()
@click.argument("name", metavar="NAME", shell_complete=completion.names)
@click.option("--model", required=True, help="A tier, or provider/model.")
@click.option(
    "--last",
    type=click.IntRange(1, 200),
    default=5,
    show_default=True,
    metavar="N",
    help="How many runs to replay.",
)
@json_option
def trial(name: str, model: str, last: int, as_json: bool) -> None:
    """Replay a job's or flow's latest inputs on another model, and send nothing.

    A replay skips `when` and `hydrate`, and gets the recorded input, the slot and the outputs that
    were remembered before it. It uses the prompt and `verify` as they are now, with no fallback
    and no batch. In a flow the other steps run again, and every `ask` gets the new model.

    It spends real money. Work that could act is refused unless the job is `harmless`. The replays
    have the tag trial_model.
    """
    from duly.jobs import trials
    from duly.local.follow import wait_for_all

    here = deployment()
    started = trials.start(here, name, model, last)
    try:
        wait_for_all(here, started.values(), output.note)
    except KeyboardInterrupt:  # nobody would see what the rest cost
        for run in started.values():
            here.ledger.runs.cancel(run, "its trial was interrupted")
        raise click.exceptions.Exit(130) from None
    compared = [trials.compare(here.ledger, *pair) for pair in started.items()]
    if as_json:
        output.print_json({"job": name, "model": model, "runs": compared})
    else:
        print_comparisons(compared)


def print_comparisons(compared: Sequence[Comparison]) -> None:
    width = max(30, min((output.width() - 2) // 2, _WIDEST))
    for pair in compared:
        columns = (_column(side, width) for side in (pair.recorded, pair.trial))
        rows = zip_longest(*columns, fillvalue="")
        click.echo("\n".join(f"{left:{width}}  {right}".rstrip() for left, right in rows) + "\n")
    sides = {"Recorded": [x.recorded for x in compared], "Trial": [x.trial for x in compared]}
    output.print_table(
        ("", "PASSED", "COST", "A RUN", "MODELS"), (_totals(*side) for side in sides.items())
    )
    if all(set(x.trial.models) == set(x.recorded.models) for x in compared):
        click.echo(
            "\nNo other model was tried: both sides used the same. --model applies to prompt jobs "
            "and ask(), and an agent of your own keeps its model."
        )
    if saving := sum(x.recorded.batch_saving_usd for x in compared):
        click.echo(
            "\nThe recorded runs were deferred, and a trial never is. At the full price, as the "
            f"trial paid, they would have cost {cost_text(saving)} more."
        )


def _column(result: Result, width: int) -> list[str]:
    facts = [f"run {result.run}", f"{result.state}, {cost_text(result.cost_usd)}"]
    facts += [
        f"passed: {x['name']}" if x["passed"] else f"FAILED: {x['name']}: {x['detail']}"
        for x in result.checks
    ]
    text = result.error or output.value_text(result.output)
    lines = _wrapped(text[: width * _MOST_LINES * 2], width)
    more = ["... (--json has all of it)"] * (len(lines) > _MOST_LINES)
    return [*_wrapped("\n".join(facts), width), "-" * width, *lines[:_MOST_LINES], *more]


def _wrapped(text: str, width: int) -> list[str]:
    return [
        x for line in output.plain(text).splitlines() for x in textwrap.wrap(line, width) or [""]
    ]


def _totals(side: str, results: list[Result]) -> tuple[str, ...]:
    costs = [x.cost_usd for x in results if x.cost_usd is not None]
    total = sum(costs) if len(costs) == len(results) else None
    models = ", ".join(dict.fromkeys(model for x in results for model in x.models))
    passed = f"{sum(x.passed for x in results)} of {len(results)}"
    return (
        side,
        passed,
        cost_text(total),
        cost_text(total and total / len(results)),
        output.plain(models),
    )
