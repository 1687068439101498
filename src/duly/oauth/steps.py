"""OAuth access tokens for the clients in `[oauth]`, refreshed by one worker at a time.

A provider may replace the refresh token at each use, so the latest is kept twice: on the disk of the
host that got it, and in the ledger for all the others. Both are encrypted with a key made from the first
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
from duly.celery.app import current_engine
from duly.celery.steps import step
from duly.config.files import expand
from duly.config.needs import unset
from duly.config.workspace import Workspace
from duly.errors import DulyError, NotFound, suggest
from duly.ledger import Ledger
from duly.oauth.settings import OAuthSettings
from duly.oauth.tokens import Tokens
from duly.secrets import learn, storable
from duly.worker.attempt import current

_MARGIN = 300  # a token is refreshed so many seconds before it expires, or halfway if that is later
_DEFAULT_LIFETIME = 900  # if the provider gives no `expires_in`
_REQUEST_SECONDS, _LOCK_SECONDS, _POLL_SECONDS = 15, 60, 0.1


class TokenRefused(DulyError):
    """An OAuth provider gave no new access token."""


class TokenUnavailable(TokenRefused, ConnectionError):
    """The provider is down or busy, so a step that retries a ConnectionError retries this too."""


class _Token(BaseModel):
    serial: int = 0
    refresh: str
    access: str = ""
    stale_at: float = 0


def oauth_token(name: str) -> str:
    """Return a live access token for `[oauth.NAME]`. It may wait: from async code, use a thread.

    One worker at a time refreshes a token that has five minutes left. If the provider is down or
    busy, this raises a ConnectionError, which a step can retry. A refusal raises one alert.
    """
    return Login(name).token()


@step(name="duly.refresh_tokens")
def refresh_tokens() -> list[str]:
    """Refresh each token that is set up and due, so that none lapses for want of use. Return their names."""
    logins = current_engine().config.settings.of(OAuthSettings).oauth
    names, refusals = sorted(name for name in logins if not unset(logins[name])), []
    for name in names:
        try:
            oauth_token(name)
        except DulyError as error:
            refusals.append(str(error))
    if refusals:
        raise TokenRefused(" ".join(refusals))
    return names


class Login:
    def __init__(self, name: str) -> None:
        extras.require("oauth", "An OAuth login")
        from cryptography.fernet import Fernet

        config = current_engine().config
        if name not in (clients := config.settings.of(OAuthSettings).oauth):
            raise NotFound(f"policies/ has no table [oauth.{name}].{suggest(name, clients)}")
        self._name, given = name, clients[name].model_dump(exclude_none=True)
        self._client = {key: expand(text, f"[oauth.{name}]") for key, text in given.items()}
        first = self._client["refresh_token"]
        learn(self._client.get("client_secret"), f"the secret of {name}")
        key = hashlib.sha256(f"duly oauth {first}".encode()).digest()
        self._fernet = Fernet(base64.urlsafe_b64encode(key))
        # Signing in again changes the id, so the tokens of the old login are no longer read.
        self._id = hashlib.sha256(key).hexdigest()[:24]
        self._file = Workspace(config.root).private("tokens") / self._id
        attempt = current.get()  # inside a step, use the connection that waits out an outage
        self._ledger: Ledger = attempt.context.ledger if attempt else current_engine().ledger
        self._tokens = Tokens(self._ledger.connection)

    def token(self) -> str:
        holder, now = uuid.uuid4().hex, self._ledger.history.now
        while (token := self.latest()).stale_at <= now():
            if not self._tokens.lock(self._id, holder, _LOCK_SECONDS):
                time.sleep(_POLL_SECONDS)
                continue
            try:
                # Another worker may have refreshed it between the read above and taking the lock.
                if (token := self.latest()).stale_at <= now():
                    token = self._refresh(token)
                break
            finally:
                self._tokens.unlock(self._id, holder)
        return token.access

    def latest(self) -> _Token:
        """Return the newest stored token, even if it is stale, and have it hidden as a secret."""
        shared = self._decrypt(self._tokens.read(self._id))
        own = self._decrypt(self._file.read_bytes() if self._file.exists() else None)
        if own.serial > shared.serial:  # its worker died before the ledger had it
            self._tokens.store(self._id, self._file.read_bytes(), own.serial)
        return self._hidden(max(shared, own, key=lambda token: token.serial))

    def _decrypt(self, encrypted: bytes | None) -> _Token:
        if not encrypted:
            return _Token(refresh=self._client["refresh_token"])
        return _Token.model_validate_json(self._fernet.decrypt(encrypted))

    def _refresh(self, old: _Token) -> _Token:
        now = self._ledger.history.now()
        reply = self._request(old.refresh)
        lifetime = _DEFAULT_LIFETIME
        with suppress(KeyError, TypeError, ValueError):
            lifetime = int(reply["expires_in"])
        token = _Token(
            serial=old.serial + 1,
            refresh=reply.get("refresh_token") or old.refresh,
            access=reply["access_token"],
            stale_at=now + lifetime - min(_MARGIN, lifetime / 2),
        )
        encrypted = self._fernet.encrypt(self._hidden(token).model_dump_json().encode())
        try:
            atomic.write(self._file, encrypted)
        finally:  # a full disk must not lose it either
            self._tokens.store(self._id, encrypted, token.serial)
        self._ledger.notices.clear(f"oauth:{self._name}")
        return token

    def _request(self, refresh_token: str) -> dict[str, Any]:
        import httpx2
        from authlib.integrations.httpx_client import OAuth2Client, OAuthError

        def unless_busy(response: httpx2.Response) -> httpx2.Response:
            """Authlib would take the `error` in such a response for a refusal of the login."""
            if response.status_code in (408, 429) or response.is_server_error:
                raise unavailable(f"it answered {response.status_code}")
            return response

        def unavailable(why: object) -> TokenUnavailable:
            return TokenUnavailable(f"[oauth.{self._name}] got no token for now: {why}")

        client, secret = self._client, self._client.get("client_secret")
        method = f"client_secret_{client['auth']}" if secret else "none"
        try:
            with OAuth2Client(
                client["client_id"],
                secret,
                token_endpoint_auth_method=method,
                timeout=_REQUEST_SECONDS,
            ) as http:
                http.register_compliance_hook("refresh_token_response", unless_busy)
                reply: dict[str, Any] = http.refresh_token(
                    client["token_url"], refresh_token=refresh_token
                )
        except httpx2.TransportError as error:
            raise unavailable(error) from None
        except OAuthError as error:
            if error.error in ("temporarily_unavailable", "server_error"):
                raise unavailable(error) from None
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

    def _hidden(self, token: _Token) -> _Token:
        learn(token.access, f"the access token of {self._name}")
        learn(token.refresh, f"the refresh token of {self._name}")
        return token
