"""OAuth access tokens for the clients in `[oauth]`, refreshed by one worker at a time.

A provider may replace the refresh token at each use, so the latest is kept twice: on the disk of the
host that got it, and in the ledger for all the others. Both are sealed with a key made from the first
refresh token, which only the workers' environment holds.
"""

import base64
import hashlib
import time
import uuid
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

from duly import atomic, extras
from duly.agents.rules import Rules, current_rules
from duly.celery import registry
from duly.celery.steps import step
from duly.errors import DulyError, NotFound, suggest
from duly.ledger import Ledger
from duly.policies.files import expand
from duly.policies.needs import unset
from duly.runtime.attempt import current
from duly.secrets import learn, storable
from duly.workspace import Workspace

_MARGIN = 300  # seconds of life that a token has left when it is replaced, or half if that is less
_UNTOLD_LIFE = 900
_REQUEST_SECONDS, _TURN_SECONDS, _LOOK_SECONDS = 15, 60, 0.1


class TokenRefused(DulyError):
    """An OAuth provider gave no new access token."""


class _Token(BaseModel):
    serial: int = 0
    refresh: str
    access: str = ""
    stale_at: float = 0


def oauth_token(name: str) -> str:
    """Return a live access token for `[oauth.NAME]`. It may wait: from async code, use a thread."""
    return _Login(name, current_rules()).token()


@step(name="duly.refresh_tokens")
def refresh_tokens() -> list[str]:
    """Refresh each token that is set up and due, so that none lapses for want of use. Return their names."""
    logins = current_rules().settings.oauth
    names, refusals = sorted(name for name in logins if not unset(logins[name])), []
    for name in names:
        try:
            oauth_token(name)
        except DulyError as error:
            refusals.append(str(error))
    if refusals:
        raise TokenRefused(" ".join(refusals))
    return names


class _Login:
    def __init__(self, name: str, rules: Rules) -> None:
        extras.require("oauth", "An OAuth login")
        from cryptography.fernet import Fernet

        if name not in (clients := rules.settings.oauth):
            raise NotFound(f"policies/ has no table [oauth.{name}].{suggest(name, clients)}")
        self._name, given = name, clients[name].model_dump(exclude_none=True)
        self._client = {key: expand(text, f"[oauth.{name}]") for key, text in given.items()}
        first = self._client["refresh_token"]
        learn(self._client.get("client_secret"), f"the secret of {name}")
        key = hashlib.sha256(f"duly oauth {first}".encode()).digest()
        self._seal = Fernet(base64.urlsafe_b64encode(key))
        # Signing in again gives a new first token, and with it a fresh start.
        self._id = hashlib.sha256(key).hexdigest()[:24]
        self._file = Workspace(rules.root).private("tokens") / self._id
        attempt = current.get()  # an executor's ledger waits out an outage
        self._ledger: Ledger = (
            attempt.context.ledger if attempt else registry.current_engine().ledger
        )

    def token(self) -> str:
        tokens, holder, now = self._ledger.tokens, uuid.uuid4().hex, self._ledger.history.now
        while (token := self._latest()).stale_at <= now():
            if not tokens.take_turn(self._id, holder, _TURN_SECONDS):
                time.sleep(_LOOK_SECONDS)
                continue
            try:
                # The turn before this one may have ended since the last look.
                if (token := self._latest()).stale_at <= now():
                    token = self._refresh(token)
                break
            finally:
                tokens.end_turn(self._id, holder)
        return token.access

    def _latest(self) -> _Token:
        shared = self._open(self._ledger.tokens.read(self._id))
        own = self._open(self._file.read_bytes() if self._file.exists() else None)
        if own.serial > shared.serial:  # its worker died before the ledger had it
            self._ledger.tokens.store(self._id, self._file.read_bytes(), own.serial)
        return self._learned(max(shared, own, key=lambda token: token.serial))

    def _open(self, sealed: bytes | None) -> _Token:
        if not sealed:
            return _Token(refresh=self._client["refresh_token"])
        return _Token.model_validate_json(self._seal.decrypt(sealed))

    def _refresh(self, old: _Token) -> _Token:
        now = self._ledger.history.now()
        reply = self._request(old.refresh)
        life = _UNTOLD_LIFE
        with suppress(KeyError, TypeError, ValueError):
            life = int(reply["expires_in"])
        token = _Token(
            serial=old.serial + 1,
            refresh=reply.get("refresh_token") or old.refresh,
            access=reply["access_token"],
            stale_at=now + life - min(_MARGIN, life / 2),
        )
        sealed = self._seal.encrypt(self._learned(token).model_dump_json().encode())
        try:
            atomic.write(self._file, sealed)
        finally:  # a full disk must not lose it either
            self._ledger.tokens.store(self._id, sealed, token.serial)
        self._ledger.notices.clear(f"oauth:{self._name}")
        return token

    def _request(self, refresh_token: str) -> Any:
        import httpx2
        from authlib.integrations.httpx_client import OAuth2Client, OAuthError

        client, secret = self._client, self._client.get("client_secret")
        method = f"client_secret_{client['auth']}" if secret else "none"
        try:
            with OAuth2Client(
                client["client_id"],
                secret,
                token_endpoint_auth_method=method,
                timeout=_REQUEST_SECONDS,
            ) as http:
                reply = http.refresh_token(client["token_url"], refresh_token=refresh_token)
        except OAuthError as error:
            text = (
                f"the provider of [oauth.{self._name}] refuses to refresh its token "
                f"({storable(str(error), 300)}). Sign in again, set the new refresh_token, and "
                "restart the workers"
            )
            self._ledger.notices.post(f"oauth:{self._name}", self._name, text)
            raise TokenRefused(f"T{text[1:]}.") from None
        except (httpx2.HTTPError, ValueError) as error:
            raise TokenRefused(f"[oauth.{self._name}] got no token: {error}") from None
        if "access_token" not in reply:
            raise TokenRefused(f"[oauth.{self._name}] got no token. Check its token_url.")
        return reply

    def _learned(self, token: _Token) -> _Token:
        learn(token.access, f"the access token of {self._name}")
        learn(token.refresh, f"the refresh token of {self._name}")
        return token
