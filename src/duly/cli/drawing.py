"""Draws a run: whole for `show`, and line by line as it happens for `--follow`."""

import sys
import textwrap
from collections.abc import Iterable

import click

from duly.cli.output import (
    one_line,
    plain,
    print_table,
    short_name,
    span_text,
    state_text,
    time_text,
    value_text,
)
from duly.operations.formatting import cost_text, length_text
from duly.operations.views import RUN_EXTENSIONS, RunView, StepView

_MARKS = {"succeeded": "✓", "failed": "✗", "running": "▶", "waiting": "…", "queued": "·"}
_MARKS |= {"pending": " ", "skipped": "-", "cancelled": "⊘"}


def draw(run: RunView, rows: list[StepView]) -> None:
    facts = {
        "run": run.id,
        "name": run.name,
        "state": state_text(run.state) + (f" ({one_line(run.reason, 300)})" if run.reason else ""),
        "shadow": run.shadow and "nothing is sent",
        **{key: text for x in RUN_EXTENSIONS.items for key, text in x.facts(run).items()},
        "slot": run.slot and time_text(run.slot),
        "parent": run.parent,
        "tags": ", ".join(f"{name}={value}" for name, value in run.tags.items()),
        "created": time_text(run.created_at),
        "took": run.seconds is not None and length_text(run.seconds),
        "cost": (run.cost_usd != 0 or run.tokens > 0) and cost_text(run.cost_usd, run.known_usd),
        "input": run.input is not None and one_line(value_text(run.input), 200),
    }
    print_table([], [(name, text) for name, text in facts.items() if text])
    click.echo()
    print_table([], map(_cells, rows))
    if checked := [line for row in rows for line in _check_lines(row)]:
        click.echo("\n".join(["\nchecks", *checked]))
    for row in rows:
        for attempt in row.history[:-1] if row.state in ("succeeded", "failed") else row.history:
            if attempt.error:
                error = one_line(attempt.error, 200)
                click.echo(
                    f"  {short_name(row.name)}, attempt {attempt.attempt} on {attempt.worker}: {error}"
                )
    if run.error:
        click.echo("\n" + plain(run.traceback or run.error).rstrip())
    elif run.state == "succeeded":
        _print_value("output", run.output)
    for row in rows:
        if row.decision and row.decision["edited"]:
            _print_value(f"edited by {one_line(row.decision['by'])} to", row.output)
    for extension in RUN_EXTENSIONS.items:
        for line in extension.footer(run):
            click.echo(line)


def _print_value(title: str, value: object) -> None:
    lines = value_text(value).splitlines() or [""]
    more = len(lines) > 40 or any(len(line) > 500 for line in lines[:40])
    shown = "\n".join(line[:500] for line in lines[:40]) + "\n… --json has all of it" * more
    click.echo(f"\n{title}\n" + textwrap.indent(shown, "  "))


def _cells(row: StepView) -> tuple[str, ...]:
    indent = "│ " * max(0, row.depth - 1) + ("├ " if row.opens else "│ ") * bool(row.depth)
    label = f"[{one_line(row.opens, 30)}] " if row.opens else ""
    name = f"{indent}{_MARKS[row.state]} {label}{_name(row)}"
    unfinished = row.state not in ("running", "waiting") and not row.ended_at
    took = "" if unfinished else span_text(row.started_at, row.ended_at)
    return name, state_text(row.state), took, _remarks(row)


def _name(row: StepView) -> str:
    return one_line(row.label) or short_name(row.name)


def _remarks(row: StepView) -> str:
    decision = row.decision
    answer = "approved" if decision and decision["approved"] else "rejected"
    remarks = [
        row.items and row.kind == "each" and _bar(row.items["done"], row.items["total"]),
        row.items and row.kind != "each" and f"{row.items['done']:,}/{row.items['total']:,}",
        *(f"{n:,} {key}" for key in ("failed", "skipped") if (n := (row.items or {}).get(key))),
        row.progress
        and f"{_bar(row.progress['done'], row.progress['total'])} {row.progress['note']}",
        row.attempts > 1 and f"attempt {row.attempts}",
        row.child and f"run {row.child}",
        decision and f"{answer}{' with an edit' * decision['edited']} by {decision['by']}",
        row.undone and "undone",
        row.note,
        row.item_input and f"input {row.item_input}",
        (not row.checks and row.error)
        or (None if decision and row.state == "cancelled" else row.reason),
    ]
    return ", ".join(one_line(str(remark), 120) for remark in remarks if remark)


def _check_lines(row: StepView) -> list[str]:
    return [
        f"  {one_line(check['name'], 60) + ' ':.<44} "
        + ("PASS" if check["passed"] else f"FAIL  {one_line(check['detail'], 200)}")
        for check in row.checks
    ]


def _bar(done: float, total: float | None) -> str:
    if not total:
        return f"{done:,.0f}"
    filled = max(0, min(20, int(20 * done / total)))
    return f"[{'#' * filled}{'-' * (20 - filled)}] {done:,.0f}/{total:,.0f}"


def print_progress(outlines: Iterable[list[StepView]], *, err: bool = False) -> None:
    """Print a line for each change. On a terminal, a bar moves in place."""
    live = (sys.stderr if err else sys.stdout).isatty()
    printed: dict[str, object] = {}
    for rows in outlines:
        bar_line = ""
        for row in rows:
            counts = row.items or row.progress
            fifths = (
                int(5 * counts["done"] / counts["total"]) if counts and counts["total"] else None
            )
            current = (row.state, row.attempts, row.reason, None if live else fifths)
            quiet = row.state in ("pending", "queued") or (row.kind == "group" and not row.error)
            quiet = quiet or (row.state == "skipped" and not row.attempts)
            quiet = quiet or (row.kind == "each" and row.state == "running" and not row.items)
            _, state, took, remarks = _cells(row)
            line = f"{_MARKS[row.state]} {_name(row):<28} {state}  {took}  {remarks}".rstrip()
            if live and counts and row.state == "running":
                bar_line = click.unstyle(line)[:79]
            elif not quiet and printed.get(row.address) != current:
                printed[row.address] = current
                click.echo("\r\x1b[K" * live + "\n".join([line, *_check_lines(row)]), err=err)
        if live:
            click.echo("\r\x1b[K" + bar_line, nl=False, err=err)
