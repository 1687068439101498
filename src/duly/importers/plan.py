"""Turns the entries of a source into the tables of a job file, and reports on each."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, Literal

from duly.budgets.settings import BudgetSettings
from duly.config.needs import unset
from duly.config.settings import settings_of
from duly.config.snapshot import as_written
from duly.config.workspace import Workspace
from duly.delivery.settings import ADD_ALERT_CHANNEL, NO_ALERT_CHANNEL, DeliverySettings
from duly.errors import DefinitionError
from duly.importers import provenance, readiness
from duly.importers.entry import Entry
from duly.importers.policies import NewPolicies
from duly.importers.secret_store import SecretStore, seems_to_hold_secret, without_secrets
from duly.importers.sources import RUNNERS, Source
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
    needs: list[str] = field(default_factory=list)  # before it can run
    runs_a_month: int | None = None  # of a job that calls a model
    month_usd: float | None = None  # None if it is not known


class ImportPlan:
    """What one import would write. It writes nothing itself."""

    def __init__(
        self, source: Source, workspace: Workspace, present: dict[str, object], flows: set[str]
    ) -> None:
        """`present` has the tables that the workspace's job files hold already."""
        self.tables: dict[str, dict[str, Any]] = {}
        self.notes: dict[str, list[str]] = {}
        self.secret_store, self._config = SecretStore(workspace), as_written(workspace)
        self.policies = NewPolicies(self._config.settings)
        self._source, self._taken = source, {*present, *flows}
        self._numbers: dict[str, Iterator[int]] = defaultdict(lambda: count(2))
        known = provenance.find_imported(source, present)
        self.reports = [
            self._already_imported(entry, *known[at]) if at in known else self._add(entry)
            for at, entry in enumerate(source.entries)
        ]
        if self.tables and source.format in RUNNERS:
            self.policies.choose_alerts()
        if added := self.policies.text():
            settings = settings_of(self._config.policies | {"the new policies": added})
            self._config = replace(self._config, settings=settings)
        named = [pair for pair in zip(source.entries, self.reports, strict=True) if pair[1].name]
        names = {entry.key: str(report.name) for entry, report in named}
        for entry, report in named:
            self._finish(entry, report, names, present)

    def _add(self, entry: Entry) -> JobReport:
        table = {key: value for key, value in entry.options.items() if value is not None}
        try:
            if entry.reason or _EXPORTED.search(table.get("command", "")):
                raise DefinitionError(entry.reason or "it only calls a job of duly's")
            policy = self._parse(table)
        except DefinitionError as error:
            return JobReport(entry.label, "not imported", reason=str(error))
        name = entry.name
        while name in self._taken:
            name = f"{entry.name}-{next(self._numbers[entry.name])}"
        self._taken.add(name)
        notes = self._hide_secrets(name, entry, table)
        if channels := self.policies.add(entry, notes):
            table["deliver"] = channels[0] if len(channels) == 1 else channels
        if self._config.settings.of(JobSettings).stagger:
            table["exact"] = True  # so that it keeps its times
        if entry.next_run and not _is_slot(entry.next_run.timestamp(), policy):
            notes.append(
                f"Its next run was stored as {entry.next_run:%Y-%m-%d %H:%M %z}, which is not one "
                f"of its times in {policy.zone}. Check the zone, which --tz sets."
            )
        if not entry.enabled:
            notes.append("It was turned off, so `duly resume --imported` leaves it paused.")
        self.tables[name] = table
        return JobReport(entry.label, "imported", name, policy.in_words(), notes=notes)

    def _finish(
        self, entry: Entry, report: JobReport, names: dict[str, str], present: dict[str, Any]
    ) -> None:
        """Do what needs every job's name and the new settings, and say what the job lacks."""
        name = str(report.name)
        if table := self.tables.get(name):
            _read_other_jobs(entry, table, names, report.notes)
            self._drop_what_it_can_do_without(entry, name, table, report.notes)
            job = self._job(name, table)
            if "prompt" in table and not table.keys() & {"model", "runner"}:
                report.notes.append(
                    f"It now uses the default model, {job.defaults().get('model')}."
                )
            table |= {"paused": True, "imported": provenance.imported_table(self._source, entry)}
            self.notes[name] = [
                f"Imported from {self._source.format}: {entry.label}",
                *report.notes,
            ]
        else:
            try:
                job = self._job(name, present[name])
            except DefinitionError as error:
                report.needs = [readiness.fix(error)]
                return
        ready = readiness.of(job, entry.files, self._config)
        report.needs = [x for x in ready.needs if x not in self.secret_store.added]
        report.runs_a_month, report.month_usd = ready.runs_a_month, ready.month_usd

    def _drop_what_it_can_do_without(
        self, entry: Entry, name: str, table: dict[str, Any], notes: list[str]
    ) -> None:
        """A job should not be stopped by what it only had because all of its runner's jobs did."""

        def faulty(**changes: object) -> str | None:
            return getattr(self._job(name, table | changes).fault(), "option", None)

        if not (fault := "prompt" in table and faulty()):
            return
        if entry.may_lack_search and fault == "tools":
            table["tools"] = [tool for tool in table["tools"] if tool != "search"]
            notes.append(
                "It has no `search` tool, as its provider has none. To give it one, add "
                'an engine to policies/, and "search" to its `tools`.'
            )
        if table.get("fallbacks") and faulty() == "model" and not faulty(fallbacks=[]):
            denied = [x for x in table["fallbacks"] if faulty(fallbacks=[x])]
            table["fallbacks"] = [x for x in table["fallbacks"] if x not in denied]
            notes.append(f"It no longer falls back to {', '.join(denied)}: see `deny_models`.")

    def _parse(self, table: dict[str, object]) -> JobPolicy:
        return JobPolicy.parse({"tz": self._config.settings.tz} | table)

    def _job(self, name: str, table: dict[str, Any]) -> Job:
        settings = self._config.settings.of(JobSettings)
        return Job(name, self._parse(table), "", settings, self._config.root)

    def about_channels(self) -> Iterator[str]:
        """Say where alerts will go, and which channels still depend on the old runner."""
        delivery = self._config.settings.of(DeliverySettings)
        for name, channel in delivery.channels.items():
            if str(getattr(channel, "command", "")).startswith("openclaw message send"):
                yield f"The channel {name} calls `openclaw`. Its comment says how to do without."
        if not (names := delivery.alert_channels):
            yield f"{NO_ALERT_CHANNEL} {ADD_ALERT_CHANNEL}"
        elif lacking := unset([delivery.channels[name] for name in names]):
            what = ", an Apprise URL that reaches you" * (lacking == ["ALERTS_URL"])
            yield f"Alerts go to {', '.join(names)}, once .env has {', '.join(lacking)}{what}."
        else:
            yield f"Alerts go to {', '.join(names)}."

    def about_budget(self) -> Iterator[str]:
        """The old runner had no cap, so say if the workspace's would stop these jobs."""
        cap = self._config.settings.of(BudgetSettings).budget.day
        daily = sum(report.month_usd or 0 for report in self.reports) / 30
        if cap is not None and daily > cap:
            yield (
                f"These jobs may cost ${daily:,.2f} a day, and the workspace's budget stops them "
                f"at ${cap:,.2f}. To allow more, set `budget.day` in policies/."
            )

    def _hide_secrets(self, job: str, entry: Entry, table: dict[str, Any]) -> list[str]:
        """Move the secrets in a job's `env` and notes to the secret store. Return the notes."""
        notes = list(entry.notes)
        for name, value in entry.secrets.items():
            reference = self.secret_store.add(f"{job}_{name}", value)
            notes = [note.replace(f"${{{name}}}", reference) for note in notes]
            for channel in [*entry.channels, *entry.alert_channels]:
                channel.about = channel.about.replace(f"${{{name}}}", reference)
                if channel.table.get("webhook") == f"${{{name}}}":
                    channel.table["webhook"] = reference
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
        texts = (str(table.get(key, "")) for key in ("command", "stdin", "prompt", "hydrate"))
        if any(map(seems_to_hold_secret, texts)):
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


def _is_slot(instant: float, policy: JobPolicy) -> bool:
    return next(policy.slots(instant - 60), 0) <= instant + 60


def _read_other_jobs(
    entry: Entry, table: dict[str, Any], names: dict[str, str], notes: list[str]
) -> None:
    for key in entry.reads:
        if other := names.get(key):
            line = f"duly report {shlex.quote(other)} || echo 'It has no output yet.'"
            table["hydrate"] = table.get("hydrate", {}) | {other: line}
            notes.append(f"It is given the latest report of {other}.")
        else:
            notes.append(f"It was given the output of the job {key!r}, which is not imported.")
