"""What an imported job still needs before it can run, and what a month of it would cost."""

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, takewhile

from duly import extras
from duly.config.schedules import Schedule
from duly.config.snapshot import Snapshot
from duly.errors import UsageError
from duly.jobs import needs
from duly.jobs.job import Job
from duly.simulate.extensions import paid_call

CALLS_WITH_TOOLS = 5  # a guess at the turns of an agent, each of which is a call
_MONTH = 30 * 86_400
_COUNTED = 50_000  # slots, after which the rest of the month is taken to be like them


@dataclass
class Readiness:
    needs: list[str]
    runs_a_month: int | None = None  # None if it calls no model
    month_usd: float | None = 0  # None if its model has no price


def of(job: Job, files: list[str], config: Snapshot) -> Readiness:
    """`files` are those that its shell lines run."""
    policy, fault = job.policy, job.fault()
    own = re.sub(r"^~(?=/|$)", lambda _: f"~{policy.user or ''}", policy.cwd or ".")
    folder = job.root / os.path.expanduser(own)
    lacking = [f"the folder {folder}"] if not os.path.isdir(folder) else []
    lacking += [f"the file {file}" for file in files if not os.path.isfile(file)]
    try:
        lacking += [*needs.lacks(job), *([fix(fault)] if fault else [])]
        calls = [] if policy.command else [paid_call(node, config) for node in job.plan().work]
    except UsageError as error:
        return Readiness([*lacking, fix(error)], month_usd=None)
    if not (call := next(filter(None, calls), None)):
        return Readiness(lacking)
    if getattr(policy, "calls_models", False) and not extras.is_installed("ai"):
        lacking.append(f"`{extras.install_command('ai')}`")
    runs, price = _runs(Schedule.model_validate(policy.timing()), int(time.time()) // 60 * 60), None
    with suppress(UsageError):  # its prompt's file is missing, which is the fault above
        price = call.price()
    turns = CALLS_WITH_TOOLS if getattr(policy, "tools", None) else 1
    return Readiness(lacking, runs, None if price is None else round(price * turns * runs, 4))


def fix(fault: Exception) -> str:
    return f"a fix: {str(fault).rstrip('.')}"


@lru_cache(maxsize=4096)
def _runs(schedule: Schedule, now: int) -> int:
    if schedule.every:
        return round(_MONTH / schedule.every)
    coming = takewhile((now + _MONTH).__ge__, schedule.slots(now))
    slots = list(islice(coming, _COUNTED))
    return len(slots) if len(slots) < _COUNTED else round(_COUNTED * _MONTH / (slots[-1] - now))
