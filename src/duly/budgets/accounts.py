"""The accounts of the workspace and of each job and flow: reserving against caps, and settling.

    duly:spend:PERIOD   hash   NAME, or "" for the workspace -> what counts against its caps
    duly:costs:DAY      hash   "NAME MODEL" -> what it spent. NAME -> its runs (both expire)
    duly:reserved       hash   TOKEN -> a reservation that is not settled, and whose it is
    duly:holds          hash   a model or a provider -> why no call may go to it, and until when

Each charge is also kept with its run, where ledger/spend.py reads it.
"""

import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple
from zoneinfo import ZoneInfo

from pydantic_core import from_json

from duly.budgets.spend_copy import Balances
from duly.config.durations import midnight
from duly.ledger import Ledger, keys, replies
from duly.ledger.connection import Request
from duly.ledger.records import Claim
from duly.ledger.scripts import Script
from duly.ledger.spend import SCALE, Total, Use
from duly.ledger.work import ClaimLost

Unit = Literal["usd", "unpriced"]  # dollars, or the tokens of models that have no price
WORKSPACE = ""  # the owner of the accounts that every charge goes to


class Payer(NamedTuple):
    """Whose accounts a charge goes to: a step's run, the runs above it, and their names."""

    claim: Claim
    executor: str
    runs: Mapping[str, str]  # id -> name, from the step's own run outwards
    zone: ZoneInfo


class Cap(NamedTuple):
    owner: str  # a job's or flow's name, or WORKSPACE
    period: str  # "run", "day", "week" or "month"
    unit: Unit
    limit: float
    alert: str
    run: str = ""  # for the period "run"


class Need(NamedTuple):
    most: float
    least: float


class Hold(NamedTuple):
    """Keeps all workers from a model or provider. With an `alert`, until a probe has succeeded."""

    name: str
    reason: str
    seconds: float
    alert: str | None = None


@dataclass
class Reservation:
    run: str
    token: str
    granted: dict[Unit, float]
    key: str


@dataclass
class Refusal:
    kind: Literal["held", "busy", "over"]  # busy: calls in flight may yet leave room
    reason: str = ""
    seconds: float = 0
    cap: Cap | None = None
    spent: float = 0
    lasting: bool = False  # the calls that keep it busy may take hours
    needed: float = 0  # the call's worst case, in the cap's unit


@dataclass
class Day:
    """What one job or flow spent on one day, with its children."""

    models: dict[str, Total] = field(default_factory=dict)
    runs: int = 0  # that spent anything
    unscheduled: int = 0  # those of them that no slot started
    samples: int = 0

    @cached_property
    def total(self) -> Total:
        return Total.sum(self.models.values())


class UnderWay(NamedTuple):
    """A call that is reserved, and whose answer may yet come."""

    run: str
    name: str  # of its outermost run
    day: date
    model: str
    usd: float


class SpendReply(replies.Reply, total=False):
    # "busy": calls in flight may yet leave room. "clock": the caller has named the wrong day.
    outcome: Literal["go", "booked", "held", "busy", "over", "clock", "stale"]
    granted: dict[str, Any]
    cap: int  # which of the request's, from 1
    spent: int
    lasting: bool  # with "busy": the calls that are in the way may take hours
    reason: str
    delay: int
    now: int
    accounts: dict[str, dict[str, dict[str, int]]]  # those that it has changed; see spend_copy.py


class UnderWayReply(replies.Reply):
    cursor: str  # "0" after the last page
    calls: dict[str, tuple[str, str, str, str, int]]  # by their tokens; see UnderWay


_RESERVE, _SETTLE = Script("reserve", SpendReply), Script("settle", SpendReply)
_CHARGE, _UNDER_WAY = Script("charge", SpendReply), Script("under_way", UnderWayReply)


