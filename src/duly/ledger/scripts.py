"""Puts the Lua together as one library of Redis functions, one for each file in `lua/`.

As functions, the shared files in `lua/lib` are defined once. A plain script would define them anew
at every call, which costs half as much again as the transition itself.
"""

import hashlib
from functools import cache
from pathlib import Path

_LUA = Path(__file__).with_name("lua")

# In order: each file may use what those before it define.
_LIBRARY = (
    "keys",
    "records",
    "keeping",
    "lanes",
    "waits",
    "watchers",
    "notices",
    "state",
    "gates",
    "graph",
    "nodes",
    "runs",
    "jobs",
    "faults",
    "claims",
    "events",
    "commits",
    "requests",
)
# What only a few scripts use goes in front of those alone, and starts afresh at every call.
_ALSO: dict[str, tuple[str, ...]] = dict.fromkeys(("reserve", "settle", "charge"), ("spend",))
_ALSO |= {"emit": ("emits",), "admit": ("emits", "bursts")}
_ALSO["sweep"] = ("hosts",)
_ALSO["pick"] = _ALSO["trim"] = ("leaving",)
_ALSO["outbox"] = _ALSO["awake"] = ("outboxes",)
# A server that has reached its maxmemory refuses these, and runs the rest: accepted work must end.
NEW_WORK = ("admit", "submit", "fire", "fill", "emit")


@cache
def library() -> tuple[str, str]:
    """Return the source, and the name that prefixes its functions.

    The name has the source's digest, so that two versions of duly can share a server in a deploy.
    """
    names = sorted(path.stem for path in _LUA.glob("*.lua"))
    body = [_read(f"lib/{part}") for part in _LIBRARY] + ["local transitions = {}"]
    for name in names:
        parts = [*(_read(f"lib/{part}") for part in _ALSO.get(name, ())), _read(name)]
        body += [f"transitions['{name}'] = function(json)\nopen(json)", *parts, "end"]
    # While a library loads, Redis hides all that a transition needs. The first call defines them.
    lines = ["local function define()", *body, "return transitions\nend\nlocal defined"]
    for name in names:
        flags = "" if name in NEW_WORK else "'allow-oom'"
        lines.append(
            f"redis.register_function{{ function_name = NAME .. '_{name}', flags = {{ {flags} }}, "
            "callback = function(_, arguments) defined = defined or define() "
            f"return defined['{name}'](arguments[1]) end }}"
        )
    source = "\n".join(lines)
    name = "duly_" + hashlib.sha256(source.encode()).hexdigest()[:12]
    return f"#!lua name={name}\nlocal NAME = '{name}'\n{source}", name


def _read(name: str) -> str:
    return (_LUA / f"{name}.lua").read_text(encoding="utf-8")
