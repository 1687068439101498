"""A step's dealings with its budgets: reserve before a call, and settle after it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NoReturn
from zoneinfo import ZoneInfo

from duly.agents.errors import BudgetExceeded
from duly.agents.rules import current_rules
from duly.errors import InvalidValue
from duly.ledger import Ledger, Record, spend_copy
from duly.ledger.spend import (
    WORKSPACE,
    Cap,
    Hold,
    Need,
    Payer,
    Refusal,
    Reservation,
    Unit,
    Use,
)
from duly.policies.budgets import dollars
from duly.runtime.attempt import Pause
from duly.runtime.context import current_attempt
from duly.secrets import storable

_BUSY_SECONDS = 5  # that a step is parked for while calls in flight hold the room that it needs


class Meter:
    """Making one reads files and the ledger, and so do its methods: keep them off an event loop."""

    def __init__(self) -> None:
        self.rules, self._attempt = current_rules(), current_attempt()
        self.settings = self.rules.settings
        context, claim = self._attempt.context, self._attempt.claim
        self._spend = context.ledger.spend
        self.runs = _lineage(context.ledger, claim.run)
        names = {run: record["name"] for run, record in self.runs.items()}
        self._payer = Payer(claim, context.client.executor, names, ZoneInfo(self.settings.tz))

    @property
    def outermost(self) -> Record:
        """The run that all of this is work for."""
        return next(reversed(self.runs.values()))

    @cached_property
    def caps(self) -> list[Cap]:
        return list(self._caps())

    def reserve(
        self, model: str, needs: Mapping[Unit, Need], holds: Sequence[str], key: str = ""
    ) -> Reservation | Refusal:
        return self._spend.reserve(self._payer, model, needs, self.caps, holds, key)

    def settle(
        self,
        reservation: Reservation,
        uses: Sequence[Use] | None,
        *,
        answered: bool = False,
        hold: Hold | None = None,
    ) -> None:
        self._copy(self._spend.settle(reservation, uses, answered=answered, hold=hold))
        for use in uses or ():
            self._note(use)

    def charge(self, use: Use) -> None:
        self._copy(self._spend.charge(self._payer, use))
        self._note(use)

    def stop(self, refusal: Refusal) -> NoReturn:
        """Fail the step at a cap. For anything that passes by itself, park it."""
        if refusal.kind == "over" and refusal.cap:
            spent = _amount(refusal.spent, refusal.cap.unit)
            room = "and too little left for the most that its next call could cost"
            raise BudgetExceeded(f"With {spent} spent, {room}, {refusal.cap.alert}.")
        reason = refusal.reason or "waiting for calls in flight to leave room in the budget"
        delay = math.ceil((refusal.seconds or _BUSY_SECONDS) * 1000)
        raise Pause(outcome="doubt", reason=reason, delay=delay, held=refusal.kind == "held")

    def _caps(self) -> Iterator[Cap]:
        shared, outermost = self.settings.budget, next(reversed(self.runs))
        for run, name in self._payer.runs.items():
            budget = self.rules.budget(name)
            if run == outermost:  # the workspace's caps for a run are for those that set none
                unset = {x for x in ("run", "run_tokens") if getattr(budget, x) is None}
                budget = budget.model_copy(update=shared.model_dump(include=unset))
            yield from (_cap(name, option, limit, run) for option, limit in budget.caps().items())
        for option, limit in shared.caps().items():
            if not option.startswith("run"):
                yield _cap(WORKSPACE, option, limit, "")

    def _copy(self, accounts: spend_copy.Accounts) -> None:
        if not self._attempt.context.ledger.link.clock:  # a test's or a simulation's is not real
            spend_copy.write(self.rules.root / ".duly" / "spend", accounts)

    def _note(self, use: Use) -> None:
        tokens = f"{use.input:,} tokens in, {use.output:,} out, " * bool(use.input or use.output)
        cost = "cost unknown" if use.usd is None else dollars(use.usd)
        self._attempt.log.add("info", f"{use.model}: {tokens}{cost}")


def record_spend(usd: float, what: str) -> None:
    """Count money that the calling step has spent on `what`, in budgets and in `duly costs`.

    Each call counts, so make it inside the `checkpoint` or `once` that holds the purchase.
    """
    if not (0 <= usd < 1e5 and what.strip()):
        raise InvalidValue(
            f"record_spend({usd!r}, {what!r}) needs dollars, from 0 to 100,000, and what they bought."
        )
    Meter().charge(Use(storable(what, 100), float(usd)))


@lru_cache(maxsize=1024)
def _lineage(ledger: Ledger, run: str) -> dict[str, Record]:
    """Return a run and those above it. Only what never changes is read from these records."""
    record = ledger.runs.find(run)
    if not record:
        return {}
    parent = record.get("parent", "").partition(" ")[2]
    return {run: record} | (_lineage(ledger, parent) if parent else {})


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
