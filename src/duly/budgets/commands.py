"""`duly costs`, as a table, Markdown, CSV or JSON."""

from __future__ import annotations

import csv
import sys
from dataclasses import asdict, fields
from typing import TYPE_CHECKING

import click

from duly.cli import HelpSection, output
from duly.cli.options import Days, deployment, json_option, without_gc
from duly.cli.runs import tag_option
from duly.operations.formatting import cost_text

if TYPE_CHECKING:
    from duly.budgets.costs import Costs, Spender

_HEADER = ("Job", "Cost", "Share", "Runs", "Trend", "Skipped", "Saved", "Models")


@click.command()
@click.option("--days", type=Days(1, 200), default=7, show_default=True, help="Today is the last.")
@click.option("--format", "form", type=click.Choice(["table", "markdown", "csv", "json"]))
@tag_option
@json_option
@without_gc()
def costs(days: int, form: str | None, tags: tuple[tuple[str, str], ...], as_json: bool) -> None:
    """Say what was spent, by which jobs, and what looks wrong.

    It flags a job that ran more often than scheduled, that used a model outside its tier, or whose
    runs have grown steadily dearer, by a quarter or more over its last five to seven days.

    In JSON, known_usd is what is known to be spent. cost_usd adds unconfirmed_usd, the worst case
    of the calls that have had no answer, of which reserved_usd is still under way. It is null if a
    model has no price. The savings are cache_saving_usd, batch_saving_usd and, for the runs that
    found no work, saved_usd.
    """
    from duly.budgets import costs

    report = costs.costs(deployment(), days, tags)
    printers = {"json": output.print_json, "csv": _as_csv, "markdown": _as_markdown}
    printers.get("json" if as_json else form or "", _as_table)(report)


def _as_table(report: Costs) -> None:
    click.echo("\n".join([_title(report), *_summary(report)]))
    if report.spenders:
        click.echo()
        output.print_table([name.upper() for name in _HEADER], map(_cells, report.spenders))
        click.echo()
        output.print_table(("DAY", "COST"), _daily(report))
        click.echo("\n".join(["", *_anomalies(report)]))


def _as_markdown(report: Costs) -> None:
    def table(*rows: tuple[str, ...]) -> str:
        lines = [rows[0], ("---",) * len(rows[0]), *rows[1:]]
        return "\n".join(f"| {' | '.join(x.replace('|', '&#124;') for x in y)} |" for y in lines)

    def bullets(lines: list[str]) -> str:
        return "\n".join(f"- {line}" for line in lines)

    parts = [f"# {_title(report)}", bullets(_summary(report))]
    parts += ["## Top spenders", table(_HEADER, *map(_cells, report.spenders))]
    parts += ["## By day", table(("Day", "Cost"), *_daily(report))]
    click.echo("\n\n".join([*parts, "## Anomalies", bullets(_anomalies(report))]))


def _as_csv(report: Costs) -> None:
    from duly.budgets.costs import Spender

    names = [*(field.name for field in fields(Spender)), "anomalies"]
    writer = csv.DictWriter(sys.stdout, names, lineterminator="\n")
    writer.writeheader()
    for spender in report.spenders:
        kinds = " ".join(x.kind for x in report.anomalies if x.name == spender.name)
        row = {name: "unknown" if x is None else x for name, x in asdict(spender).items()}
        writer.writerow(row | {"models": " ".join(spender.models), "anomalies": kinds})


def _title(report: Costs) -> str:
    return f"Costs from {report.first_day} to {report.last_day} ({report.tz})"


def _summary(report: Costs) -> list[str]:
    total = f"Total: {cost_text(report.spent_usd, report.known_usd)}"
    if report.known_usd:
        total += f", {cost_text(report.known_usd / len(report.days))} a day"
    if report.trend is not None:
        total += f", {report.trend:+.0%} on the {len(report.days)} days before"
    lines = [total]
    if report.unpriced_tokens:
        lines.append("Some calls have no price. A table in [prices] gives their model one.")
    if report.reserved_usd:
        lines.append(
            f"Reserved for calls under way, and not spent: {cost_text(report.reserved_usd)}"
        )
    if report.unconfirmed_usd > report.reserved_usd:
        worst = cost_text(report.unconfirmed_usd - report.reserved_usd)
        lines.append(
            f"Some calls have had no answer. Their worst case, {worst}, counts in budgets."
        )
    if caching := report.cache_saving_usd:
        lines.append(f"{'Saved' if caching > 0 else 'Lost'} by caching: {cost_text(abs(caching))}")
    if report.batch_saving_usd:
        lines.append(f"Saved by batches: {cost_text(report.batch_saving_usd)}")
    if report.skipped:
        saved = f", saving about {cost_text(report.saved_usd)}" if report.saved_usd else ""
        lines.append(f"Runs skipped for want of work: {report.skipped:,}{saved}")
    return lines + [
        f"Budget for this {x.period}: {cost_text(x.known_usd)} of {cost_text(x.limit_usd)}"
        for x in report.budgets
    ]


def _cells(spender: Spender) -> tuple[str, ...]:
    return (
        spender.name,
        cost_text(spender.spent_usd, spender.known_usd),
        "-" if spender.share is None else f"{spender.share:.0%}",
        f"{spender.runs:,}",
        "-" if spender.trend is None else f"{spender.trend:+.0%}",
        f"{spender.skipped:,}",
        cost_text(spender.all_saved_usd) if spender.all_saved_usd > 0 else "-",
        output.one_line(", ".join(spender.models), 200),
    )


def _daily(report: Costs) -> list[tuple[str, ...]]:
    return [(f"{x.day:%a %Y-%m-%d}", cost_text(x.spent_usd, x.known_usd)) for x in report.days]


def _anomalies(report: Costs) -> list[str]:
    lines = [output.plain(f"{x.name} {x.message}.") for x in report.anomalies]
    return lines or ["Nothing looks wrong."]


COMMANDS = [HelpSection("Upkeep", [costs], 70)]
