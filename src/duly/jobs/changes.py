"""`duly edit`: sets and removes a job's keys. The job is checked before its file is written."""

import time
import tomllib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from duly.config.files import parse_toml
from duly.errors import DefinitionError, UsageError
from duly.jobs import dynamic, editing
from duly.jobs.current import job_registry
from duly.jobs.overview import upcoming
from duly.jobs.policy import JobPolicy
from duly.jobs.registry import JobRegistry
from duly.jobs.scheduling import read_schedule
from duly.jobs.toml_text import with_value
from duly.operations import audit
from duly.operations.deployment import Deployment

_TRIGGERS = {"cron", "every", "at", "after", "on"}


@dataclass
class Edited:
    name: str
    file: str
    next_run_at: datetime | None
    needs: list[str]  # unset settings, which keep it off


def edit(
    deployment: Deployment,
    name: str,
    settings: Sequence[str],
    values: Mapping[str, object] | None = None,
    unset: Sequence[str] = (),
) -> Edited:
    """`settings` are as a person types them, KEY=VALUE, and `values` are already typed."""
    registry = job_registry(deployment).as_written()
    values = dict(values or {}) | dict(map(_read_setting, settings))
    source, edited = registry.source_of(name), editor(registry, name, values, unset)
    editing.change(deployment.workspace.root / source, edited)
    audit.record_edit(deployment, "job.edit", name, ", ".join([*values, *unset]))
    job = job_registry(deployment).as_written().jobs.get(name)
    coming = upcoming(job, time.time(), 1) if job and not job.policy.paused else []
    return Edited(name, source, next(iter(coming), None), job.lacks if job else [])


def editor(
    registry: JobRegistry, name: str, values: Mapping[str, object], unset: Sequence[str]
) -> Callable[[str], str]:
    """Return a function that makes the change in the text of the job's file, or refuses it."""
    source = registry.source_of(name)
    if source == dynamic.SOURCE:
        raise UsageError(
            f"Job {name!r} is kept in the ledger, and in no file. Replace it with `schedules.put`, "
            "or with the API's PUT."
        )
    if not source.endswith(".toml"):
        raise UsageError(f"Job {name!r} is declared in {source}. Change it there.")
    changes = dict(values)
    if schedule := changes.pop("schedule", None):
        changes |= read_schedule(str(schedule))
    if not changes and not unset:
        raise UsageError(f"Say what to change, as in `duly edit {name} timeout=5m`.")
    if changes.keys() & _TRIGGERS:  # a job has one trigger, so the new one replaces the old
        old = _TRIGGERS if "every" in changes else {*_TRIGGERS, "anchor"}
        changes |= dict.fromkeys(old - changes.keys())

    def edited(text: str) -> str:
        for key in unset:
            if text == (text := with_value(text, _path(name, key), None)):
                raise UsageError(f"Job {name!r} has no key {key!r} in {source}.")
        for key, value in changes.items():
            text = with_value(text, _path(name, key), value)
        parse_toml(text, f"{source}, with that change,")
        config = replace(registry.config, beat=registry.config.beat | {source: text})
        faults = JobRegistry.of(registry.engine, config, registry).faults
        if added := [why for key, why in faults.items() if key not in registry.faults]:
            key_at_fault = _key_at_fault(registry, name, tomllib.loads(text).get(name))
            raise DefinitionError(f"Nothing was changed. {added[0]}", option=key_at_fault)
        return text

    return edited


def _key_at_fault(registry: JobRegistry, name: str, table: object) -> str | None:
    try:
        registry.parse(name, table, "")
    except UsageError as error:
        return error.field
    return None


def _path(job: str, key: str) -> tuple[str, ...]:
    return (job, *key.split("."))


def _read_setting(setting: str) -> tuple[str, object]:
    """A value is text, unless it reads as another TOML value and its key takes that."""
    key, equals, text = setting.partition("=")
    if not equals or not all((key := key.strip()).split(".")):
        raise UsageError(f"{setting!r} is not KEY=VALUE, such as timeout=5m.")
    value: Any = text
    with suppress(ValueError):
        [value] = tomllib.loads(f"value = {text}").values()
    if not isinstance(value, int | float | list | dict) or key.startswith("env."):
        return key, text
    first, *inner = key.split(".")
    nested = value
    for part in reversed(inner):
        nested = {part: nested}
    try:
        JobPolicy.parse({first: nested})
    except DefinitionError as error:
        return key, text if error.option == first and not isinstance(value, list | dict) else value
    return key, value