class Accounts:
    def __init__(self, ledger: Ledger) -> None:
        self._connection = ledger.connection

    def reserve(
        self,
        payer: Payer,
        model: str,
        needs: Mapping[Unit, Need],
        caps: Sequence[Cap],
        holds: Sequence[str] = (),
        key: str = "",
        kept_by: str | None = None,
    ) -> Reservation | Refusal:
        """Book a call's worst case. A hold lasts only for the `key`, a digest, that met with it.

        A reservation ends with its claim, unless it is `kept_by` a key of the ledger. That key is
        then its token, so that a later attempt finds it; lua/reserve.lua has the rest.
        """
        claim, token = payer.claim, kept_by or uuid.uuid4().hex
        caps = [cap for cap in caps if cap.unit in needs]
        request = {"executor": payer.executor, "entry": claim.entry, "attempt": claim.attempt}
        request |= {"token": token, "model": model, "holds": holds, "key": key}
        request |= {"kept_by": kept_by} if kept_by else {}
        request["needs"] = {
            unit: {"most": _whole(need.most, unit), "least": _whole(need.least, unit)}
            for unit, need in needs.items()
        }
        reply = self._run(_RESERVE, request, payer, caps)
        if (outcome := reply["outcome"]) == "stale":
            raise ClaimLost
        if outcome == "held":
            return Refusal("held", reply["reason"], reply["delay"] / 1000)
        if outcome in ("busy", "over"):
            cap = caps[int(reply["cap"]) - 1]
            spent = reply["spent"] / SCALE[cap.unit]
            needed = needs[cap.unit].most
            return Refusal(outcome, cap=cap, spent=spent, lasting="lasting" in reply, needed=needed)
        granted = {unit: reply["granted"][unit] / SCALE[unit] for unit in needs}
        return Reservation(claim.run, token, granted, key)

    def settle(
        self,
        reservation: Reservation,
        uses: Sequence[Use] | None,
        *,
        answered: bool = False,
        hold: Hold | None = None,
    ) -> Balances:
        """Say what a call cost. With None that is not known, and its worst case stands."""
        request: Request = {
            "run": reservation.run,
            "token": reservation.token,
            "answered": answered,
        }
        if uses is not None:
            request["uses"] = list(map(as_written, uses))
        if hold:
            request["hold"] = {"name": hold.name, "reason": hold.reason, "key": reservation.key}
            request["hold"] |= {"length": round(hold.seconds * 1000), "alert": hold.alert or False}
        return dict(self._connection.run(_SETTLE, request).get("accounts", {}))

    def charge(self, payer: Payer, use: Use) -> Balances:
        """Book what has been spent already."""
        claim = payer.claim
        request = {"run": claim.run, "address": claim.address, "attempt": claim.attempt}
        request |= {"token": uuid.uuid4().hex, "use": as_written(use)}
        return dict(self._run(_CHARGE, request, payer).get("accounts", {}))

    def days(self, days: Sequence[date]) -> dict[str, dict[date, Day]]:
        """Return what each name spent on each of those days on which it spent anything."""
        found: dict[str, dict[date, Day]] = {}
        replies = self._connection.pipeline([("HGETALL", f"{keys.COSTS}{day}") for day in days])
        for day, reply in zip(days, replies, strict=True):
            for name, spent in _day(tuple(reply)).items():
                found.setdefault(name, {})[day] = spent
        return found

    def under_way(self) -> list[UnderWay]:
        """Leave out the calls that a crash, a time limit or a cancellation has left unsettled."""
        found, cursor = dict[str, UnderWay](), "0"
        while True:
            reply = self._connection.run(_UNDER_WAY, {"cursor": cursor})
            for token, (run, name, day, model, usd) in dict(reply["calls"]).items():
                when = date.fromisoformat(day)
                found[token] = UnderWay(run, name, when, model, usd / SCALE["usd"])
            if (cursor := reply["cursor"]) == "0":
                return list(found.values())

    def so_far(self, owner: str, today: date) -> dict[str, Total]:
        """Return what counts against an owner's caps for this day, week and month."""
        periods = periods_of(today)
        texts = self._connection.pipeline(
            [("HGET", keys.SPEND + x, owner) for x in periods.values()]
        )
        return {
            x: Total.of(from_json(text or b"{}")) for x, text in zip(periods, texts, strict=True)
        }

    def has_reached(self, owner: str, today: date, period: str, unit: Unit, limit: float) -> bool:
        """Whether a cap is spent, or has refused a call for which too little of it was left."""
        text = self._connection.call("HGET", keys.SPEND + periods_of(today)[period], owner)
        account, most = from_json(text or b"{}"), _whole(limit, unit)
        return bool(account.get(f"told_{unit}") == most or account.get(unit, 0) >= max(1, most))

    def _run(
        self, script: Script[SpendReply], request: Request, payer: Payer, caps: Sequence[Cap] = ()
    ) -> SpendReply:
        names = list(payer.runs.values())
        now = (self._connection.clock or time.time)()
        while True:
            today = datetime.fromtimestamp(now, payer.zone).date()
            periods = periods_of(today)
            request["caps"] = [_cap(cap, periods) for cap in caps]
            request["payer"] = {
                "runs": list(payer.runs),
                "name": names[-1],
                "owners": [WORKSPACE, *dict.fromkeys(names)],
                "periods": periods,
                "from": midnight(today, payer.zone) * 1000,
                "to": midnight(today + timedelta(1), payer.zone) * 1000,
            }
            if (reply := self._connection.run(script, request)).get("outcome") != "clock":
                return reply
            now = reply["now"] / 1000  # by the ledger's clock it is another day


@lru_cache(maxsize=256)  # a page that stays open asks again, and only today has changed
def _day(pairs: tuple[bytes, ...]) -> dict[str, Day]:
    found: dict[str, Day] = {}
    for label, text in zip(pairs[::2], pairs[1::2], strict=True):
        (name, _, model), line = label.decode().partition(" "), from_json(text)
        entry = found.setdefault(name, Day())
        if not model:
            for counter, count in line.items():
                setattr(entry, counter, int(count))
        elif line:
            entry.models[model] = Total.of(line)
    return found


def periods_of(day: date) -> dict[str, str]:
    return {"day": str(day), "week": f"{day:%G-W%V}", "month": f"{day:%Y-%m}"}


def _whole(amount: float, unit: Unit) -> int:
    return round(amount * SCALE[unit])


def _cap(cap: Cap, periods: Mapping[str, str]) -> dict[str, object]:
    account = {"run": cap.run} if cap.run else {"period": periods[cap.period], "owner": cap.owner}
    notice = f"budget:{cap.owner}:{cap.period}:{cap.unit}"
    limit = _whole(cap.limit, cap.unit)
    return {**account, "unit": cap.unit, "limit": limit, "notice": notice, "text": cap.alert}


def as_written(use: Use) -> dict[str, Any]:
    """Return a use as the scripts take it."""
    written: dict[str, object] = {"model": use.model, "input": use.input, "output": use.output}
    savings = {x: _whole(getattr(use, x), "usd") for x in ("cache_saving", "batch_saving")}
    others = {"cached": use.cached, "batch": use.batch, **savings}
    written |= {name: value for name, value in others.items() if value}
    if use.usd is None:  # at least one token, or the cost would pass for nothing
        return written | {"unpriced": max(1, use.input + use.output)}
    return written | {"usd": _whole(use.usd, "usd")}
