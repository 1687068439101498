"""Spend: reserving it against caps, settling it, and reading it back.

Callers deal in dollars and seconds. The scripts count in billionths of a dollar, which add up exactly.
"""

import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, timedelta
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple
from zoneinfo import ZoneInfo

from pydantic_core import from_json

from duly.history import Store
from duly.ledger import keys, replies, scans
from duly.ledger.connection import Connection, Request
from duly.ledger.records import Claim
from duly.ledger.replies import SpendReply
from duly.ledger.scripts import Script
from duly.ledger.spend_copy import Accounts
from duly.ledger.work import ClaimLost

Unit = Literal["usd", "unpriced"]  # dollars, or the tokens of models that have no price
WORKSPACE = ""  # the owner of the accounts that every charge goes to
_QUICK_FIELDS = 10_000
_SCALE = {"usd": 10**9, "unpriced": 1}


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


class Use(NamedTuple):
    """What was bought from one model, or from anything else that is paid for."""

    model: str
    usd: float | None  # None if it is not known
    input: int = 0
    output: int = 0
    cached: int = 0  # the part of `input` that was read from the provider's cache
    batch: bool = False
    cache_saving: float = 0  # dollars; below zero for a call that mostly wrote to the cache
    batch_saving: float = 0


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


@dataclass
class Total:
    usd: float = 0  # all that has a price, and so counts against caps
    tokens: int = 0
    unpriced: int = 0  # tokens whose cost is not known
    calls: int = 0
    unconfirmed: float = 0  # the part of `usd` that is only the worst case of unanswered calls
    cache_saving: float = 0
    batch_saving: float = 0
    reserved: float = 0  # the part of `unconfirmed` that `Spend.under_way` has, if it was asked

    @classmethod
    def of(cls, account: Mapping[str, int]) -> "Total":
        tokens, unpriced, calls = (
            int(account.get(name, 0)) for name in ("tokens", "unpriced", "calls")
        )
        amounts = ("usd", "unconfirmed", "cache_saving", "batch_saving")
        usd, *others = (account.get(name, 0) / _SCALE["usd"] for name in amounts)
        return cls(usd, tokens, unpriced, calls, *others)

    @classmethod
    def sum(cls, totals: Iterable["Total"]) -> "Total":
        rows = (vars(total).values() for total in totals)
        return cls(*map(sum, zip(*rows, strict=True)))

    @property
    def cost(self) -> float | None:
        return None if self.unpriced else round(self.usd, 9)

    @property
    def spent(self) -> float:
        """The most that has been spent, without what is only reserved."""
        return round(max(0, self.usd - self.reserved), 9)

    @property
    def known(self) -> float:
        """What has surely been spent."""
        return round(max(0, self.usd - self.unconfirmed), 9)

    def __add__(self, other: "Total") -> "Total":
        return Total.sum((self, other))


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


class Charge(NamedTuple):
    address: str
    attempt: int
    at: float
    uses: list[Use]
    unsettled: bool  # it stands at its worst case


class UnderWay(NamedTuple):
    """A call that is reserved, and whose answer may yet come."""

    run: str
    name: str  # of its outermost run
    day: date
    model: str
    usd: float


