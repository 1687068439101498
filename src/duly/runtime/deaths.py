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


def _report(active: RunningStep, **report: object) -> Commit:
    return Commit(active.claim.run, active.claim.address, active.claim.attempt, **report)


def after_crash(
    executor: str, table: StatusTable, program: Program, cause: str, how: KindOfDeath
) -> DeathReport:
    """Charge a crash to the step that had the process to itself, or whose turn on the loop it was.

    Otherwise nobody knows whose it is, and all are only suspects. Those leave the loop to go on alone.
    That makes hundreds of steps queue for a few processes, so it takes several such deaths.
    """
    steps, shared = list(table.running_steps()), table.rows > 1
    # Whose turn it was at a kill is mere chance.
    culprit = [active for active in steps if active.row == table.running and how == "crash"]
    outcomes = []
    for active in culprit or steps:
        crashes = active.claim.crashes + 1
        is_last = crashes >= program.routines[active.step].policy.max_crashes
        outcome: dict[str, object] = {"suspect": 4 if how == "sigkill" else 2}
        if len(steps) == 1:
            outcome = {"charged": True, "alone": shared and how != "sigkill"}
        elif culprit:  # another step's thread may have crashed in its turn, so this fails no step
            outcome = {"charged": not is_last, "alone": True}
        outcomes.append(_report(active, outcome="interrupted", reason=cause, **outcome))
    return DeathReport(executor, outcomes, cause, charged=not outcomes)


def after_kill(
    executor: str, table: StatusTable, program: Program, is_cancelled: Callable[[RunningStep], bool]
) -> DeathReport:
    """The supervisor has killed it over an overdue or cancelled step. Bystanders lose nothing."""
    steps, now = list(table.running_steps()), time.monotonic()
    cause = "the process that it shared had to be killed"
    outcomes = []
    for active in steps:
        blocks = active.row == table.blocker or active.phase == STOPPED
        if is_cancelled(active):
            outcomes.append(_report(active, outcome="stopped"))
        elif active.deadline <= now and (blocks or table.blocker == NOBODY or len(steps) == 1):
            policy = program.routines[active.step].policy
            outcomes.append(timeout(active.claim, active.step, policy, active.limit))
        elif blocks or (active.deadline <= now and table.blocker == SILENT):
            # A suspect: in a process of its own, its time limit speaks of it alone.
            outcomes.append(_report(active, outcome="interrupted", reason=cause, alone=True))
    return DeathReport(executor, outcomes, cause)
