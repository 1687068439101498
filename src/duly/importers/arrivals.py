"""Turns the entries of a source into the tables of a job file, with an account of each."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal

from duly.agents import fault_of
from duly.delivery.checks import held_hours
from duly.errors import DefinitionError
from duly.importers import origins
from duly.importers.entry import Entry
from duly.importers.secret_store import SecretStore, public, seems_to_hold_secret
from duly.importers.sources import Source
from duly.policies.jobs import JobPolicy
from duly.policies.settings import read_settings
from duly.workspace import Workspace

_EXPORTED = re.compile(r"\bduly\b.* run \S+ --slot latest")


@dataclass
class Account:
    """What became of one job of the source."""

    original: str
    outcome: Literal["imported", "already imported", "not imported"]
    name: str | None = None
    schedule: str | None = None
    reason: str | None = None
    notes: list[str] = field(default_factory=list)


class Arrivals:
    """What one import would write. It writes nothing itself."""

    def __init__(
        self, source: Source, workspace: Workspace, present: dict[str, Any], flows: set[str]
    ) -> None:
        """`present` has the tables that the workspace's job files hold already."""
        self.tables: dict[str, dict[str, Any]] = {}
        self.notes: dict[str, list[str]] = {}
        self.secret_store, self.settings = SecretStore(workspace), read_settings(workspace)
        self._source, self._root, self._taken = source, workspace.root, {*present, *flows}
        self._numbers: dict[str, Iterator[int]] = defaultdict(lambda: count(2))
        known = origins.recognise(source, present)
        self.accounts = [
            self._again(entry, *known[position]) if position in known else self._admit(entry)
            for position, entry in enumerate(source.entries)
        ]

    def _admit(self, entry: Entry) -> Account:
        table = {key: value for key, value in entry.options.items() if value is not None}
        try:
            if entry.reason or _EXPORTED.search(table.get("command", "")):
                raise DefinitionError(entry.reason or "it only calls a job of duly's")
            policy = JobPolicy.parse({"tz": self.settings.tz} | table)
        except DefinitionError as error:
            return Account(entry.label, "not imported", reason=str(error))
        name = entry.name
        while name in self._taken:
            name = f"{entry.name}-{next(self._numbers[entry.name])}"
        self._taken.add(name)
        notes = self._hide_secrets(name, entry, table)
        if fault := fault_of(policy, self.settings, self._root):
            notes.append(f"It cannot run yet: {fault}")
        if entry.announces and (held := held_hours(policy, self.settings, time.time())):
            when = "In quiet hours" if policy.deliver else "Once it delivers to a chat"
            notes.append(f"{when}, {held}, unless it is `urgent`.")
        if not entry.enabled:
            notes.append("It was turned off, so `duly resume --imported` leaves it paused.")
        self.tables[name] = table | {"paused": True, "imported": origins.mark(self._source, entry)}
        self.notes[name] = [f"Imported from {self._source.format}: {entry.label}", *notes]
        return Account(entry.label, "imported", name, policy.in_words(), notes=notes)

    def _hide_secrets(self, job: str, entry: Entry, table: dict[str, Any]) -> list[str]:
        """Take the secrets out of a job's `env`, and return its notes without theirs."""
        notes = list(entry.notes)
        for name, value in entry.secrets.items():
            kept = self.secret_store.keep(f"{job}_{name}", value)
            notes = [note.replace(f"${{{name}}}", kept) for note in notes]
        if env := table.get("env"):
            plain = public(env)
            table["env"] = {
                name: value.replace("${", "$${")
                if name in plain
                else self.secret_store.keep(name, value)
                for name, value in env.items()
            }
            if moved := [name for name in env if name not in plain]:
                notes.append(f"Moved to .env, which git ignores: {', '.join(moved)}.")
        if any(seems_to_hold_secret(table.get(key, "")) for key in ("command", "stdin", "prompt")):
            notes.append("Its text seems to hold a secret. Move that to .env before you commit it.")
        return notes

    def _again(self, entry: Entry, name: str, changed: bool) -> Account:
        """A job's mark says nothing of its secrets, so they are looked for where they went."""
        notes, env = [], entry.options.get("env") or {}
        secrets = {key: env[key] for key in env.keys() - public(env).keys()} | entry.secrets
        if changed:
            notes.append(
                f"The original has changed. To follow it, `duly remove {name}` and import again."
            )
        elif other := sorted(key for key, x in secrets.items() if not self.secret_store.holds(x)):
            notes.append(f"The original has another {', '.join(other)} than .env. Change it there.")
        return Account(entry.label, "already imported", name, notes=notes)
