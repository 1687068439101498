"""Bearer tokens. Only digests are stored, so a copy of the ledger lets nobody in.

duly:token:/api   hash   a token's SHA-256 -> its Token

A restore leaves this key as it is. A revoked token stays in it, or the key could vanish with the
last one, and a restore would bring them all back.
"""

import hashlib
import re
import secrets
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Literal, get_args

from pydantic import TypeAdapter

from duly.errors import Conflict, InvalidValue, NotFound, suggest
from duly.graph.semaphores import parse_rate
from duly.ledger import Ledger, keys
from duly.ledger.connection import Command
from duly.operations import audit

Scope = Literal["read", "run", "manage"]  # each allows all that those before it do
SCOPES: tuple[Scope, ...] = get_args(Scope)
_KEY = keys.TOKEN + "/api"


@dataclass(frozen=True, kw_only=True)
class Grant:
    """What a caller may do."""

    name: str
    scope: Scope
    flows: tuple[str, ...] = ()  # the only flows and jobs that it may know of, if there are any
    agent: bool = False  # it may use only MCP, which has no way to approve anything

    def allows(self, scope: Scope) -> bool:
        return SCOPES.index(scope) <= SCOPES.index(self.scope)

    def sees(self, name: str) -> bool:
        return not self.flows or name in self.flows


@dataclass(frozen=True, kw_only=True)
class Token(Grant):
    rate: str | None = None  # of its requests to each web process
    created_at: datetime
    expires_at: datetime | None = None
    revoked_at: datetime | None = None

    def state(self, now: float) -> Literal["active", "expired", "revoked"]:
        has_expired = self.expires_at and self.expires_at.timestamp() <= now
        return "revoked" if self.revoked_at else "expired" if has_expired else "active"


_ADAPTER = TypeAdapter(Token)
parse = lru_cache(maxsize=1024)(_ADAPTER.validate_json)


def create(
    ledger: Ledger, grant: Grant, rate: str | None = None, seconds: float | None = None
) -> tuple[str, Token]:
    """Return the secret, which cannot be had again, and what is stored."""
    if not re.fullmatch(r"\w[\w.-]{0,99}", grant.name):
        raise InvalidValue(
            f"{grant.name!r} cannot be a token's name. Use up to 100 letters, digits, dots, dashes "
            "and underscores.",
            field="name",
        )
    try:
        parse_rate(rate or 1)
    except ValueError as error:
        raise InvalidValue(f"{rate!r}: {error}.", field="rate") from None
    now = _now(ledger)
    if any(x.name == grant.name and x.state(now.timestamp()) == "active" for x in listed(ledger)):
        raise Conflict(f"There is a token {grant.name!r}. Revoke it, or choose another name.")
    expires_at = None if seconds is None else now + timedelta(seconds=seconds)
    token = Token(**vars(grant), rate=rate, created_at=now, expires_at=expires_at)
    secret = f"duly_{secrets.token_hex(32)}"
    _store(ledger, {_digest(secret): token})
    detail = grant.scope + f", for {', '.join(grant.flows)}" * bool(grant.flows)
    audit.record(ledger, "token.create", grant.name, detail=detail)
    return secret, token


def listed(ledger: Ledger) -> list[Token]:
    return sorted(_by_digest(ledger).values(), key=lambda x: (x.name, x.created_at))


def revoke(ledger: Ledger, name: str) -> Token:
    live = {digest: x for digest, x in _by_digest(ledger).items() if not x.revoked_at}
    revoked = {k: replace(x, revoked_at=_now(ledger)) for k, x in live.items() if x.name == name}
    if not revoked:
        hint = suggest(name, {x.name for x in live.values()})
        raise NotFound(f"No token is named {name!r}, or it is revoked already.{hint}", field="name")
    _store(ledger, revoked)
    audit.record(ledger, "token.revoke", name)
    return max(revoked.values(), key=lambda x: x.created_at)


def lookup(secret: str) -> Command:
    """Return the command that reads a token, for `parse`."""
    return "HGET", _KEY, _digest(secret)


def _by_digest(ledger: Ledger) -> dict[str, Token]:
    pairs = ledger.connection.call("HGETALL", _KEY)
    return {k.decode(): parse(x) for k, x in zip(pairs[::2], pairs[1::2], strict=True)}


def _store(ledger: Ledger, tokens: dict[str, Token]) -> None:
    """A full server takes it too, so that nothing stands in the way of revoking one."""
    ledger.connection.store([("HSET", _KEY, k, _ADAPTER.dump_json(x)) for k, x in tokens.items()])


def _now(ledger: Ledger) -> datetime:
    return datetime.fromtimestamp(round(ledger.history.now(), 3), UTC)


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
