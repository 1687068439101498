"""Starts a throwaway ledger from where a real one stands."""

from datetime import date

from pydantic_core import from_json, to_json

from duly.ledger import keys, scans
from duly.ledger.link import Link
from duly.ledger.spend import periods_of


def copy(source: Link, target: Link, today: date) -> None:
    """Copy pauses, staggering, and what counts against the budgets. `source` is only read."""
    target.pipeline([("SADD", keys.PAUSED, name) for name in source.call("SMEMBERS", keys.PAUSED)])
    for key in (keys.STAGGER, *(keys.SPEND + period for period in periods_of(today).values())):
        for page in filter(None, scans.pages(source, key)):
            kept = ((k, v if key == keys.STAGGER else _settled(v)) for k, v in page.items())
            target.call("HSET", key, *(x for pair in kept for x in pair))


def _settled(account: bytes) -> bytes:
    """Leave out the marks of calls in flight and of alerts, which nothing here would clear."""
    amounts = from_json(account).items()
    return to_json({name: x for name, x in amounts if not name.startswith(("held_", "told_"))})
