"""A job's `imported` table, which says where it came from, however it is renamed or edited."""

import re
from collections import defaultdict, deque

from duly.importers.entry import Entry, fingerprint
from duly.importers.secret_store import without_secrets
from duly.importers.sources import Source
from duly.jobs.policy import JobPolicy

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)
_ANYWHERE = ""


def imported_table(source: Source, entry: Entry) -> dict[str, str]:
    origin = {"format": source.format, "source": source.place, "id": entry.key}
    return origin | {"digest": _digest(entry)} | ({} if entry.enabled else {"was": "off"})


def was_off(policy: JobPolicy) -> bool:
    """Whether a job was off in its source, and has not been resumed here."""
    return policy.paused and (policy.imported or {}).get("was") == "off"


def find_imported(source: Source, present: dict[str, object]) -> dict[int, tuple[str, bool]]:
    """Return, by an entry's position, the job made from it and whether it has changed since.

    Unchanged entries are matched first, whatever file they came from. A changed one must be from
    the same file or have a UUID, since two stores may each have a "job-1". Each job is matched only
    once, since a crontab may hold one line twice.
    """
    names = defaultdict[tuple[str, str], deque[str]](deque)
    for name, table in present.items():
        if isinstance(table, dict) and isinstance(origin := table.get("imported"), dict):
            for hint in (origin.get("digest"), origin.get("source"), _ANYWHERE):
                names[str(origin.get("id")), str(hint)].append(name)
    known: dict[int, tuple[str, bool]] = {}
    matched = set()
    for changed in (False, True):
        for position, entry in enumerate(source.entries):
            place = _ANYWHERE if _UUID.fullmatch(entry.key) else source.place
            candidates = names[entry.key, place if changed else _digest(entry)]
            while candidates and position not in known:
                if (name := candidates.popleft()) not in matched:
                    matched.add(name)
                    known[position] = name, changed
    return known


def _digest(entry: Entry) -> str:
    """Hash what a job does and when. Secrets are left out, or they could be guessed from it."""
    options = entry.options | {"env": without_secrets(entry.options.get("env") or {})}
    chats = {"deliver": [channel.name for channel in entry.channels]} if entry.channels else {}
    return fingerprint(options | chats | dict.fromkeys(entry.incidental))
