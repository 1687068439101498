"""Printing: JSON, tables, times, and text that came from a job."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

import click

from duly.operations.words import length_text
from duly.operations.words import one_line as one_line
from duly.operations.words import plain as plain
from duly.operations.words import short_name as short_name

_COLOURS = {"succeeded": "green", "failed": "red", "running": "cyan", "waiting": "yellow"}
_COLOURS |= {"cancelled": "magenta", "missed": "red", "late": "red", "unrecorded": "red"}
_COLOURS |= {"ok": "green", "warning": "yellow", "error": "red"}


def print_json(value: Any) -> None:
    from pydantic_core import to_json

    click.echo(to_json(value, indent=2, inf_nan_mode="strings"))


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


def note(text: str) -> None:
    """Say something that is not the command's result."""
    click.echo(text, err=True)


def value_text(value: Any) -> str:
    from pydantic_core import to_json

    return plain(value if isinstance(value, str) else to_json(value).decode())


def state_text(state: str) -> str:
    return click.style(state, fg=_COLOURS.get(state), dim=state not in _COLOURS)


def time_text(moment: datetime | None) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}" if moment else "-"


def span_text(start: datetime | None, end: datetime | None) -> str:
    return length_text(((end or datetime.now(UTC)) - start).total_seconds()) if start else ""
