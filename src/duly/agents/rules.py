"""The settings and budgets that a worker's files hold now.

They are not kept with a run, so that a run which a cap has stopped can go on under a higher one.
While a file has a fault, what it last said holds, as it does for the scheduler.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Any

from duly import atomic
from duly.celery import registry
from duly.celery.flows import Flow
from duly.errors import DefinitionError
from duly.policies.budgets import Budget
from duly.policies.files import read_toml
from duly.policies.jobs import JobPolicy
from duly.policies.schedules import Schedule
from duly.policies.settings import Settings, policy_texts, settings_of
from duly.workspace import LAST_GOOD, Workspace

_TRIGGERS = ("cron", "every", "at", "after", "on")
_reading = Lock()


@dataclass
class Rules:
    settings: Settings
    root: Path
    tables: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # the jobs in beat/
    unread: DefinitionError | None = None  # the fault of a file that may hold more of them

    def budget(self, name: str) -> Budget:
        """Return a job's or flow's own budget. A cap that a job does not set is its flow's."""
        table = self._table(name)
        flow = registry.tasks.get(table.get("flow", name))
        budget = flow.budget if isinstance(flow, Flow) else Budget()
        if "budget" not in table:
            return budget
        own = Budget.parse(table["budget"], f"The budget of {name!r}")
        return budget.model_copy(update=own.model_dump(exclude_none=True))

    def is_unattended(self, name: str) -> bool:
        """Whether runs of that name start with nobody there to ask for them."""
        flow = registry.tasks.get(name)
        scheduled = isinstance(flow, Flow) and flow.job is not None
        return scheduled or any(map(self._table(name).get, _TRIGGERS))

    def _table(self, name: str) -> Mapping[str, Any]:
        if self.unread and name not in self.tables and name not in registry.tasks:
            raise DefinitionError(f"The budget of {name!r} is not known: {self.unread}")
        return self.tables.get(name, {})


def current_rules() -> Rules:
    engine = registry.current_engine()
    if not (workspace := engine.workspace):
        return Rules(Settings(tz=str(engine.app.timezone)), Path.cwd())
    version = tuple(workspace.stamps("policies/**/*.toml", "beat/**/*.toml", ".env"))
    with _reading:
        return _read(workspace, version)


@lru_cache(maxsize=1)
def _read(workspace: Workspace, version: object) -> Rules:
    file = workspace.root / ".duly" / LAST_GOOD
    kept: dict[str, Any] = {"jobs": {}}
    with suppress(OSError, ValueError):
        kept = json.loads(file.read_bytes())
    workspace.load_env()
    try:
        settings = settings_of(texts := policy_texts(workspace))
    except DefinitionError:
        if "policies" not in kept:
            raise
        settings = settings_of(texts := kept["policies"])
    tables, unread = _tables(workspace)
    good = {name: _essentials(table) for name, table in tables.items() if _is_sound(table)}
    good = {name: x for name, x in kept["jobs"].items() if unread or name in tables} | good
    if (now := {"policies": texts, "jobs": good}) != kept:
        with suppress(OSError):  # a full disk, or one that is only for reading
            atomic.write(workspace.private() / LAST_GOOD, json.dumps(now).encode())
    return Rules(settings, workspace.root, tables | good, unread)


def _tables(workspace: Workspace) -> tuple[dict[str, Any], DefinitionError | None]:
    tables, unread = dict[str, Any](), None
    for path in workspace.files("beat", "*.toml"):
        try:
            found = read_toml(path, str(path.relative_to(workspace.root)))
            tables |= {name: table for name, table in found.items() if isinstance(table, dict)}
        except DefinitionError as error:  # the job goes on as published, but not without its caps
            unread = error
    return tables, unread


def _is_sound(table: Mapping[str, Any]) -> bool:
    """Whether its caps can be trusted: a key that is not known may be `budget`, mistyped."""
    try:
        if "budget" in table:
            Budget.parse(table["budget"])
        Schedule.parse({"tz": table.get("tz")})
    except DefinitionError:
        return False
    known = "flow" not in table or str(table["flow"]) in registry.tasks
    return known and table.keys() <= JobPolicy.model_fields.keys()


def _essentials(table: Mapping[str, Any]) -> dict[str, Any]:
    triggers = {key: True for key in _TRIGGERS if table.get(key)}
    return triggers | {key: table[key] for key in ("budget", "flow", "tz") if key in table}
