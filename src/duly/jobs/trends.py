"""How a job's latest runs went, how long they took, and what they cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from duly.ledger import Ledger, RunRecord
from duly.ledger.spend import Total
from duly.operations.views import outcome_of, seconds_taken


@dataclass(slots=True)
class Point:
    run: str
    at: float  # its slot, or else when it was created
    outcome: str
    seconds: float | None  # None unless it succeeded or failed
    cost_usd: float | None  # None if it is not known


@dataclass
class Trend:
    points: list[Point]  # oldest first

    @property
    def seconds(self) -> float | None:
        """The median length of a run."""
        lengths = [x.seconds for x in self.points if x.seconds is not None]
        return median(lengths) if lengths else None

    @property
    def cost_usd(self) -> float | None:
        """The mean cost of a run that did its work, or None if some cost is not known."""
        costs = [x.cost_usd for x in self.points if x.seconds is not None]
        return None if None in costs else fmean([x or 0 for x in costs] or [0])


def trends(ledger: Ledger, names: Sequence[str], count: int) -> dict[str, Trend]:
    found = ledger.history.newest(names, count)
    return {name: Trend(list(map(point, runs))) for name, runs in found.items()}


def point(run: RunRecord) -> Point:
    worked = "started" in run and run["state"] in ("succeeded", "failed")
    return Point(
        run["id"],
        run.get("slot") or run["created"] / 1000,
        outcome_of(run),
        seconds_taken(run, run.get("worked", run["ended"])) if worked else None,
        Total.of(run["spend"]).cost if run.get("spend") else 0,
    )
