"""Decides the outcome of each step of an executor that has crashed, or been killed."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from duly.ledger.records import Outcome
from duly.ledger.work import Commit
from duly.worker.attempt import WorkerApp
from duly.worker.failures import timeout
from duly.worker.status_table import NO_ANSWER, NOBODY, STOPPED, RunningStep, StatusTable

CrashKind = Literal["crash", "memory", "sigkill"]


@dataclass
class DeathReport:
    executor: str
    outcomes: list[Commit]
    # For its other claims: why they were interrupted, and whether that counts to `max_crashes`.
    cause: str | None
    charged: bool = False


def after_crash(
    executor: str, table: StatusTable, app: WorkerApp, cause: str, how: CrashKind
) -> DeathReport:
    """Count the crash against the step that was alone in the process, or executing at the time.

    If that is not known, every step on the event loop is a suspect. A suspect is moved to a process
    of its own, but only after `suspect` such crashes, since hundreds would queue for a few processes.
    """
    steps, shared = list(table.running_steps()), table.is_async
    # Which step was executing says nothing if the process was killed from outside.
    culprit = [step for step in steps if step.row == table.running and how == "crash"]
    outcomes = []
    for step in culprit or steps:
        crashes = step.claim.crashes + 1
        is_last = crashes >= app.definitions[step.step].policy.max_crashes
        outcome: Outcome = {"suspect": 4 if how == "sigkill" else 2}
        if len(steps) == 1:
            outcome = {"charged": True, "alone": shared and how != "sigkill"}
        elif culprit:  # it may have been another step's thread, so this crash must not fail it
            outcome = {"charged": not is_last, "alone": True}
        outcomes.append(Commit(step.claim, **outcome | {"outcome": "interrupted", "reason": cause}))
    return DeathReport(executor, outcomes, cause, charged=not outcomes)


def after_kill(
    executor: str, table: StatusTable, app: WorkerApp, is_cancelled: Callable[[RunningStep], bool]
) -> DeathReport:
    """The supervisor has killed it to stop an overdue or cancelled step. The others run again."""
    steps, now = list(table.running_steps()), time.monotonic()
    cause = "the process that it shared had to be killed"
    outcomes = []
    for step in steps:
        blocks = step.row == table.blocker or step.phase == STOPPED
        if is_cancelled(step):
            outcomes.append(Commit(step.claim, outcome="stopped"))
        elif step.deadline <= now and (blocks or table.blocker == NOBODY or len(steps) == 1):
            policy = app.definitions[step.step].policy
            outcomes.append(timeout(step.claim, step.step, policy, step.limit))
        elif blocks or (step.deadline <= now and table.blocker == NO_ANSWER):
            # It may only have been held up by another step. Running it alone will tell.
            outcomes.append(Commit(step.claim, outcome="interrupted", reason=cause, alone=True))
    return DeathReport(executor, outcomes, cause)
