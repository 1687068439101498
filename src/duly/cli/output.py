"""Printing: JSON, tables, times, and text that came from a job."""

import shutil
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import click

from duly.errors import DulyError
from duly.operations.formatting import length_text
from duly.operations.formatting import one_line as one_line
from duly.operations.formatting import plain as plain
from duly.operations.formatting import short_name as short_name

_COLOURS = {"succeeded": "green", "failed": "red", "running": "cyan", "waiting": "yellow"}
_COLOURS |= {"cancelled": "magenta", "missed": "red", "overdue": "red", "unrecorded": "red"}
_COLOURS |= {"ok": "green", "warning": "yellow", "error": "red"}
_COLOURS |= {"failing": "red", "undelivered": "red"}


def print_json(value: object) -> None:
    from pydantic_core import to_json

    click.echo(to_json(value, indent=2, inf_nan_mode="strings"))


def print_problem(error: DulyError | click.UsageError) -> None:
    """Print an error as the API would send it."""
    from duly.operations.problem_details import problem, problem_of

    if isinstance(error, DulyError):
        return print_json(problem_of(error))
    parameter = error.param if isinstance(error, click.BadParameter) else None
    field = max(parameter.opts, key=len).lstrip("-").replace("-", "_") if parameter else None
    return print_json(problem(422, error.format_message(), field))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, *rows] if header else list(rows)
    widths = [
        max(len(click.unstyle(cell)) for cell in column) for column in zip(*lines, strict=True)
    ]
    text = (
        "  ".join(c + " " * (w - len(click.unstyle(c))) for c, w in zip(line, widths, strict=True))
        for line in lines
    )
    click.echo("\n".join(line.rstrip() for line in text))


def width() -> int:
    """Return the terminal's columns. Where there is no terminal, lines are not cut to fit."""
    return shutil.get_terminal_size((1_000_000, 0)).columns


def note(text: str) -> None:
    """Print to stderr, for anything that is not the command's result."""
    click.echo(text, err=True)


def value_text(value: object) -> str:
    from pydantic_core import to_json

    return plain(value if isinstance(value, str) else to_json(value).decode())


def state_text(state: str) -> str:
    return click.style(state, fg=_COLOURS.get(state), dim=state not in _COLOURS)


def time_text(moment: datetime | None) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}" if moment else "-"


def span_text(start: datetime | None, end: datetime | None) -> str:
    return length_text(((end or datetime.now(UTC)) - start).total_seconds()) if start else ""
