"""The table that `duly list` prints, cut to fit a terminal."""

import textwrap
import time
from collections.abc import Iterator
from datetime import datetime

import click

from duly.cli import output
from duly.jobs.overview import JobView

_GAP, _INDENT, _NARROWEST = 2, "    ", 12


def lines(views: list[JobView], width: int) -> Iterator[str]:
    """Yield a row for each job, and under it what is wrong with it and any notes."""
    header = ["NAME", "SCHEDULE", f"NEXT RUN ({time.strftime('%Z')})", "LAST RUN", "OUTCOME"]
    rows = [header, *map(_row, views)]
    widths = dict(enumerate(max(map(len, column)) for column in zip(*rows, strict=True)))

    def excess() -> int:
        return max(0, sum(widths.values()) + _GAP * (len(widths) - 1) - width)

    # A name is never cut, since it is what a person types next.
    for column in (3, 1, 2):
        if excess() > max(0, widths.get(1, 0) - _NARROWEST):
            del widths[column]
    if 1 in widths:
        widths[1] -= excess()
    for row, view in zip(rows, [None, *views], strict=True):
        cells = [output.one_line(row[x], size).ljust(size) for x, size in widths.items() if x < 4]
        yield (
            (" " * _GAP)
            .join([*cells, output.state_text(row[4]) if view and row[4] else row[4]])
            .rstrip()
        )
        for note in _notes(view) if view else ():
            wrapped = textwrap.wrap(
                output.one_line(note, 400),
                max(_NARROWEST, width - len(_INDENT)),
                break_on_hyphens=False,
            )
            yield from (click.style(_INDENT + line, dim=True) for line in wrapped)


def _row(view: JobView) -> list[str]:
    next_run = "paused" if view.paused else "off" if view.needs else _time(view.next_run_at)
    last_run = _time(view.last_run.created_at if view.last_run else None)
    outcome = view.trouble.state if view.trouble else view.state or ""
    return [view.name, view.schedule, next_run, last_run, outcome]


def _notes(view: JobView) -> list[str]:
    # The notes of a job that is off already say what it needs.
    return [str(view.trouble)] * bool(view.trouble and not view.needs) + view.notes


def _time(moment: datetime | None) -> str:
    return output.time_text(moment)[: len("2027-03-01 09:00")]