class Spend:
    def __init__(self, connection: Connection, store: Store) -> None:
        self._connection, self._store = connection, store
        self._lead = 0.0  # of the ledger's clock over this host's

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
        reply = self._run(replies.RESERVE, request, payer, caps)
        if (outcome := reply["outcome"]) == "stale":
            raise ClaimLost
        if outcome == "held":
            return Refusal("held", reply["reason"], reply["delay"] / 1000)
        if outcome in ("busy", "over"):
            cap = caps[int(reply["cap"]) - 1]
            spent = reply["spent"] / _SCALE[cap.unit]
            return Refusal(outcome, cap=cap, spent=spent, lasting="lasting" in reply)
        granted = {unit: reply["granted"][unit] / _SCALE[unit] for unit in needs}
        return Reservation(claim.run, token, granted, key)

    def settle(
        self,
        reservation: Reservation,
        uses: Sequence[Use] | None,
        *,
        answered: bool = False,
        hold: Hold | None = None,
    ) -> Accounts:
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
        return dict(self._connection.run(replies.SETTLE, request).get("accounts", {}))

    def charge(self, payer: Payer, use: Use) -> Accounts:
        """Book what has been spent already."""
        claim = payer.claim
        request = {"run": claim.run, "address": claim.address, "attempt": claim.attempt}
        request |= {"token": uuid.uuid4().hex, "use": as_written(use)}
        return dict(self._run(replies.CHARGE, request, payer).get("accounts", {}))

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
            reply = self._connection.run(replies.UNDER_WAY, {"cursor": cursor})
            for token, (run, name, day, model, usd) in dict(reply["calls"]).items():
                when = date.fromisoformat(day)
                found[token] = UnderWay(run, name, when, model, usd / _SCALE["usd"])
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

    def charges(self, run: str) -> list[Charge]:
        """Return a run's own charges, oldest first."""
        return _charges(self._scan(run, "charge:*"))

    def some_charges(self, run: str) -> tuple[list[Charge], bool]:
        """Return the charges that a quick look finds, and whether those are all."""
        whole = self._connection.call("HLEN", keys.RUN + run) <= _QUICK_FIELDS
        return _charges(self._scan(run, "charge:*", None if whole else 2)), whole

    def checkpoints(self, run: str, key: str) -> dict[str, Any]:
        """Return, by their steps' addresses, a run's small checkpoints of one key."""
        found = self._scan(run, f"checkpoint:*:{key}")
        return {name.split(":")[1]: value for name, value in found.items()}

    def children(self, run: str) -> dict[str, str]:
        """Return a run's child runs, whose spend is part of its own, by their steps' addresses."""
        steps = self._scan(run, "step:*").items()
        return {
            name.removeprefix("step:"): step["child"] for name, step in steps if "child" in step
        }

    def _scan(self, run: str, pattern: str, pages: int | None = None) -> dict[str, Any]:
        return dict(scans.of_run(self._connection, self._store, run, pattern, pages))

    def _run(
        self, script: Script[SpendReply], request: Request, payer: Payer, caps: Sequence[Cap] = ()
    ) -> SpendReply:
        names = list(payer.runs.values())
        while True:
            today = datetime.fromtimestamp(time.time() + self._lead, payer.zone).date()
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
            self._lead = reply["now"] / 1000 - time.time()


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


def midnight(day: date, zone: ZoneInfo) -> int:
    """Return when a day begins, in seconds since the epoch."""
    return int(datetime(day.year, day.month, day.day, tzinfo=zone).timestamp())


def periods_of(day: date) -> dict[str, str]:
    return {"day": str(day), "week": f"{day:%G-W%V}", "month": f"{day:%Y-%m}"}


def _whole(amount: float, unit: Unit) -> int:
    return round(amount * _SCALE[unit])


def _cap(cap: Cap, periods: Mapping[str, str]) -> dict[str, Any]:
    account = {"run": cap.run} if cap.run else {"period": periods[cap.period], "owner": cap.owner}
    notice = f"budget:{cap.owner}:{cap.period}:{cap.unit}"
    limit = _whole(cap.limit, cap.unit)
    return {**account, "unit": cap.unit, "limit": limit, "notice": notice, "text": cap.alert}


def as_written(use: Use) -> dict[str, Any]:
    """Return a use as the scripts take it."""
    written: dict[str, Any] = {"model": use.model, "input": use.input, "output": use.output}
    savings = {x: _whole(getattr(use, x), "usd") for x in ("cache_saving", "batch_saving")}
    others = {"cached": use.cached, "batch": use.batch, **savings}
    written |= {name: value for name, value in others.items() if value}
    if use.usd is None:  # at least one token, or the cost would pass for nothing
        return written | {"unpriced": max(1, use.input + use.output)}
    return written | {"usd": _whole(use.usd, "usd")}


def _charges(records: Mapping[str, dict[str, Any]]) -> list[Charge]:
    found = [
        Charge(x["address"], x["attempt"], x["at"] / 1000, _uses(x), "unsettled" in x)
        for x in records.values()
    ]
    return sorted(found, key=lambda charge: charge.at)


def _uses(charge: dict[str, Any]) -> list[Use]:
    return list(map(_use, charge["uses"]))


def _use(written: dict[str, Any]) -> Use:
    total, counts = Total.of(written), (written.get(x, 0) for x in ("input", "output", "cached"))
    read, wrote, cached = counts
    savings = (total.cache_saving, total.batch_saving)
    return Use(written["model"], total.cost, read, wrote, cached, "batch" in written, *savings)
