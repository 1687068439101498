"""The command that tries the coming days on a fast clock."""

from __future__ import annotations

from collections import Counter
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

import click

from duly.cli import HelpSection, output
from duly.cli.options import Days, Moment, Seconds, deployment, json_option
from duly.operations.formatting import cost_text

if TYPE_CHECKING:
    from duly.simulate.report import Simulation

_LINES = 10
# If runs share a cell of the timeline, the state that is listed last here is shown.
_MARKS = {"skipped": "·", "succeeded": "o", "running": "o", "queued": "w", "waiting": "w"}
_MARKS |= {"cancelled": "c", "missed": "m", "failed": "x"}


@click.command()
@click.option("--days", type=Days(1, 400), default=7, show_default=True, help="How many to play.")
@click.option("--from", "start", type=Moment(), help="When it starts. By default now.")
@click.option(
    "--outage", type=Seconds(needs_unit=True), default="0", help="Stop everything for so long: 6h."
)
@click.option("--outage-at", type=Moment(), help="When the outage begins. By default halfway.")
@click.option(
    "--failure-rate",
    type=click.FloatRange(0, 1),
    default=0,
    help="The chance that an attempt of a step fails: 0.05.",
)
@click.option("--all", "everything", is_flag=True, help="Take in the jobs that are off.")
@click.option("--history/--no-history", default=True, help="Go by past runs, or estimates alone.")
@click.option("--seed", type=int, default=0, help="The same seed and span give the same result.")
@json_option
def simulate(as_json: bool, **scenario: Any) -> None:
    """Try the coming days on a fast clock, doing none of the work.

    It plays up to 100,000 slots. Times without an offset are in the workspace's zone. If no
    scheduled job is on, those that are off are taken in.
    """
    from duly.simulate import simulation

    found = simulation.simulate(deployment(), simulation.Scenario(**scenario))
    if as_json:
        return output.print_json(found)
    click.echo(f"From {_time(found.starts_at)} to {_time(found.ends_at)} ({found.tz}).")
    if found.outage:
        click.echo(f"Everything is down from {_time(found.outage[0])} to {_time(found.outage[1])}.")
    click.echo("".join(f"{output.plain(note)}\n" for note in found.notes))
    if not found.timeline:
        return click.echo("No job has a slot in that time.")
    _print_timeline(found)
    for title, lines in _sections(found).items():
        more = [f"and {len(lines) - _LINES:,} more, which --json lists"] * (len(lines) > _LINES)
        listed = "".join(f"\n  {output.one_line(line, 200)}" for line in lines[:_LINES] + more)
        click.echo(f"\n{title}:{listed or ' none'}")
    month = cost_text(found.cost_usd and found.month_usd, found.month_usd)
    click.echo(f"\nSpend: {cost_text(found.cost_usd, found.known_usd)}, or {month} in 30 days.")
    return click.echo(f"Most steps at once: {found.peak_steps:,}.")


def _print_timeline(found: Simulation) -> None:
    days = round((found.ends_at.timestamp() - found.starts_at.timestamp()) / 86_400)
    cells = 6 * (8 // days * days or 8)  # up to eight labels, on whole parts of a day
    width, ranks = days * 86_400 / cells, list(_MARKS)
    strips = {job.name: [" "] * cells for job in found.jobs}
    for run in sorted(found.timeline, key=lambda run: ranks.index(run.state)):
        cell = int((run.slot.timestamp() - found.starts_at.timestamp()) / width)
        strips[run.name][max(0, cell)] = _MARKS[run.state]
    rows = [
        (
            job.name,
            "".join(strips[job.name]),
            f"{job.slots:,}",
            cost_text(job.cost_usd),
            "history" if job.past_runs else "estimate",
            ", ".join(f"{n:,} {output.state_text(x)}" for x, n in sorted(job.states.items())),
        )
        for job in found.jobs
    ]
    ticks = (found.starts_at + timedelta(seconds=cell * width) for cell in range(0, cells, 6))
    style = "%H:%M" if days <= 2 else "%a" if days <= 8 else "%m-%d"
    scale = "".join(f"{tick:{style}}".ljust(6) for tick in ticks)
    output.print_table(("JOB", scale, "SLOTS", "COST", "BY", "OUTCOMES"), rows)
    click.echo("o succeeded  · skipped  w waiting  c cancelled  m missed  x failed")


def _sections(found: Simulation) -> dict[str, list[str]]:
    overlaps = Counter(f"{x.name} {x.what}" for x in found.overlaps)
    held = Counter(f"{x.name} to {x.channel}, until {x.due_at:%H:%M}" for x in found.held)
    return {
        "Collisions": [
            f"{', '.join(x.jobs)}: {_times(x.times)}, from {_time(x.first_at)}"
            for x in found.collisions
        ],
        "Overlaps": [f"{text}: {_times(n)}" for text, n in overlaps.items()],
        "Messages held in quiet hours": [f"{text}: {_times(n)}" for text, n in held.items()],
        "Budgets that trip": [
            f"{x.owner or 'the workspace'}, at "
            f"{cost_text(x.limit) if x.unit == 'usd' else f'{x.limit:,.0f} tokens'} a {x.period}: "
            f"first on {_time(x.first_at)}, stopping {', '.join(x.stopped)}"
            for x in found.budgets
        ],
        "In the inbox at the end": found.inbox,
    }


def _time(moment: datetime) -> str:
    return f"{moment:%a %Y-%m-%d %H:%M}"


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"


COMMANDS = [HelpSection("Jobs", [simulate], 29)]
