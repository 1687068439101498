"""Reads the calls and results of a function flow that is running, many in each round trip."""

from typing import Any

from pydantic_core import from_json

from duly.ledger import keys, scans
from duly.ledger.connection import Connection
from duly.ledger.records import CallRecord, Claim, ResultRecord


def calls(connection: Connection, claim: Claim, numbers: range) -> dict[int, CallRecord]:
    """Return calls by number, except any that was cancelled at once or that a retry has dropped."""
    found = _read(connection, claim, "call", numbers)
    return {number: call for number, call in zip(numbers, found, strict=True) if call}


def results(connection: Connection, claim: Claim, positions: range) -> list[ResultRecord]:
    return _read(connection, claim, "result", positions)


def _read(connection: Connection, claim: Claim, kind: str, numbers: range) -> list[Any]:
    prefix = f"{kind}:{claim.address}:{claim.input_generation}:"
    texts = scans.values(connection, keys.RUN + claim.run, [f"{prefix}{n}" for n in numbers])
    return [text and from_json(text) for text in texts]
