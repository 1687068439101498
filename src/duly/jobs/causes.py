"""Why a job's run has not done its work, and what a person can do about it."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

from duly.ledger import Ledger, RunRecord, StepRecord
from duly.operations import runs, status
from duly.operations.views import error_of, wait_of

_MOST_STEPS = 2000  # of a large run, only so many are looked at
_MOST_RUNS = 500  # and of a job's runs
_MOST_HOPS = 3  # from a run to the one that it waits for, and so on


@dataclass(frozen=True)
class Cause:
    text: str
    fix: str
    run: str | None = None
    busy: bool = False  # it is working, or waits as it was written to, and so may only be slow
    has_error: bool = False  # `text` gives the error that it keeps meeting


class Causes:
    """It reads the state of the workers and the scheduler once, however many jobs it explains."""

    def __init__(self, ledger: Ledger, now: float, late_after: float) -> None:
        self._ledger, self._long_ago = ledger, (now - late_after) * 1000

    @cached_property
    def _hold(self) -> Cause | None:
        text, _, fix = (status.hold(self._ledger) or "").partition("; ")
        return Cause(text, f"{fix}.") if text else None

    @cached_property
    def _has_workers(self) -> bool:
        return bool(status.workers(self._ledger))

    @cached_property
    def _has_scheduler(self) -> bool:
        return self._ledger.history.beat_is_running()

    @cached_property
    def _unserved(self) -> dict[str, status.Unserved]:
        return {work.step: work for work in status.unserved(self._ledger)}

    def of_slot(self, slot: float) -> Cause:
        """Explain a slot that no scheduler has recorded."""
        if self._hold:
            return self._hold
        if not self._has_scheduler:
            return Cause("no scheduler is running", "Start `duly up`, or `celery beat`.")
        if slot < 0:
            return Cause("its entry in the schedule cannot be read", "Restart beat.")
        return Cause("the scheduler has not fired it", "`duly doctor` and beat's log may say why.")

    def of_run(self, run: RunRecord, hops: int = 0) -> Cause | None:
        """Return None if the run stands in nobody's way."""
        if "ended" in run:
            return self._of_ended(run, hops)
        if self._hold:
            return self._hold
        if not self._has_workers:
            return Cause("no worker is running", "Start `duly up`, or `celery worker`.")
        stop = f"end the run with `duly cancel {run['id']}`."
        steps = dict(islice(self._ledger.history.steps(run["id"]), _MOST_STEPS))
        ends = (x.get("ended", 0) for x in steps.values() if x.get("state") == "succeeded")
        has_stalled = max([run.get("reopened", run["created"]), *ends]) <= self._long_ago
        name_of = runs.step_namer(self._ledger, run)
        found = (
            self._of_step(run, "" if at == "start" else name_of(at), at, step, stop, hops)
            for at, step in steps.items()
            if step.get("generation") == run.get("generation")
            and step.keys() & {"claimed", "enqueued", "wait"}
        )
        causes = list(islice(found, 20)) or [
            Cause("its run has not ended", f"Wait, or {stop}", busy=True)
        ]
        cause = min(causes, key=lambda x: x.busy)
        # A run that has just finished a step is getting on, whatever its next one waits for.
        busy = cause.busy or not (has_stalled or "started" not in run)
        return replace(cause, busy=busy, run=cause.run or run["id"])

    def of_earliest(self, name: str, since: float) -> Cause | None:
        """Explain the earliest of a job's runs since then that has yet to do its work."""
        wanted = runs.Filter(name, since=self._ledger.history.now() - since + 1)
        recent = islice(runs.matching(self._ledger, wanted), _MOST_RUNS)
        unfinished = [run for run in recent if not run.keys() & {"ended", "worked"}]
        return self.of_run(unfinished[-1]) if unfinished else None

    def _of_ended(self, run: RunRecord, hops: int) -> Cause | None:
        if run["state"] == "failed":
            error = error_of(self._ledger, run["id"], run.get("error"))[0] or "its run failed"
            return Cause(error, f"`duly retry {run['id']}` tries again.", has_error=True)
        held = (x["name"] for x in run.get("semaphores", ()) if x["kind"] == "overlap")
        holder = next(filter(None, map(self._ledger.history.holder, held)), None)
        return self._behind(holder, hops) if holder else None

    def _behind(self, other: str, hops: int) -> Cause | None:
        run = self._ledger.runs.find(other) if hops < _MOST_HOPS else None
        return self.of_run(run | {"id": other}, hops + 1) if run and "ended" not in run else None

    def _of_step(
        self, run: RunRecord, name: str, address: str, step: StepRecord, stop: str, hops: int
    ) -> Cause:
        wait, waiting = step.get("wait"), _waiting(step)
        if wait == "child":
            return self._behind(step["child"], hops) or Cause(
                waiting, f"Wait, or {stop}", busy=True
            )
        if wait == "semaphore":
            return self._of_semaphore(run, step, stop, hops)
        if wait == "person":
            return Cause(waiting, "Answer it in `duly inbox`.", busy=True)
        if step.get("enqueued") and (work := self._unserved.get(name)):
            return Cause(f"no worker knows {work}", f"Start one that does, or {stop}")
        if step.get("enqueued") and step.get("queued", 0) <= self._long_ago:
            return Cause("every worker is busy", "Add workers, or raise their concurrency.")
        error = self._last_error(run, address, step)
        name = re.sub(r"^duly\.", "its ", name)
        # Between two of its tries a step is also queued, and then running, for a moment.
        if error and (wait or step.get("retries", 0) + step.get("crashes", 0) > 1):
            return Cause(f"{name} keeps failing: {error}", f"Fix that, or {stop}", has_error=True)
        if not wait:
            return Cause(f"{name} is still running", f"If it hangs, {stop}", busy=True)
        # A timer of a step that has been tried is a snooze: a provider or a budget has put it off.
        put_off = wait == "timer" and "attempt" in step
        return Cause(waiting, f"Wait, or {stop}", busy=not put_off, has_error=put_off)

    def _of_semaphore(self, run: RunRecord, step: StepRecord, stop: str, hops: int) -> Cause:
        semaphore = step.get("wait_list", "").removeprefix("duly:waitlist:")
        holder = self._ledger.history.holder(semaphore)
        cause = self._behind(holder, hops) if holder and holder != run["id"] else None
        if not cause:
            return Cause(_waiting(step), f"Wait, or {stop}", busy=True)
        if semaphore.startswith("overlap:"):  # the job's own last run
            return cause
        text = f"{_waiting(step)}, which run {holder} holds: {cause.text}"
        return replace(cause, text=text, has_error=False)

    def _last_error(self, run: RunRecord, address: str, step: StepRecord) -> str | None:
        attempt = f"{address}:{step.get('attempt', 0) - bool(step.get('claimed'))}"
        record = self._ledger.history.fields(run["id"], "attempt", [attempt]).get(attempt, {})
        return error_of(self._ledger, run["id"], record.get("error"))[0]


def _waiting(step: StepRecord) -> str:
    reason = wait_of(step)
    return (
        f"it is {reason}" if reason.startswith(("waiting", "sleeping")) else f"it waits: {reason}"
    )
