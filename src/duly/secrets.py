"""Keeps the environment's secrets out of the text that steps leave in the ledger."""

import os
import re
from functools import cache

_SECRET_NAME = re.compile(
    r"TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIAL|(^|_)(API)?KEY($|_)|_DSN$", re.I
)
_URL_PASSWORD = re.compile(r"(?<=://)([^/\s:@]{0,200}):[^/\s@]{1,500}@")
_SHORTEST = 8  # anything shorter would also match ordinary words


@cache
def _secrets() -> list[tuple[str, str]]:
    found = [
        (value, f"[{name}]")
        for name, value in os.environ.items()
        if len(value) >= _SHORTEST and _SECRET_NAME.search(name) and not os.path.exists(value)
    ]
    return sorted(found, key=lambda pair: -len(pair[0]))


def redact(text: str) -> str:
    """Replace each secret with its variable's name, and hide the passwords in URLs."""
    for value, name in _secrets():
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
