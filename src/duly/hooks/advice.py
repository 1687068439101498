"""`duly advise`: whether each scheduled job still suits its schedule, by what its runs have found."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice, pairwise, takewhile
from typing import TYPE_CHECKING

from duly.config.durations import in_words
from duly.delivery.settings import DeliveryOptions
from duly.hooks.router import is_prompted
from duly.hooks.settings import EventOptions
from duly.jobs.current import job_registry
from duly.jobs.run_info import used_a_model
from duly.jobs.silence import is_silent
from duly.ledger import Ledger, RunRecord
from duly.ledger.spend import Total
from duly.operations.deployment import Deployment
from duly.operations.views import error_of

if TYPE_CHECKING:
    from duly.jobs.job import Job

_MOST_RUNS, _FEWEST_RUNS = 1000, 10
_SHORT_DELAY = 1800  # seconds; a schedule with less mean delay suggests that lateness matters


@dataclass
class Advice:
    job: str
    runs: int
    empty: int
    empty_share: float
    empty_cost_usd: float | None  # None if any of it is not known
    empty_seconds: float
    timeouts: int
    delay_seconds: float | None  # the mean wait for the next slot
    advice: str = "keep"  # or "gate", "slow", "event" or "batch"
    why: str = ""


def advise(deployment: Deployment, name: str | None = None, days: float = 30) -> list[Advice]:
    registry = job_registry(deployment)
    jobs = [registry.get(name)] if name else list(registry.jobs.values())
    ledger = deployment.ledger if deployment.has_history else None
    found = [_advise(ledger, job, days) for job in sorted(jobs, key=lambda job: job.name)]
    return [x for x in found if name or x.delay_seconds is not None or x.advice == "batch"]


def _advise(ledger: Ledger | None, job: Job, days: float) -> Advice:
    runs, empty, timeouts, never_prints = [], list[RunRecord](), 0, False
    if ledger:
        since = (ledger.history.now() - days * 86_400) * 1000
        latest = islice(ledger.history.runs(job.name), _MOST_RUNS)
        runs = [x for x in takewhile(lambda x: x["created"] >= since, latest) if _has_worked(x)]
        empty, never_prints = _empty(ledger, job, runs)
        timeouts = sum(_timed_out(ledger, x) for x in runs)
    costs = [Total.of(run.get("spend", {})).cost for run in empty]
    advice = Advice(
        job.name,
        len(runs),
        len(empty),
        len(empty) / len(runs) if runs else 0,
        None if None in costs else sum(filter(None, costs), 0.0),
        sum((run.get("worked") or run["ended"]) - run["started"] for run in empty) / 1000,
        timeouts,
        _delay(job, ledger.history.now() if ledger else 0),
    )
    advice.advice, advice.why = _recommend(job, advice, never_prints=never_prints)
    return advice


def _has_worked(run: RunRecord) -> bool:
    """A slot that was paused, missed or overlapped says nothing of what there was to find."""
    trial = run.get("sample") or run.get("shadow")
    over = "worked" in run or run["state"] in ("succeeded", "skipped", "failed")
    return over and "started" in run and not trial


def _empty(ledger: Ledger, job: Job, runs: list[RunRecord]) -> tuple[list[RunRecord], bool]:
    """Return the runs that found nothing, and whether that rests on a job that never prints."""
    done = [run for run in runs if run["state"] == "succeeded" or "worked" in run]
    silent = []
    prints = bool(job.policy.of(DeliveryOptions).deliver) or is_prompted(job)
    for run in done:
        output = ledger.values.shown(run["id"], run.get("output"))
        says_nothing = is_silent(output, from_model=used_a_model(ledger, run))
        silent += [run] if says_nothing else []
        prints = prints or not says_nothing or bool(output and str(output).strip())
    skipped = [run for run in runs if run["state"] == "skipped"]
    # If `when` or `hydrate` skips runs of a job that never prints, the other runs had work.
    if skipped and not prints:
        return skipped, False
    return skipped + silent, bool(done) and not prints


def _timed_out(ledger: Ledger, run: RunRecord) -> bool:
    error = error_of(ledger, run["id"], run.get("error"))[0] or ""
    return error.partition(":")[0].endswith("TimeLimitExceeded")


def _delay(job: Job, now: float) -> float | None:
    """Return the mean wait for the next slot: half of each gap, weighted by its length."""
    gaps = [later - slot for slot, later in pairwise(islice(job.policy.slots(now), 201))]
    return sum(gap * gap for gap in gaps) / (2 * sum(gaps)) if gaps else None


def _recommend(job: Job, stats: Advice, *, never_prints: bool) -> tuple[str, str]:
    policy, share = job.policy, f"{stats.empty_share:.0%} of its runs found nothing"
    if stats.timeouts >= 3 and stats.timeouts >= stats.runs / 5:
        return "batch", (
            f"{stats.timeouts} of {stats.runs} runs timed out. Split the work with "
            "each(..., batch=N), so that each part has its own time limit and is kept."
        )
    if stats.runs < _FEWEST_RUNS:
        return "keep", f"It takes {_FEWEST_RUNS} runs to tell."
    if hook := policy.of(EventOptions).reconcile:
        return "keep", f"It is the safety net of {hook}, and should find nothing."
    if never_prints:  # a backup never prints anything, and is not idle for that
        return "keep", "It never prints anything. If it can be idle, have it print NO_REPLY then."
    if stats.empty_share < 0.5 or stats.delay_seconds is None:
        return "keep", "Most of its runs have work to do."
    gated = policy.when or policy.hydrate
    if not gated and (stats.empty_cost_usd != 0 or stats.empty_seconds > 10 * stats.empty):
        return "gate", f"{share}, at full cost. A `when` or `hydrate` check would skip the work."
    if stats.empty < stats.runs and stats.delay_seconds <= _SHORT_DELAY:
        return "event", (
            f"{share}, and work waits {in_words(round(stats.delay_seconds))} on average. If its "
            "source can send a webhook, move it to a hook and keep a slow `reconcile`."
        )
    if stats.empty_share >= 0.9:
        return "slow", f"{share}. Run it less often, if its work can wait longer."
    return "keep", f"{share}, but those cost little and it is in no hurry."
