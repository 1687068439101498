"""Keeps the environment's secrets out of the text that steps leave in the ledger."""

import os
import re
from collections.abc import Mapping
from functools import lru_cache

_SECRET_NAME = re.compile(
    r"TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIAL|(^|_)(API)?KEY($|_)|_DSN$", re.I
)
_URL_PASSWORD = re.compile(r'(?<=://)([^/\s:@"]{0,200}):[^/\s@"]{1,500}@')  # not across JSON
_TELLING_NAME = re.compile(r"(^|_)(PASS|PASSPHRASE|AUTH)($|_)|_PWD$|WEBHOOK", re.I)
_TELLING_VALUE = re.compile(r"^(sk-|gh[pousr]_|github_pat_|xox[a-z]-|AKIA|eyJ)\S{12}|://hooks\.")
_SHORTEST = 8  # anything shorter would also match ordinary words
_learned: dict[str, str] = {}


@lru_cache(maxsize=1)
def _secrets(variables: int) -> list[tuple[str, str]]:
    """The count of variables is only the cache's key: `.env` may be read after a first call."""
    found = [
        (value, f"[{name}]")
        for name, value in os.environ.items()
        if len(value) >= _SHORTEST and _SECRET_NAME.search(name) and not os.path.exists(value)
    ]
    return sorted([*found, *_learned.copy().items()], key=lambda pair: -len(pair[0]))


def learn(value: str | None, name: str) -> None:
    """From now on redact a secret that the environment did not hold, or not under a telling name."""
    if value and len(value) >= _SHORTEST and value not in _learned:
        _learned[value] = f"[{name}]"


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    """Leave out each variable that holds a secret, and the address of the ledger."""
    return {
        name: value
        for name, value in environment.items()
        if name != "DULY_REDIS_URL" and not looks_secret(name, value) and redact(value) == value
    }


def looks_secret(name: str, value: str) -> bool:
    """Whether a variable should stay out of files that are shared. A key file's path need not."""
    named = _SECRET_NAME.search(name) or _TELLING_NAME.search(name)
    shaped = _URL_PASSWORD.search(value) or _TELLING_VALUE.search(value)
    return bool(value and (named or shaped)) and not os.path.exists(value)


def redact(text: str) -> str:
    """Replace each secret with its variable's name, and hide the passwords in URLs."""
    for value, name in _secrets(len(os.environ) + len(_learned)):
        text = text.replace(value, name)
    return _URL_PASSWORD.sub(r"\1:***@", text) if "://" in text else text


def storable(text: str, most: int) -> str:
    """Return text that is free of secrets, valid Unicode, and cut in the middle if it is long."""
    text = redact(text)
    if len(text) > most:
        text = (
            f"{text[: most // 2]} [{len(text) - most:,} characters left out] {text[-most // 2 :]}"
        )
    return text.encode(errors="backslashreplace").decode()
