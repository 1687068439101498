"""Meters what a step spends: it reserves an amount before a paid call, and settles it afterwards."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NoReturn
from zoneinfo import ZoneInfo

from duly.budgets import spend_copy
from duly.budgets.accounts import (
    WORKSPACE,
    Accounts,
    Cap,
    Hold,
    Need,
    Payer,
    Refusal,
    Reservation,
    Unit,
)
from duly.budgets.app import flow_budget
from duly.budgets.settings import Budget, BudgetOptions, BudgetSettings
from duly.celery import registry
from duly.celery.app import current_engine
from duly.celery.flows import Flow
from duly.errors import Final, InvalidValue
from duly.jobs.run_info import lineage, policy_of
from duly.ledger import RunRecord
from duly.ledger.spend import Use
from duly.operations.formatting import dollars
from duly.secrets import storable
from duly.worker.attempt import EndAttempt
from duly.worker.context import current_attempt, refuse_in_function

_BUSY_SECONDS = 5  # for which a step is put off while other calls have its budget reserved
_BATCH_SECONDS = 1800  # likewise if they are in a batch, whose end wakes it sooner


class BudgetExceeded(Final):
    """The next call could take a run, a job or the workspace past its budget."""


class Meter:
    """The current step's budgets. Making one and its methods all block, so keep them off an event loop."""

    def __init__(self) -> None:
        self.config, self._attempt = current_engine().config, current_attempt()
        self._settings = self.config.settings.of(BudgetSettings)
        context, claim = self._attempt.context, self._attempt.claim
        self._accounts = Accounts(context.ledger)
        self._runs = lineage(context.ledger, claim.run)
        names = {run: record["name"] for run, record in self._runs.items()}
        self._payer = Payer(claim, context.client.executor, names, ZoneInfo(self._settings.tz))

    @property
    def root_run(self) -> RunRecord:
        """The step's run, or in a child flow its topmost ancestor."""
        return next(reversed(self._runs.values()))

    def reserve(
        self,
        model: str,
        needs: Mapping[Unit, Need],
        holds: Sequence[str],
        key: str = "",
        kept_by: str | None = None,
    ) -> Reservation | Refusal:
        return self._accounts.reserve(self._payer, model, needs, self.caps, holds, key, kept_by)

    def settle(
        self,
        reservation: Reservation,
        uses: Sequence[Use] | None,
        *,
        answered: bool = False,
        hold: Hold | None = None,
    ) -> None:
        self.save_copy(self._accounts.settle(reservation, uses, answered=answered, hold=hold))
        for use in uses or ():
            self.log(use)

    def charge(self, use: Use) -> None:
        self.save_copy(self._accounts.charge(self._payer, use))
        self.log(use)

    def raise_for(self, refusal: Refusal, longest: float = math.inf) -> NoReturn:
        """Fail the step if it is over a cap. For any other refusal, put it off without using a retry."""
        if refusal.kind == "over" and refusal.cap:
            spent, needed = (_amount(x, refusal.cap.unit) for x in (refusal.spent, refusal.needed))
            # An outside agent that takes no cap reserves next to nothing.
            wanted = f" and {needed} to reserve for its next call" * (refusal.needed > 1e-6)
            raise BudgetExceeded(f"With {spent} spent{wanted}, {refusal.cap.alert}.")
        calls = "deferred calls" if refusal.lasting else "calls in flight"
        reason = refusal.reason or f"waiting for {calls} to leave room in the budget"
        seconds = refusal.seconds or (_BATCH_SECONDS if refusal.lasting else _BUSY_SECONDS)
        raise EndAttempt(
            outcome="snooze",
            reason=reason,
            delay=math.ceil(min(seconds, longest) * 1000),
            wakeable=refusal.kind == "held" or refusal.lasting,
        )

    @cached_property
    def caps(self) -> list[Cap]:
        caps: list[Cap] = []
        workspace, root = self._settings.budget, next(reversed(self._runs))
        for run, name in self._payer.runs.items():
            budget = budget_of(name)
            if run == root:  # the workspace's `run` caps are only defaults
                unset = {x for x in ("run", "run_tokens") if getattr(budget, x) is None}
                budget = budget.model_copy(update=workspace.model_dump(include=unset))
            caps += [_cap(name, option, limit, run) for option, limit in budget.caps().items()]
        shared = {k: limit for k, limit in workspace.caps().items() if not k.startswith("run")}
        return caps + [_cap(WORKSPACE, option, limit, "") for option, limit in shared.items()]

    def save_copy(self, accounts: spend_copy.Balances) -> None:
        """Keep the totals on disk too, unless a test or a simulation has set the clock."""
        if not self._attempt.context.ledger.connection.clock:
            spend_copy.write(self.config.root / ".duly" / "spend", accounts)

    def log(self, use: Use) -> None:
        cached = f" ({use.cached:,} cached)" * bool(use.cached)
        tokens = f"{use.input:,} tokens in{cached}, {use.output:,} out, " * bool(
            use.input or use.output
        )
        cost = "cost unknown" if use.usd is None else dollars(use.usd)
        self._attempt.log.add("info", f"{use.model}: {tokens}{cost}{' in a batch' * use.batch}")


def record_spend(usd: float, what: str) -> None:
    """Count money that the calling step has spent on `what`, in budgets and in `duly costs`.

    Each call counts, so make it inside the `checkpoint` or `once` that holds the purchase. It
    is counted after the fact, so a budget that it uses up stops only later model calls.
    """
    refuse_in_function("record_spend()")
    if not (0 <= usd < 1e5 and what.strip()):
        raise InvalidValue(
            f"record_spend({usd!r}, {what!r}) needs dollars, from 0 to 100,000, and what they bought."
        )
    Meter().charge(Use(storable(what, 100), float(usd)))


def budget_of(name: str) -> Budget:
    """Return a job's or a flow's own budget. A cap that a job does not set is its flow's."""
    job = policy_of(name)
    flow = registry.tasks.get((job and job.flow) or name)
    budget = flow_budget(flow.name, flow.plugin_options) if isinstance(flow, Flow) else Budget()
    own = job.of(BudgetOptions).budget if job else None
    return budget.model_copy(update=own.model_dump(exclude_none=True)) if own else budget


def _cap(owner: str, option: str, limit: float, run: str) -> Cap:
    period, _, tokens = option.partition("_")
    unit: Unit = "unpriced" if tokens else "usd"
    whose, where = (owner, f"for {owner}") if owner else ("the workspace", "in policies/")
    wait = "" if period == "run" else f" or wait for the next {period}"
    alert = (
        f"{whose} has reached its budget of {_amount(limit, unit)} a {period}, so its calls have "
        f"stopped. Raise `budget.{option}` {where}{wait}, and `duly retry` goes on from there"
    )
    return Cap(owner, period, unit, limit, alert, run if period == "run" else "")


def _amount(amount: float, unit: Unit) -> str:
    return dollars(amount) if unit == "usd" else f"{amount:,.0f} unpriced tokens"
