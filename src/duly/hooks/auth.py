"""Whether a request comes from a holder of a hook's secret."""

import hmac
import re
import time
from collections.abc import Callable, Mapping

from standardwebhooks.webhooks import EmptyWebhookSecretError, Webhook, WebhookVerificationError

from duly.config.files import expand
from duly.config.needs import unset
from duly.errors import DefinitionError
from duly.hooks.settings import Hook
from duly.secrets import learn

Headers = Mapping[str, str]  # by lower-case name, decoded as Latin-1
Check = Callable[[Headers, bytes], bool]
_TOLERANCE = 300  # seconds by which a signed time may be off, so that an old request is no use


class Authenticator:
    def __init__(self, hook: Hook) -> None:
        secrets = [expand(text, "`secret`").strip() for text in hook.secret if not unset(text)]
        if not any(secrets):
            names = " or ".join(unset(hook.secret))
            raise DefinitionError(
                f"it needs {names}, in the environment or .env." if names else "`secret` is empty."
            )
        for secret in secrets:
            learn(secret, "a hook's secret")
        scheme = _SCHEMES["openclaw" if hook.protocol == "openclaw" else hook.auth]
        self._checks = [scheme(secret) for secret in secrets if secret]
        self.signs_body = hook.auth != "bearer"

    def accepts(self, headers: Headers, body: bytes = b"") -> bool:
        return any(check(headers, body) for check in self._checks)


def _same(given: str, expected: bytes) -> bool:
    return hmac.compare_digest(given.strip().encode("latin-1"), expected)


def _bearer(secret: str, other_header: str = "") -> Check:
    def check(headers: Headers, body: bytes) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = token if scheme.lower() == "bearer" else headers.get(other_header, "")
        return _same(given, secret.encode())

    return check


def _github(secret: str) -> Check:
    def check(headers: Headers, body: bytes) -> bool:
        signature = hmac.digest(secret.encode(), body, "sha256").hex()
        return _same(headers.get("x-hub-signature-256", ""), f"sha256={signature}".encode())

    return check


def _slack(secret: str) -> Check:
    def check(headers: Headers, body: bytes) -> bool:
        if not _is_recent(at := headers.get("x-slack-request-timestamp", "")):
            return False
        signature = hmac.digest(secret.encode(), f"v0:{at}:".encode() + body, "sha256").hex()
        return _same(headers.get("x-slack-signature", ""), f"v0={signature}".encode())

    return check


def _stripe(secret: str) -> Check:
    def check(headers: Headers, body: bytes) -> bool:
        fields = [x.strip().partition("=") for x in headers.get("stripe-signature", "").split(",")]
        if not _is_recent(at := next((value for name, _, value in fields if name == "t"), "")):
            return False
        signature = hmac.digest(secret.encode(), f"{at}.".encode() + body, "sha256").hex().encode()
        # While a secret rotates, there is a `v1` for each.
        return any(name == "v1" and _same(value, signature) for name, _, value in fields)

    return check


def _is_recent(timestamp: str) -> bool:
    is_time = re.fullmatch("[0-9]{1,12}", timestamp)
    return bool(is_time and abs(time.time() - int(timestamp)) <= _TOLERANCE)


def _standard(secret: str) -> Check:
    try:
        verifier = Webhook(secret)
    except (ValueError, EmptyWebhookSecretError):
        raise DefinitionError('auth = "standard" needs a secret of whsec_ and base64.') from None

    def check(headers: Headers, body: bytes) -> bool:
        try:
            verifier.verify(body, dict(headers), json_parse=False)
        except WebhookVerificationError:
            return False
        return True

    return check


_SCHEMES: dict[str, Callable[[str], Check]] = {
    "bearer": _bearer,
    "openclaw": lambda secret: _bearer(secret, "x-openclaw-token"),
    "github": _github,
    "slack": _slack,
    "standard": _standard,
    "stripe": _stripe,
}
