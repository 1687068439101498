"""A job's `imported` table, by which it is known again after any renaming or editing."""

import re
from collections import defaultdict, deque
from typing import Any

from duly.importers.entry import Entry, fingerprint
from duly.importers.secret_store import public
from duly.importers.sources import Source
from duly.policies.jobs import JobPolicy

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)
_ANYWHERE = ""


def mark(source: Source, entry: Entry) -> dict[str, str]:
    origin = {"format": source.format, "source": source.place, "id": entry.key}
    return origin | {"digest": _digest(entry)} | ({} if entry.enabled else {"was": "off"})


def was_off(policy: JobPolicy) -> bool:
    """Whether a job was off in its source, and nobody has asked for it here either."""
    return policy.paused and (policy.imported or {}).get("was") == "off"


def recognise(source: Source, present: dict[str, Any]) -> dict[int, tuple[str, bool]]:
    """Return, by an entry's position, the job made from it and whether it has changed since.

    Equal jobs pair first, from wherever they came. One that has changed must be from the same
    place or have a UUID, since two stores may each have a "job-1". A job here pairs only once,
    as a crontab may hold one line twice.
    """
    names = defaultdict[tuple[str, str], deque[str]](deque)
    for name, table in present.items():
        if isinstance(table, dict) and isinstance(origin := table.get("imported"), dict):
            for sign in (origin.get("digest"), origin.get("source"), _ANYWHERE):
                names[str(origin.get("id")), str(sign)].append(name)
    known: dict[int, tuple[str, bool]] = {}
    paired = set()
    for changed in (False, True):
        for position, entry in enumerate(source.entries):
            place = _ANYWHERE if _UUID.fullmatch(entry.key) else source.place
            waiting = names[entry.key, place if changed else _digest(entry)]
            while waiting and position not in known:
                if (name := waiting.popleft()) not in paired:
                    paired.add(name)
                    known[position] = name, changed
    return known


def _digest(entry: Entry) -> str:
    """Sum up what a job does and when, but for secrets, which could be guessed from the sum."""
    options = entry.options | {"env": public(entry.options.get("env") or {})}
    return fingerprint(options | dict.fromkeys(["description", "catch_up"]))
