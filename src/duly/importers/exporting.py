"""`duly export`: lines that make cron or OpenClaw call `duly run` at each job's times."""

import json
import re
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal
from zoneinfo import ZoneInfo

import tzlocal

from duly.config.schedules import Schedule
from duly.errors import DefinitionError, UsageError
from duly.importers import provenance
from duly.importers.covering_cron import covering, is_portable
from duly.importers.entry import Unsupported
from duly.importers.invocation import Invocation
from duly.importers.zones import have_same_offsets, meets_clock_change
from duly.jobs.current import job_registry
from duly.jobs.job import Job
from duly.operations.deployment import Deployment

_LONGEST_LINE = 998  # Vixie cron's buffer for a command or a setting


@dataclass
class Exported:
    name: str
    schedule: str
    line: str | None = None
    reason: str | None = None  # why it has no line
    notes: list[str] = field(default_factory=list)


@dataclass
class Export:
    preamble: list[str]
    jobs: list[Exported]
    notes: list[str]

    def text(self) -> str:
        lines = list(self.preamble)
        for job in (job for job in self.jobs if job.line):
            remarks = [f"{job.name}: {job.schedule}", *job.notes]
            lines += ["", *(f"# {remark}" for remark in remarks), str(job.line)]
        return "\n".join(lines)


def export(
    deployment: Deployment,
    names: Sequence[str],
    format: Literal["crontab", "openclaw"],
    tz: str | None = None,
) -> Export:
    """Export the named jobs, or every scheduled one. `tz` is the zone of cron's host."""
    registry, duly, now = job_registry(deployment), Invocation.of(deployment), int(time.time())
    if registry.problems and not names:  # a crontab that lacked a job would look complete
        raise DefinitionError("\n".join(registry.problems))
    host = Schedule.parse({"tz": tz or tzlocal.get_localzone_name()}, "--tz").zone
    scheduled = [job for job in registry.jobs.values() if job.policy.is_scheduled]
    preamble, exported = _preamble(format, duly, host), []
    for job in [registry.get(name) for name in names] or scheduled:
        policy, item = job.policy, Exported(job.name, job.policy.in_words())
        try:
            if not policy.is_scheduled:
                raise Unsupported("it has no schedule")
            if provenance.was_off(policy) and not names:
                raise Unsupported("it was off when it was imported, and is still paused")
            if format == "crontab":
                item.line = _for_cron(job, duly, host, now, item.notes)
            else:
                item.line = _for_openclaw(job, duly, now, item.notes)
            if policy.paused:
                item.notes.append("It is paused in duly. This runs it all the same.")
        except Unsupported as reason:
            item.reason = str(reason)
        exported.append(item)
    return Export(preamble, exported, duly.notes)


def _preamble(format: str, duly: Invocation, host: ZoneInfo) -> list[str]:
    about = f"# The jobs of {duly.folder}. Each call runs a job's latest slot, unless that has run."
    if format == "openclaw":
        return ["#!/bin/sh", about, "set -e"]
    setting = f"DULY_PATH={duly.path}"
    if len(setting.encode()) > _LONGEST_LINE:
        raise UsageError(
            f"PATH is over {_LONGEST_LINE} bytes, too long for cron. Shorten it first."
        )
    return [about, f"# The times are for a cron that keeps the zone {host}.", setting]


def _run_command(job: Job, duly: Invocation) -> list[str]:
    return [*duly.program, "run", job.name, "--slot", "latest", "--follow"]


def _nearest(job: Job, zone: ZoneInfo, now: int, notes: list[str]) -> str:
    nearest = covering(job.policy, zone, now)
    if not nearest.exact:
        notes.append("These are the nearest times that miss no slot. No slot runs twice.")
    return nearest.cron


def _for_cron(job: Job, duly: Invocation, host: ZoneInfo, now: int, notes: list[str]) -> str:
    policy = job.policy
    same = is_portable(policy) and have_same_offsets(policy.zone, host)
    times = policy.cron if same else _nearest(job, host, now, notes)
    run = shlex.join(_run_command(job, duly))
    call = f'cd {shlex.quote(str(duly.folder))} && PATH="$DULY_PATH" {run}'
    # cron mails whatever is printed, so only a failure prints.
    command = f'out=$({call} 2>&1) || {{ echo "$out"; exit 1; }}'
    if policy.at:  # cron has no years
        year = datetime.fromtimestamp(next(policy.slots(now)) + 59, host).year
        command = f'[ "$(date +%Y)" = {year} ] || exit 0; {command}'
    if "\\" in command or len(command.encode()) > _LONGEST_LINE:  # crons disagree on a backslash
        raise Unsupported(f"cron cannot take the path {duly.folder} or {duly.program[0]}")
    return f"{times} " + command.replace("%", r"\%")


def _for_openclaw(job: Job, duly: Invocation, now: int, notes: list[str]) -> str:
    policy, cron = job.policy, job.policy.cron or ""
    # OpenClaw reads a step in a day field differently, and drops a time that clocks skip.
    same = is_portable(policy) and not re.search(r"\*[/,]", " ".join(cron.split()[2::2]))
    if policy.at and (slot := next(policy.slots(now), None)):
        when = {"--at": datetime.fromtimestamp(slot, UTC).isoformat()}
    elif same and not meets_clock_change(cron, policy.zone.key):
        when = {"--cron": cron, "--tz": policy.zone.key}
    else:
        when = {"--cron": _nearest(job, ZoneInfo("UTC"), now, notes), "--tz": "UTC"}
    options = {
        "--name": job.name,
        "--declaration-key": f"{duly.name}:{job.name}",  # so that a second export replaces the first
        **when,
        "--command-argv": json.dumps(_run_command(job, duly), ensure_ascii=False),
        "--command-cwd": str(duly.folder),
        "--command-env": f"PATH={duly.path}",
        "--timeout-seconds": "0",  # the job has its own
    }
    flags = ["--no-deliver", *(["--exact"] if "--cron" in when else [])]
    return shlex.join(
        ["openclaw", "cron", "add", *(x for pair in options.items() for x in pair), *flags]
    )
