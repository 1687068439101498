"""Looks whether the originals of imported jobs are still on. It only ever reads."""

import re
import shlex
import subprocess
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from duly.errors import UsageError
from duly.importers import accounts, crontab, sources
from duly.importers.openclaw import jobs, stores

Sighting = tuple[bool | None, str]  # whether it is on, if that can be seen, and how to turn it off


class Originals:
    """Reads each place once, however many jobs came from it."""

    def __init__(self) -> None:
        self._crontabs: dict[tuple[str, str], dict[str, list[int]] | None] = {}
        self._stores: dict[str, dict[str, bool] | None] = {}

    def look(self, origin: Mapping[str, str], user: str | None) -> Sighting:
        """`origin` is the job's `imported` table."""
        format, place, key = (origin.get(name, "") for name in ("format", "source", "id"))
        if format == "openclaw":
            return self._in_openclaw(place, key)
        owner = user or accounts.owner(None)
        if format in ("crontab", "system-crontab"):
            return self._in_cron(place, key, owner if format == "crontab" else None)
        return None, "Turn it off where it came from."

    def _in_cron(self, place: str, key: str, owner: str | None) -> Sighting:
        """A user's installed crontab counts even for a job from a file, which may be a copy."""
        places = {(place, ""): place} if place != sources.STDIN else {}
        if owner:
            whose = "" if owner == accounts.owner(None) else owner
            flag = f" -u {shlex.quote(whose)}" if whose else ""
            places[sources.STDIN, whose] = f"the crontab (`crontab{flag} -e`)"
        for where, name in reversed(places.items()):
            if numbers := (self._lines(*where) or {}).get(key):
                return True, f"Put a # before line {' and '.join(map(str, numbers))} of {name}."
        for where, name in places.items():
            if where[0] == place and self._lines(*where) is not None:
                return False, f"It is gone from {name}."
        return None, "Put a # before its line in the crontab that it came from."

    def _in_openclaw(self, place: str, key: str) -> Sighting:
        how = f"Run `openclaw cron disable {shlex.quote(key)}`."
        if re.fullmatch("[0-9a-f]{12}", key):  # it had no id
            how = "Find it with `openclaw cron list`, and run `openclaw cron disable ID`."
        path = None if place == sources.STDIN else Path(place)
        # The database comes first: once OpenClaw has one, it no longer updates jobs.json.
        database = stores.database_near(path)
        if key in (live := (database and self._jobs(str(database))) or {}):
            return live[key], how
        if not path or (stored := self._jobs(place)) is None:
            return None, how
        if stored.get(key) and path.suffix != ".sqlite":
            how += f' If that leaves {place} as it is, set "enabled": false there.'
        return stored.get(key, False), how

    def _lines(self, place: str, user: str) -> dict[str, list[int]] | None:
        """Return the numbers of a crontab's live lines, by their keys."""
        if (place, user) not in self._crontabs:
            text = _installed(user) if place == sources.STDIN else _content(place)
            numbers = defaultdict[str, list[int]](list)
            for line in crontab.lines(text) if isinstance(text, str) else ():
                numbers[line.key].append(line.number)
            self._crontabs[place, user] = numbers if isinstance(text, str) else None
        return self._crontabs[place, user]

    def _jobs(self, place: str) -> dict[str, bool] | None:
        """Return whether each job of a store is enabled."""
        if place not in self._stores:
            self._stores[place] = _enabled(place)
        return self._stores[place]


def _content(place: str) -> str | stores.Store | None:
    try:
        return sources.content(place) if Path(place).is_file() else None
    except (UsageError, OSError):
        return None


def _enabled(place: str) -> dict[str, bool] | None:
    found = _content(place)
    try:
        store = stores.from_json(found, place) if isinstance(found, str) else found
    except UsageError:
        return None
    if not store:
        return None
    entries = [jobs.identify(raw, 0) for raw in store.jobs]
    return {entry.key: entry.enabled for entry in sorted(entries, key=lambda entry: entry.enabled)}


def _installed(user: str) -> str | None:
    """Return what `crontab -l` prints, or None if it cannot tell."""
    command = ["crontab", *(["-u", user] if user else []), "-l"]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=10
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout if not done.returncode or "no crontab for" in done.stderr else None
