"""The files of `beat/` and `policies/` that are in force. Every process reads them here.

An edit is checked as a whole, and is refused if it adds a fault. The last good files
then stay in force, also across a restart, since `.duly` has a copy of them. Settings are not stored
with a run, so a run that hit a budget can go on once that is raised.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path

from duly import atomic
from duly.config.files import read_text
from duly.config.settings import Settings, settings_of
from duly.config.watcher import DOTENV, JOBS, POLICIES, Watched, Watcher
from duly.config.workspace import LAST_GOOD, Workspace
from duly.errors import DefinitionError

Faults = dict[str, str]  # by the job, file or setting that has each
_Files = dict[str, dict[str, str]]  # the texts of "policies" and "beat", and what is "unreadable"
REFUSED = (
    "Until that is fixed, beat/ and policies/ go on as they last were, without any later edit."
)


@dataclass(frozen=True)
class Snapshot:
    settings: Settings
    root: Path  # what relative paths start from
    policies: dict[str, str] = field(default_factory=dict)  # the texts, by file
    beat: dict[str, str] = field(default_factory=dict)
    unreadable: Faults = field(default_factory=dict)  # files of beat/ that are not text
    refused: Faults = field(default_factory=dict)  # why the files on disk are not these
    held_back: frozenset[str] = frozenset()  # the files of beat/ that differ there

    def files(self) -> _Files:
        return {"policies": self.policies, "beat": self.beat, "unreadable": self.unreadable}


Check = Callable[[Snapshot], Faults]


def current_snapshot(workspace: Workspace, check: Check | None = None) -> Snapshot:
    """Return `read_snapshot`, cached until a file changes. With an engine, use its `config`."""
    return _watched(workspace, check).get()


@lru_cache(maxsize=4)
def _watched(workspace: Workspace, check: Check | None) -> Watched[Snapshot]:
    watcher = Watcher(workspace, POLICIES, JOBS, DOTENV)
    return Watched(watcher, partial(read_snapshot, workspace, check), lambda x: x.refused)


def read_snapshot(workspace: Workspace, check: Check | None, before: Snapshot | None) -> Snapshot:
    """Accept the files as they are, or else return the last good ones.

    The whole check needs the user's code. A process that has none gives no `check`: it tests only
    the settings, and leaves accepting to the others.
    """
    saved = workspace.last_good()
    try:
        written = as_written(workspace)
    except DefinitionError as error:
        if not (last := _last_good(workspace, saved, before)):
            raise
        return _refusing(last, {"policies/": str(error)}, _read_beat(workspace)["beat"])
    if not check or written.files() == saved:
        return written
    faults = check(written)
    last = _last_good(workspace, saved, before) if faults else None
    # What was broken already, as by a flow that does not load, must not hold up other edits.
    if last and faults.keys() - check(last).keys():
        return _refusing(last, faults, written.beat)
    with suppress(OSError):  # the disk is full, or read-only
        workspace.private()
        with atomic.writing(workspace.root / LAST_GOOD, mode=0o600) as file:
            file.write(json.dumps(written.files()).encode())
    return written


def as_written(workspace: Workspace) -> Snapshot:
    """Return the files on disk, in force or not. Raise DefinitionError if the settings are wrong."""
    workspace.load_env()
    paths = _paths(workspace, "policies")
    policies = {name: read_text(path, name) for name, path in paths.items()}
    return _parse(workspace, {"policies": policies} | _read_beat(workspace))


def _last_good(workspace: Workspace, saved: _Files, before: Snapshot | None) -> Snapshot | None:
    with suppress(DefinitionError, KeyError):  # as when it needs a variable that is now unset
        # An earlier release saved only the policies.
        return _parse(workspace, saved if "beat" in saved else saved | _read_beat(workspace))
    return before


def _refusing(last: Snapshot, faults: Faults, beat: dict[str, str]) -> Snapshot:
    differ = frozenset(name for name, text in last.beat.items() if beat.get(name) != text)
    return replace(last, refused=faults, held_back=differ)


def _parse(workspace: Workspace, files: _Files) -> Snapshot:
    policies = files["policies"]
    return Snapshot(
        settings_of(policies), workspace.root, policies, files["beat"], files["unreadable"]
    )


def _read_beat(workspace: Workspace) -> _Files:
    files: _Files = {"beat": {}, "unreadable": {}}
    for name, path in _paths(workspace, "beat").items():
        try:
            files["beat"][name] = read_text(path, name)
        except DefinitionError as error:
            files["unreadable"][name] = str(error)
    return files


def _paths(workspace: Workspace, folder: str) -> dict[str, Path]:
    return {str(x.relative_to(workspace.root)): x for x in workspace.files(folder, "*.toml")}
