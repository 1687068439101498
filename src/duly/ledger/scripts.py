"""Puts each transition's Lua together: the shared files in `lua/lib`, then its own."""

import hashlib
from functools import cache
from pathlib import Path

_LUA = Path(__file__).with_name("lua")

# In order: each file may use what those before it define.
_LIBRARY = (
    "keys",
    "records",
    "lanes",
    "waits",
    "notices",
    "gates",
    "graph",
    "nodes",
    "runs",
    "jobs",
    "claims",
    "events",
    "commits",
)
# What only a few scripts use is kept out of the others, which define their library at every call.
_ALSO = dict.fromkeys(("reserve", "settle", "charge"), ("spend",))

_ALSO["sweep"] = ("hosts",)


@cache
def script(name: str) -> tuple[str, str]:
    """Return a script's source, and the digest by which the server knows it."""
    parts = (*_LIBRARY, *_ALSO.get(name, ()))
    paths = [*(_LUA / "lib" / f"{part}.lua" for part in parts), _LUA / f"{name}.lua"]
    source = "\n".join(path.read_text(encoding="utf-8") for path in paths)
    return source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
