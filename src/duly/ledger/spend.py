"""What a run has cost: the total in its record, and each of its charges. Budgets books them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from duly.history import Store
from duly.ledger import keys, scans
from duly.ledger.connection import Connection

# Callers deal in dollars. The ledger counts in billionths of a dollar, which add up exactly.
SCALE = {"usd": 10**9, "unpriced": 1}
_QUICK_FIELDS = 10_000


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


@dataclass
class Total:
    usd: float = 0  # all that has a price, and so counts against caps
    tokens: int = 0
    unpriced: int = 0  # tokens whose cost is not known
    calls: int = 0
    unconfirmed: float = 0  # the part of `usd` that is only the worst case of unanswered calls
    cache_saving: float = 0
    batch_saving: float = 0
    reserved: float = 0  # the part of `unconfirmed` for calls under way, if those were looked up

    @classmethod
    def of(cls, account: Mapping[str, int]) -> "Total":
        tokens, unpriced, calls = (
            int(account.get(name, 0)) for name in ("tokens", "unpriced", "calls")
        )
        amounts = ("usd", "unconfirmed", "cache_saving", "batch_saving")
        usd, *others = (account.get(name, 0) / SCALE["usd"] for name in amounts)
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


class Charge(NamedTuple):
    address: str
    attempt: int
    at: float
    uses: list[Use]
    unsettled: bool  # it stands at its worst case


class Spend:
    def __init__(self, connection: Connection, store: Store) -> None:
        self._connection, self._store = connection, store

    def charges(self, run: str) -> list[Charge]:
        """Return a run's own charges, oldest first."""
        return _charges(self._scan(run, "charge:*"))

    def some_charges(self, run: str) -> tuple[list[Charge], bool]:
        """Return the charges that a quick look finds, and whether those are all."""
        whole = self._connection.call("HLEN", keys.RUN + run) <= _QUICK_FIELDS
        return _charges(self._scan(run, "charge:*", None if whole else 2)), whole

    def _scan(self, run: str, pattern: str, pages: int | None = None) -> dict[str, Any]:
        return dict(scans.of_run(self._connection, self._store, run, pattern, pages))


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
