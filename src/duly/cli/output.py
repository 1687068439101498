"""Printing: JSON, tables, times, and text that came from a job."""

import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any

import click

_COLOURS = {"succeeded": "green", "failed": "red", "running": "cyan", "waiting": "yellow"}
_COLOURS |= {"cancelled": "magenta", "missed": "red", "late": "red", "unrecorded": "red"}
_COLOURS |= {"ok": "green", "warning": "yellow", "error": "red"}
_CONTROL = re.compile(r"\x1b\[[0-9;]*m|([\x00-\x08\x0b-\x1f\x7f-\x9f])")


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


def plain(text: str) -> str:
    """Keep a job's text from driving the terminal: colours go, and other controls are spelt out."""
    return _CONTROL.sub(lambda found: repr(found[1])[1:-1] if found[1] else "", text)


def value_text(value: Any) -> str:
    from pydantic_core import to_json

    return plain(value if isinstance(value, str) else to_json(value).decode())


def one_line(text: str | None, most: int = 80) -> str:
    line = " ".join(plain((text or "")[: 10 * most]).split())
    return line if len(line) <= most else line[: most - 1] + "…"


def short_name(step: str) -> str:
    """Leave the module out of a step's name."""
    return re.sub(r"\b(?:\w+\.)+(?=[A-Za-z_])", "", step)


def state_text(state: str) -> str:
    return click.style(state, fg=_COLOURS.get(state), dim=state not in _COLOURS)


def time_text(moment: datetime | None) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}" if moment else "-"


def span_text(start: datetime | None, end: datetime | None) -> str:
    from duly.policies.durations import in_words

    if start is None:
        return ""
    seconds = max(0, ((end or datetime.now(UTC)) - start).total_seconds())
    return (
        f"{seconds * 1000:.0f}ms"
        if seconds < 1
        else in_words(round(seconds, 1 if seconds < 60 else 0))
    )
