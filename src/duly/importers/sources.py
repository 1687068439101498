"""Opens what `duly import` is given, and tells which scheduler it is from."""

import io
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import tzlocal

from duly.errors import UsageError
from duly.importers import cron_users, crontab
from duly.importers.agents import nanobot, stores
from duly.importers.agents.hermes import jobs as hermes
from duly.importers.agents.openclaw import jobs as openclaw
from duly.importers.entry import LONG_TIMEOUT, Entry

Format = Literal["crontab", "system-crontab", "openclaw", "hermes", "nanobot"]
RUNNERS = {"openclaw": "OpenClaw", "hermes": "Hermes Agent", "nanobot": "nanobot"}
STDIN = "-"
# Where a runner's folder has its jobs. The first that exists is read: any later one is out of date.
_STORES = ("state/openclaw.sqlite", "workspace/cron/jobs.json", "cron/jobs.json", "jobs.json")


@dataclass
class Source:
    format: Format
    place: str  # where to look for the originals later: a path, or STDIN for nowhere
    entries: list[Entry]
    notes: list[str] = field(default_factory=list)  # that apply to all of its jobs


def content(file: str) -> str | stores.Store:
    """Return the text of a file or of standard input, or the jobs of a database."""
    name = "Standard input" if file == STDIN else file
    try:
        with open(
            sys.stdin.fileno() if file == STDIN else file, "rb", closefd=file != STDIN
        ) as raw:
            if not raw.peek().startswith(stores.SQLITE_HEADER):
                return io.TextIOWrapper(raw, encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"{name} cannot be read: {error.strerror}.") from None
    if not (path := _path(file)):
        raise UsageError(f"{name} is a database, which cannot be piped. Give its path.")
    return stores.from_database(path.resolve())


def read(
    file: str, format: Format | None, user: str | None, tz: str | None, runner: str = "duly"
) -> Source:
    """`user` owns a crontab that has no user column, and `tz` is the zone of the source's host."""
    file = _store_in(Path(file)) if file != STDIN and os.path.isdir(file) else file
    name, path = "Standard input" if file == STDIN else file, _path(file)
    found, zone = content(file), tz or tzlocal.get_localzone_name() or "UTC"
    if isinstance(found, str):
        if not found.strip():
            raise UsageError(f"{name} is empty. Check the command that was to write it.")
        if format in RUNNERS or (not format and re.match(r"\s*(\{|\[|//|/\*)", found)):
            found = stores.from_json(found, name)
    if not isinstance(found, str):
        format = format if format in RUNNERS else stores.runner_of(found)
    if runner != "duly" and format != runner:
        raise UsageError(f"--runner {runner} is for its own jobs, and {name} has others.")
    if isinstance(found, str):
        return _crontab(found, path, name, format, user, zone)
    assert format
    if user:
        raise UsageError(
            f"--user is for a crontab, and {name} is {RUNNERS[format]}'s. Leave it out."
        )
    if format == "openclaw":
        source = _openclaw(found, path, zone, keeps_runner=runner == "openclaw")
    else:
        found = stores.with_pending_edits(found, path) if path and format == "nanobot" else found
        reader = hermes.read if format == "hermes" else nanobot.read
        source = Source(format, str(path or STDIN), *reader(found.jobs, path, zone, bool(tz)))
    source.notes += _of_any_runner(found, source)
    return source


def _of_any_runner(store: stores.Store, source: Source) -> Iterator[str]:
    if store.others:
        yield f"These keys of the file have no effect here: {', '.join(store.others)}."
    if any("prompt" in x.options and "runner" not in x.options for x in source.entries):
        yield (
            f"Prompts now run on duly's own runner. It does not load {RUNNERS[source.format]}'s "
            "persona, memory or MCP servers, its file tools stay inside the job's `cwd`, and its "
            "shell gets no secrets but those in the job's `env`."
        )


def _store_in(folder: Path) -> str:
    # OpenClaw's `workspace` is its agent's, where a `cron/jobs.json` would be only a copy.
    is_openclaws = os.path.isfile(folder / "openclaw.json")
    for name in _STORES:
        if os.path.isfile(folder / name) and not (is_openclaws and name.startswith("workspace")):
            return str(folder / name)
    raise UsageError(
        f"{folder} is a folder with no cron/jobs.json or state/openclaw.sqlite. Give a file."
    )


def _path(file: str) -> Path | None:
    """Return the path of a regular file, which can be read again later. A pipe has none."""
    path = Path(file).absolute()
    is_regular = file != STDIN and path.is_file() and not re.match(r"/dev/(stdin|fd/)", file)
    return path.parent.resolve() / path.name if is_regular else None


def _crontab(
    text: str, path: Path | None, name: str, format: Format | None, user: str | None, tz: str
) -> Source:
    lines = list(crontab.lines(text))
    if lines and not any(line.times for line in lines):
        raise UsageError(
            f"{name} is neither a crontab nor a runner's JSON: line {lines[0].number} does not "
            'start with five time fields, as in "30 6 * * 1-5 COMMAND", and nor does any other.'
        )
    if not format:
        system = not user and cron_users.has_user_column(text, path, name)
        format = "system-crontab" if system else "crontab"
    system, user = format == "system-crontab", user or cron_users.owner(path)
    entries = list(crontab.entries(text, system=system, user=user, tz=tz))
    notes = [f"cron has no time limit. Each job now has timeout = {LONG_TIMEOUT!r}."]
    users = {entry.options.get("user") for entry in entries} - {None, cron_users.current_user()}
    if users:
        notes.append(
            f"The jobs of {', '.join(sorted(map(str, users)))} run as their `user`, if duly runs "
            "as that user or as root. Otherwise they fail without starting."
        )
    if path and path.parent.name == "cron.d" and "." in path.name:
        notes.append("Debian's cron ignores a file in cron.d with a dot in its name.")
    return Source(format, str(path or STDIN), entries, notes)


def _openclaw(store: stores.Store, path: Path | None, tz: str, *, keeps_runner: bool) -> Source:
    entries, notes = openclaw.read(store.jobs, path, tz, keeps_runner)
    if store.total is not None and store.total > len(store.jobs):
        notes.append(
            f"This listing has only {len(store.jobs):,} of {store.total:,} jobs. "
            "Import state/openclaw.sqlite for the others."
        )
    if path and path.parent.name == "cron" and (database := stores.database_near(path)):
        notes.append(f"This file may be stale: newer versions keep their jobs in {database}.")
    # A listing does not change when a job is turned off, so it is useless to check it later.
    place = str(path) if path and store.total is None else STDIN
    return Source("openclaw", place, entries, notes)
