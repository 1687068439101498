"""Ids that every process derives alike, so that a report which is sent twice is the same report."""

import hashlib


def digest(*parts: object) -> str:
    """Return 32 hex digits."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def trace_id(run: str, created: int) -> str:
    """Two deployments may both have a run "backup@SLOT", so its id alone is not enough."""
    return digest(run, created)


def attempt_span_id(run: str, address: str, attempt: int) -> str:
    return digest(run, address, attempt)[:16]


def node_span_id(run: str, address: str, reopened: int | None) -> str:
    """For a node that runs no code, or for the run if `address` is empty. `duly retry` changes it."""
    return digest("node", run, address, reopened)[:16]
