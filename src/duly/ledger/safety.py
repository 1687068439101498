"""Refuses a server that could lose accepted work, unless the user has accepted that risk by name."""

import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from duly.errors import UsageError, suggest
from duly.ledger.activity import Activity
from duly.ledger.connection import Connection, without_secrets

SETTING = "DULY_ACCEPT_RISK"
"""Any of `eviction`, `no-persistence`, `replace-jobs` and `new-history`, with commas."""
_RISKS = ("eviction", "no-persistence", "replace-jobs", "new-history")


class Risk(NamedTuple):
    name: str
    problem: str
    command: str  # for redis-cli; it fixes the server


def accepted() -> set[str]:
    names = set(os.environ.get(SETTING, "").lower().replace(",", " ").split())
    for name in sorted(names - set(_RISKS)):
        raise UsageError(f"{SETTING} names {name!r}, which is no risk.{suggest(name, _RISKS)}")
    return names


def risks(info: Mapping[str, str], *, has_sentinels: bool) -> Iterator[Risk]:
    """Judge a server by its INFO. Under Sentinel it may lack a replica only just after a failover."""
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        problem = f"has maxmemory-policy {policy}, so when it is full it drops parts of the ledger"
        yield Risk("eviction", problem, "CONFIG SET maxmemory-policy noeviction")
    replicated = has_sentinels or int(info.get("connected_slaves", 0))
    if info.get("aof_enabled") == "0" and not replicated:
        problem = "has neither an append-only file nor a replica, so a restart loses runs"
        yield Risk("no-persistence", problem, "CONFIG SET appendonly yes appendfsync always")


def check(connection: Connection) -> None:
    allowed, info = accepted(), Activity(connection).server()
    found = [
        x
        for x in risks(info, has_sentinels=bool(connection.address.primary))
        if x.name not in allowed
    ]
    if found:
        commands = " and ".join(f"`{risk.command}`" for risk in found)
        names = ",".join(sorted({*allowed, *(risk.name for risk in found)}))
        raise UsageError(
            f"Redis at {without_secrets(connection.url)} {'. It '.join(x.problem for x in found)}. "
            f"In redis-cli, run {commands}, and then `CONFIG REWRITE`. Or, to accept the risk, "
            f"set {SETTING}={names}."
        )
