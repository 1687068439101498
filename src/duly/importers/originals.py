"""Finds out whether the old scheduler still runs the jobs that were imported from it."""

import re
import shlex
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from duly.errors import UsageError
from duly.importers import cron_users, crontab, sources
from duly.importers.agents import records, stores
from duly.jobs.job import Job


class Original(NamedTuple):
    still_on: bool | None  # None if its source cannot be seen from here
    how_to_turn_off: str


def originals(jobs: Iterable[Job]) -> dict[str, Original]:
    """Say, for each imported job, whether the old scheduler would fire it too."""
    reader = _Reader()
    return {
        job.name: reader.find(job.policy.imported, job.policy.user)
        for job in jobs
        if job.policy.imported
    }


class _Reader:
    """Reads each crontab or store once, however many jobs came from it."""

    def __init__(self) -> None:
        self._lines, self._jobs = cache(_line_numbers), cache(_enabled)

    def find(self, origin: Mapping[str, str], user: str | None) -> Original:
        """`origin` is the job's `imported` table."""
        format, place, key = (origin.get(name, "") for name in ("format", "source", "id"))
        if format == "openclaw":
            return self._in_openclaw(place, key)
        if format in ("hermes", "nanobot"):
            how = f'Set "enabled": false for {key!r} in its cron/jobs.json, or have it remove the job.'
            how = f"Run `hermes cron pause {shlex.quote(key)}`." if format == "hermes" else how
            stored = None if place == sources.STDIN else self._jobs(place)
            return Original(None if stored is None else stored.get(key, False), how)
        if format == "crontab":
            return self._in_cron(place, key, user or cron_users.current_user())
        if format == "system-crontab":
            return self._in_cron(place, key, None)
        return Original(None, "Turn it off where it came from.")

    def _in_cron(self, place: str, key: str, owner: str | None) -> Original:
        """A user's installed crontab counts even for a job from a file, which may be a copy."""
        places = {(place, ""): place} if place != sources.STDIN else {}
        if owner:
            whose = "" if owner == cron_users.current_user() else owner
            flag = f" -u {shlex.quote(whose)}" if whose else ""
            places[sources.STDIN, whose] = f"the crontab (`crontab{flag} -e`)"
        for where, name in reversed(places.items()):
            if numbers := (self._lines(*where) or {}).get(key):
                return Original(
                    True, f"Put a # before line {' and '.join(map(str, numbers))} of {name}."
                )
        for where, name in places.items():
            if where[0] == place and self._lines(*where) is not None:
                return Original(False, f"It is gone from {name}.")
        return Original(None, "Put a # before its line in the crontab that it came from.")

    def _in_openclaw(self, place: str, key: str) -> Original:
        how = f"Run `openclaw cron disable {shlex.quote(key)}`."
        if re.fullmatch("[0-9a-f]{12}", key):  # it had no id
            how = "Find it with `openclaw cron list`, and run `openclaw cron disable ID`."
        path = None if place == sources.STDIN else Path(place)
        # The database comes first: once OpenClaw has one, it no longer updates jobs.json.
        database = stores.database_near(path)
        if key in (live := (database and self._jobs(str(database))) or {}):
            return Original(live[key], how)
        if not path or (stored := self._jobs(place)) is None:
            return Original(None, how)
        if stored.get(key) and path.suffix != ".sqlite":
            how += f' If that leaves {place} as it is, set "enabled": false there.'
        return Original(stored.get(key, False), how)


def _line_numbers(place: str, user: str) -> dict[str, list[int]] | None:
    """Return the numbers of a crontab's active lines, by their keys, if it can be read."""
    text = _installed(user) if place == sources.STDIN else _content(place)
    if not isinstance(text, str):
        return None
    numbers = defaultdict[str, list[int]](list)
    for line in crontab.lines(text):
        numbers[line.key].append(line.number)
    return numbers


def _content(place: str) -> str | stores.Store | None:
    try:
        return sources.content(place) if Path(place).is_file() else None
    except (UsageError, OSError):
        return None


def _enabled(place: str) -> dict[str, bool] | None:
    """Return whether each job of a runner's store is enabled, if the store can be read."""
    found = _content(place)
    try:
        store = stores.from_json(found, place) if isinstance(found, str) else found
    except UsageError:
        return None
    if not store:
        return None
    store = stores.with_pending_edits(store, Path(place))
    entries = [records.identify(raw, 0) for raw in store.jobs]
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
