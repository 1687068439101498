"""Keeps the environment's secrets out of the text that steps leave in the ledger."""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from duly.secret_places import secrets_in

_SECRET_NAME = re.compile(
    r"TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIAL|(^|_)(API)?KEY($|_)|(^|_)DSN$|AUTHORIZATION", re.I
)
# Not across JSON's strings or its escaped line ends, nor from a port to an address in the query.
_URL_PASSWORD = re.compile(r'(?<=://)([^/\s:@"\\?#]{0,200}):(?!\d+[?#])[^/\s@"\\]{1,500}@')
_TELLING_NAME = re.compile(r"(^|_)(PASS|PASSPHRASE|AUTH)($|_)|_PWD$|WEBHOOK|^OTEL_.*HEADERS$", re.I)
_TELLING_VALUE = re.compile(r"^(sk-|gh[pousr]_|github_pat_|xox[a-z]-|AKIA|eyJ)\S{12}|://hooks\.")
_SHORTEST = 8  # anything shorter would also match ordinary words
_LOOK_SECONDS = 0.1
_learned: dict[str, str] = {}
_look: Callable[[], None] | None = None
_next_look = 0.0
_thread = threading.local()


@lru_cache(maxsize=1)
def _secrets(variables: int) -> list[tuple[str, str]]:
    """The count of variables is only the cache's key: `.env` may be read after a first call."""
    found = {value: f"[{name}]" for name, value in os.environ.items() if _is_secret(name, value)}
    known = (_learned | found).items()
    spelt = {spelling: name for value, name in known for spelling in _spellings(value)}
    return sorted(spelt.items(), key=lambda pair: -len(pair[0]))


def _is_secret(name: str, value: str) -> bool:
    """A name such as AUTH may hold a setting, and to hide a plain word would spoil other text."""
    telling = _TELLING_NAME.search(name) and not (value.isalpha() and "AUTH" in name.upper())
    secret = _SECRET_NAME.search(name) or telling or _TELLING_VALUE.search(value)
    return len(value) >= _SHORTEST and bool(secret) and not os.path.exists(value)


def _spellings(value: str) -> set[str]:
    """A secret as it stands in text, in a URL, in JSON, and in JSON that JSON holds as a string."""
    spellings = {value, quote(value, safe="", errors="surrogateescape")}
    for _ in range(2):
        spellings |= {json.dumps(x, ensure_ascii=a)[1:-1] for x in spellings for a in (True, False)}
    return spellings


def learn(value: str | None, name: str) -> None:
    """From now on redact a secret that the environment did not hold, or not under a telling name."""
    if value and len(value) >= _SHORTEST and value not in _learned:
        _learned[value] = f"[{name}]"


def watch(look: Callable[[], None]) -> None:
    """Have `look` learn what is new before text is redacted. A step with no text pays nothing."""
    global _look, _next_look
    if look != _look:
        _look, _next_look = look, 0.0


def learn_from(table: Mapping[str, Any], variables: Mapping[str, str] = os.environ) -> None:
    """Learn what stands in a secret's place in a policy file, or has a secret's name."""
    for value, name in secrets_in(table, variables):
        learn(value, name)
    _learn_named(table)


def _learn_named(table: Mapping[str, Any], where: str = "") -> None:
    for key, value in table.items():
        if isinstance(value, Mapping):
            _learn_named(value, f"{where}{key}.")
        elif isinstance(value, str) and key != "token_url":
            value = os.path.expandvars(value) if "${" in value else value
            if "${" not in value and _is_secret(key.replace("-", "_"), value):
                token = value.rpartition(" ")[2] if key.lower() == "authorization" else value
                learn(token, where + key)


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
    if time.monotonic() >= _next_look:
        _look_again()
    for value, name in _secrets(len(os.environ) + len(_learned)):
        text = text.replace(value, name)
    return _URL_PASSWORD.sub(r"\1:***@", text) if "://" in text else text


def _look_again() -> None:
    global _next_look
    if not _look or getattr(_thread, "looking", False):  # a warning about `.env` comes back here
        return
    began, _thread.looking = time.monotonic(), True
    try:
        _look()
    finally:
        _thread.looking = False
    _next_look = began + _LOOK_SECONDS  # only now, or another thread would pass meanwhile


def storable(text: str, most: int) -> str:
    """Return text that is free of secrets, valid Unicode, and cut in the middle if it is long."""
    text = redact(text)
    if len(text) > most:
        text = (
            f"{text[: most // 2]} [{len(text) - most:,} characters left out] {text[-most // 2 :]}"
        )
    return text.encode(errors="backslashreplace").decode()
