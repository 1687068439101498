"""What becomes of each step of an executor that has died, or been killed."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from duly.ledger.work import Commit
from duly.runtime.failures import timeout
from duly.runtime.program import Program
from duly.runtime.status_table import NOBODY, SILENT, STOPPED, RunningStep, StatusTable

KindOfDeath = Literal["crash", "memory", "sigkill"]


@dataclass
class DeathReport:
    """The report on a dead executor. `cause` and `charged` go for the claims that have no outcome."""

    executor: str
    outcomes: list[Commit]
    cause: str | None
    charged: bool = False


def _report(running_step: RunningStep, **report: object) -> Commit:
    return Commit(
        running_step.claim.run, running_step.claim.address, running_step.claim.attempt, **report
    )


def after_crash(
    executor: str, table: StatusTable, program: Program, cause: str, how: KindOfDeath
) -> DeathReport:
    """Charge a crash to the step that had the process to itself, or whose turn on the loop it was.

    Otherwise nobody knows whose it is, and all are only suspects. Those leave the loop to go on alone.
    That makes hundreds of steps queue for a few processes, so it takes several such deaths.
    """
    running_steps, shared = list(table.running_steps()), table.rows > 1
    # Whose turn it was at a kill is mere chance.
    culprit = [
        running_step
        for running_step in running_steps
        if running_step.row == table.running and how == "crash"
    ]
    outcomes = []
    for running_step in culprit or running_steps:
        crashes = running_step.claim.crashes + 1
        is_last = crashes >= program.routines[running_step.step].policy.max_crashes
        outcome: dict[str, object] = {"suspect": 4 if how == "sigkill" else 2}
        if len(running_steps) == 1:
            outcome = {"charged": True, "alone": shared and how != "sigkill"}
        elif culprit:  # another step's thread may have crashed in its turn, so this fails no step
            outcome = {"charged": not is_last, "alone": True}
        outcomes.append(_report(running_step, outcome="interrupted", reason=cause, **outcome))
    return DeathReport(executor, outcomes, cause, charged=not outcomes)


def after_kill(
    executor: str, table: StatusTable, program: Program, is_cancelled: Callable[[RunningStep], bool]
) -> DeathReport:
    """The supervisor has killed it over an overdue or cancelled step. Bystanders lose nothing."""
    running_steps, now = list(table.running_steps()), time.monotonic()
    cause = "the process that it shared had to be killed"
    outcomes = []
    for running_step in running_steps:
        blocks = running_step.row == table.blocker or running_step.phase == STOPPED
        if is_cancelled(running_step):
            outcomes.append(_report(running_step, outcome="stopped"))
        elif running_step.deadline <= now and (
            blocks or table.blocker == NOBODY or len(running_steps) == 1
        ):
            policy = program.routines[running_step.step].policy
            outcomes.append(
                timeout(running_step.claim, running_step.step, policy, running_step.limit)
            )
        elif blocks or (running_step.deadline <= now and table.blocker == SILENT):
            # A suspect: in a process of its own, its time limit speaks of it alone.
            outcomes.append(_report(running_step, outcome="interrupted", reason=cause, alone=True))
    return DeathReport(executor, outcomes, cause)
