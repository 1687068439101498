"""Turns the entries of a source into the tables of a job file, and reports on each."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal

from duly.config.snapshot import as_written
from duly.config.workspace import Workspace
from duly.delivery.job import held_hours
from duly.delivery.settings import (
    ADD_ALERT_CHANNEL,
    NO_ALERT_CHANNEL,
    DeliveryOptions,
    DeliverySettings,
)
from duly.errors import DefinitionError
from duly.importers import provenance
from duly.importers.entry import Entry
from duly.importers.secret_store import SecretStore, seems_to_hold_secret, without_secrets
from duly.importers.sources import Source
from duly.jobs.job import Job
from duly.jobs.policy import JobPolicy
from duly.jobs.settings import JobSettings

_EXPORTED = re.compile(r"\bduly\b.* run \S+ --slot latest")


@dataclass
class JobReport:
    """What became of one job of the source."""

    original: str
    outcome: Literal["imported", "already imported", "not imported"]
    name: str | None = None
    schedule: str | None = None
    reason: str | None = None
    notes: list[str] = field(default_factory=list)


class ImportPlan:
    """What one import would write. It writes nothing itself."""

    def __init__(
        self, source: Source, workspace: Workspace, present: dict[str, object], flows: set[str]
    ) -> None:
        """`present` has the tables that the workspace's job files hold already."""
        self.tables: dict[str, dict[str, Any]] = {}
        self.channels: dict[str, dict[str, object]] = {}  # that the jobs need, and policies/ lacks
        self.notes: dict[str, list[str]] = {}
        self.secret_store, self.settings = SecretStore(workspace), as_written(workspace).settings
        self._source, self._root, self._taken = source, workspace.root, {*present, *flows}
        self._numbers: dict[str, Iterator[int]] = defaultdict(lambda: count(2))
        known = provenance.find_imported(source, present)
        self.reports = [
            self._already_imported(entry, *known[at]) if at in known else self._add(entry)
            for at, entry in enumerate(source.entries)
        ]

    def _add(self, entry: Entry) -> JobReport:
        table = {key: value for key, value in entry.options.items() if value is not None}
        try:
            if entry.reason or _EXPORTED.search(table.get("command", "")):
                raise DefinitionError(entry.reason or "it only calls a job of duly's")
            policy = JobPolicy.parse({"tz": self.settings.tz} | table)
        except DefinitionError as error:
            return JobReport(entry.label, "not imported", reason=str(error))
        name = entry.name
        while name in self._taken:
            name = f"{entry.name}-{next(self._numbers[entry.name])}"
        self._taken.add(name)
        notes = self._hide_secrets(name, entry, table)
        if fault := Job(name, policy, "", self.settings.of(JobSettings), self._root).fault():
            notes.append(f"It cannot run yet: {fault}")
        delivery = self.settings.of(DeliverySettings)
        if entry.announces and (held := held_hours(policy, delivery, time.time())):
            delivers = policy.of(DeliveryOptions).deliver
            when = "In quiet hours" if delivers else "Once it delivers to a chat"
            notes.append(f"{when}, {held}, unless it is `urgent`.")
        if entry.alerts and not delivery.alert_channels:
            notes.append(f"{NO_ALERT_CHANNEL} {ADD_ALERT_CHANNEL}")
        if not entry.enabled:
            notes.append("It was turned off, so `duly resume --imported` leaves it paused.")
        origin = provenance.imported_table(self._source, entry)
        self.tables[name] = table | {"paused": True, "imported": origin}
        self.channels |= {k: v for k, v in entry.channels.items() if k not in delivery.channels}
        self.notes[name] = [f"Imported from {self._source.format}: {entry.label}", *notes]
        return JobReport(entry.label, "imported", name, policy.in_words(), notes=notes)

    def _hide_secrets(self, job: str, entry: Entry, table: dict[str, Any]) -> list[str]:
        """Move the secrets in a job's `env` and notes to the secret store. Return the notes."""
        notes = list(entry.notes)
        for name, value in entry.secrets.items():
            reference = self.secret_store.add(f"{job}_{name}", value)
            notes = [note.replace(f"${{{name}}}", reference) for note in notes]
        if env := table.get("env"):
            plain = without_secrets(env)
            table["env"] = {
                name: value.replace("${", "$${")
                if name in plain
                else self.secret_store.add(name, value)
                for name, value in env.items()
            }
            if moved := [name for name in env if name not in plain]:
                notes.append(f"Moved to .env, which git ignores: {', '.join(moved)}.")
        if any(seems_to_hold_secret(table.get(key, "")) for key in ("command", "stdin", "prompt")):
            notes.append("Its text seems to hold a secret. Move that to .env before you commit it.")
        return notes

    def _already_imported(self, entry: Entry, name: str, changed: bool) -> JobReport:
        """The digest in `imported` leaves out secrets, so compare those with `.env`."""
        notes, env = [], entry.options.get("env") or {}
        secrets = {
            key: env[key] for key in env.keys() - without_secrets(env).keys()
        } | entry.secrets
        if changed:
            notes.append(
                f"The original has changed. To follow it, `duly remove {name}` and import again."
            )
        elif other := sorted(key for key, x in secrets.items() if x not in self.secret_store):
            notes.append(f"The original has another {', '.join(other)} than .env. Change it there.")
        return JobReport(entry.label, "already imported", name, notes=notes)
