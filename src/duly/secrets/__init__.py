"""Keeps secrets out of text that is shown, logged or sent out. Data between steps stays exact."""

import json
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from duly.secrets import variables
from duly.secrets.places import secrets_in
from duly.secrets.variables import URL_PASSWORD
from duly.secrets.variables import looks_secret as looks_secret

_SHORT = 6  # a secret with fewer characters is hidden only as a word of its own
_RESCAN_SECONDS = 0.1
_TRUNCATED = re.compile(r"(?<![^\s'\"])([^\s'\"]{0,200}?)\.\.\.([^\s'\"]{0,200})")
_learned: dict[str, str] = {}  # each secret that this process has seen, and its name
_environment: dict[str, str] = {}  # as it was at the last scan
_reload: Callable[[], None] | None = None
_next_scan = 0.0
_thread = threading.local()


def learn(value: str | None, name: str) -> None:
    """From now on hide this secret, and its parts, under a name."""
    if (value := (value or "").strip()) and value not in _learned:
        for secret in (value, *variables.parts_of(value), *variables.passwords_in(value)):
            _learned.setdefault(secret, name)


def learn_dotenv(values: Mapping[str, str]) -> None:
    for name, value in values.items():
        if variables.is_secret_in_dotenv(name, value):
            learn(value, name)


def learn_from(table: Mapping[str, object], environment: Mapping[str, str] = os.environ) -> None:
    """Learn the values in a policy file whose keys hold secrets, or are named like secrets."""
    for value, name in secrets_in(table, environment):
        if not variables.is_placeholder(value):
            learn(value, name)
    _learn_named(table)


def _learn_named(table: Mapping[str, object], where: str = "") -> None:
    for key, value in table.items():
        if isinstance(value, Mapping):
            _learn_named(value, f"{where}{key}.")
        # A hook's `key` names a field of its events.
        elif isinstance(value, str) and key not in ("token_url", "key"):
            value = os.path.expandvars(value) if "${" in value else value
            name = key.replace("-", "_")
            if "${" not in value and variables.is_secret_in_environment(name, value):
                token = value.rpartition(" ")[2] if key.lower() == "authorization" else value
                learn(token, where + key)


def watch(reload: Callable[[], None]) -> None:
    """Call `reload`, to learn new secrets, before redacting. It runs at most ten times a second."""
    global _reload, _next_scan
    if reload != _reload:
        _reload, _next_scan = reload, 0.0


def known() -> Mapping[str, str]:
    """Return each way in which a secret may be spelt, with the secret's name."""
    if time.monotonic() >= _next_scan or len(os.environ) != len(_environment):
        _rescan()
    return _all_spellings(len(_learned))


def _rescan() -> None:
    global _environment, _next_scan
    if getattr(_thread, "scanning", False):  # `reload` may log a warning, which is redacted too
        return
    began, _thread.scanning = time.monotonic(), True
    try:
        if _reload:
            _reload()
        environment = os.environ.copy()
        for name, value in sorted(environment.items() - _environment.items()):
            if variables.is_secret_in_environment(name, value):
                learn(value, name)
            for password in variables.passwords_in(value):
                learn(password, name)
    finally:
        _thread.scanning = False
    # Set last, or another thread could skip its scan and miss a secret that is still being learned.
    _environment, _next_scan = environment, began + _RESCAN_SECONDS


@lru_cache(maxsize=1)
def _all_spellings(count: int) -> dict[str, str]:
    """The count is only the cache's key: secrets are added, and never forgotten."""
    return {x: name for value, name in list(_learned.items()) for x in _spellings(value)}


def _spellings(value: str) -> set[str]:
    """A secret as it stands in text, in a URL, in Python, in JSON, and in JSON within JSON."""
    spellings = {value, quote(value, safe="", errors="surrogateescape"), repr(value)[1:-1]}
    spellings.add(repr(value.encode(errors="surrogateescape"))[2:-1])
    for _ in range(2):
        spellings |= {json.dumps(x, ensure_ascii=a)[1:-1] for x in spellings for a in (True, False)}
    return spellings


def split(text: str) -> list[str]:
    """Split a text at its secrets, which are at the odd indexes."""
    found = tuple(filter(text.__contains__, known()))
    return _pattern(found).split(text) if found else [text]


@lru_cache(maxsize=256)
def _pattern(spellings: tuple[str, ...]) -> re.Pattern[str]:
    word = r"(?:(?<![^\W_])|(?<=\\[nrt])){}(?![^\W_])"
    longest_first = sorted(spellings, key=len, reverse=True)
    choices = (
        word.format(re.escape(x)) if len(x) < _SHORT else re.escape(x) for x in longest_first
    )
    return re.compile(f"({'|'.join(choices)})")


def redact(text: str, *, urls: bool = True) -> str:
    """Replace each secret with its name. With `urls`, hide any other password in a URL too."""
    if len(parts := split(text)) > 1:
        names = known()
        parts[1::2] = [f"[{names[spelling]}]" for spelling in parts[1::2]]
        text = "".join(parts)
    if "..." in text:
        text = _TRUNCATED.sub(_redact_truncated, text)
    return URL_PASSWORD.sub(r"\1:***@", text) if urls and "://" in text else text


def _redact_truncated(cut: re.Match[str]) -> str:
    """Hide the two ends of a secret whose middle a library has left out, as pydantic's errors do."""
    before, after = cut.groups()
    for secret, name in known().items():
        if len(secret) > 2 * _SHORT:
            start, end = before.rfind(secret[:_SHORT]), after.find(secret[-_SHORT:]) + _SHORT
            if start >= 0 and secret.startswith(before[start:]):
                before = f"{before[:start]}[{name}]"
            if end >= _SHORT and secret.endswith(after[:end]):
                after = f"[{name}]{after[end:]}"
    return f"{before}...{after}"


def redact_value(value: object, *, urls: bool = True) -> Any:
    """Redact each text in a value that came from JSON, and keep its shape."""
    whole = json.dumps(value, ensure_ascii=False)
    if (
        not (urls and "://" in whole)
        and "..." not in whole
        and not any(map(whole.__contains__, known()))
    ):
        return value
    return _redacted(value, urls)


def _redacted(value: object, urls: bool) -> object:
    if isinstance(value, dict):
        return {redact(key, urls=urls): _redacted(x, urls) for key, x in value.items()}
    if isinstance(value, list):
        return [_redacted(item, urls) for item in value]
    if type(value) is int and str(value) in known():
        return redact(str(value))
    return redact(value, urls=urls) if isinstance(value, str) else value


def without_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    """Leave out each variable that holds a secret, and the address of the ledger."""
    return {
        name: value
        for name, value in environment.items()
        if name not in ("DULY_REDIS_URL", "DULY_HISTORY_URL")
        and not looks_secret(name, value)
        and redact(value) == value
    }


def storable(text: str, most: int) -> str:
    """Return text that is free of secrets, valid Unicode, and cut in the middle if it is long."""
    text = redact(text)
    if len(text) > most:
        text = (
            f"{text[: most // 2]} [{len(text) - most:,} characters left out] {text[-most // 2 :]}"
        )
    return text.encode(errors="backslashreplace").decode()
