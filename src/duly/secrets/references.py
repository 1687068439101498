"""JSON in which each secret is replaced by a reference to it, so that the ledger need not hold it.

The form is `$[TEXT, [NAME, DIGEST], TEXT, ...]`. No JSON starts with `$`, so data is never mistaken
for it. The digest identifies the secret's value, and how it was escaped.
"""

import hashlib
from collections.abc import Callable

from pydantic_core import from_json, to_json

from duly import secrets
from duly.errors import Final
from duly.plugins import ExtensionPoint

MARK = b"$"
# For a plug-in whose secrets are not in the environment. Its `secrets.py` lists a function that is
# given the name of a secret which this process lacks, and calls `secrets.learn` if it can fetch it.
_loaders = ExtensionPoint[Callable[[str], None]]("secrets", "SECRET_LOADERS")


class SecretChanged(Final):
    """A stored value refers to a secret that this process does not have."""


def conceal(text: bytes) -> bytes:
    if len(parts := secrets.split(text.decode())) == 1:
        return text
    for place in reversed(range(1, len(parts), 2)):
        before = parts[place - 1]
        if (len(before) - len(before.rstrip("\\"))) % 2:  # its first letter belongs to an escape
            parts[place - 1 : place + 2] = ["".join(parts[place - 1 : place + 2])]
    names = secrets.known()
    return MARK + to_json([[names[x], _digest(x)] if n % 2 else x for n, x in enumerate(parts)])


def reveal(stored: bytes) -> bytes:
    """Return exactly the JSON that was concealed."""
    if not stored.startswith(MARK):
        return stored
    spellings, parts = _by_digest(), from_json(stored[1:])
    for name, digest in parts[1::2]:
        if digest not in spellings:
            for load in _loaders.items:
                load(name)
            spellings = _by_digest()
        if digest not in spellings:
            raise SecretChanged(
                f"An earlier step's output held the secret {name}, which is not set here, or has "
                "changed since. Set it as it was, or run that step anew with `duly retry --from`."
            )
    parts[1::2] = [spellings[digest] for _, digest in parts[1::2]]
    return "".join(parts).encode()


def mask(stored: bytes) -> bytes:
    """Return the JSON with each secret's name in its place, which any process can do."""
    if not stored.startswith(MARK):
        return stored
    parts = from_json(stored[1:])
    parts[1::2] = [to_json(f"[{name}]")[1:-1].decode() for name, _ in parts[1::2]]
    text = "".join(parts).encode()
    try:
        from_json(text)
    except ValueError:  # a secret stood outside a string
        return to_json(text.decode())
    return text


def _by_digest() -> dict[str, str]:
    return {_digest(spelling): spelling for spelling in secrets.known()}


def _digest(spelling: str) -> str:
    return hashlib.sha256(spelling.encode(errors="surrogatepass")).hexdigest()[:8]
