"""Whether a request comes from a holder of a hook's secret."""

import hmac
from collections.abc import Callable, Mapping

from standardwebhooks.webhooks import EmptyWebhookSecretError, Webhook, WebhookVerificationError

from duly.config.files import expand
from duly.config.needs import unset
from duly.errors import DefinitionError
from duly.hooks.settings import Hook
from duly.secrets import learn

Headers = Mapping[str, str]  # by lower-case name, decoded as Latin-1
Check = Callable[[Headers, bytes], bool]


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
    "standard": _standard,
}
