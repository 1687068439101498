"""What becomes of each step of an executor that has died, or been killed."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from duly.ledger.work import Commit
from duly.runtime.board import NOBODY, SILENT, STOPPED, Board, Sitting
from duly.runtime.failures import timeout
from duly.runtime.program import Program

Death = Literal["crash", "memory", "sigkill"]


@dataclass
class Burial:
    """The report on a dead executor. `cause` and `charged` go for the claims that have no verdict."""

    executor: str
    verdicts: list[Commit]
    cause: str | None
    charged: bool = False


def _report(sitting: Sitting, **report: object) -> Commit:
    return Commit(sitting.claim.run, sitting.claim.address, sitting.claim.attempt, **report)


def after_crash(executor: str, board: Board, program: Program, cause: str, how: Death) -> Burial:
    """Charge a crash to the step that had the process to itself, or whose turn on the loop it was.

    Otherwise nobody knows whose it is, and all are only suspects. Those leave the loop to go on alone.
    That makes hundreds of steps queue for a few processes, so it takes several such deaths.
    """
    sittings, shared = list(board.sittings()), board.seats > 1
    # Whose turn it was at a kill is mere chance.
    culprit = [sitting for sitting in sittings if sitting.seat == board.running and how == "crash"]
    verdicts = []
    for sitting in culprit or sittings:
        crashes = sitting.claim.crashes + 1
        is_last = crashes >= program.routines[sitting.step].policy.max_crashes
        verdict: dict[str, object] = {"suspect": 4 if how == "sigkill" else 2}
        if len(sittings) == 1:
            verdict = {"charged": True, "alone": shared and how != "sigkill"}
        elif culprit:  # another step's thread may have crashed in its turn, so this fails no step
            verdict = {"charged": not is_last, "alone": True}
        verdicts.append(_report(sitting, outcome="interrupted", reason=cause, **verdict))
    return Burial(executor, verdicts, cause, charged=not verdicts)


def after_kill(
    executor: str, board: Board, program: Program, is_cancelled: Callable[[Sitting], bool]
) -> Burial:
    """The warden has killed it over an overdue or cancelled step. Bystanders lose nothing."""
    sittings, now = list(board.sittings()), time.monotonic()
    cause = "the process that it shared had to be killed"
    verdicts = []
    for sitting in sittings:
        blocks = sitting.seat == board.blocker or sitting.phase == STOPPED
        if is_cancelled(sitting):
            verdicts.append(_report(sitting, outcome="stopped"))
        elif sitting.deadline <= now and (blocks or board.blocker == NOBODY or len(sittings) == 1):
            policy = program.routines[sitting.step].policy
            verdicts.append(timeout(sitting.claim, sitting.step, policy, sitting.limit))
        elif blocks or (sitting.deadline <= now and board.blocker == SILENT):
            # A suspect: in a process of its own, its time limit speaks of it alone.
            verdicts.append(_report(sitting, outcome="interrupted", reason=cause, alone=True))
    return Burial(executor, verdicts, cause)
