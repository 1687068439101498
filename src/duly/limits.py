"""The stated limits. Each has a setting in the environment, which its refusal names."""

import os
from dataclasses import dataclass
from functools import cached_property

from duly.errors import InvalidValue, UsageError


@dataclass(frozen=True)
class Limit:
    setting: str
    default: int
    unit: str
    advice: str

    @cached_property
    def value(self) -> int:
        text = os.environ.get(self.setting) or str(self.default)
        if not text.isdecimal():
            raise UsageError(f"{self.setting} is {text!r}. Set it to a whole number.")
        return int(text)

    def check(self, amount: int, subject: str) -> None:
        if amount > self.value:
            raise InvalidValue(
                f"{subject} has {amount:,} {self.unit}, and the limit is {self.value:,}. "
                f"{self.advice}, or raise {self.setting}."
            )


VALUE_BYTES = Limit("DULY_MAX_VALUE_BYTES", 16 * 2**20, "bytes", "Pass a path or a URL instead")
"""One input, output or item."""
EACH_ITEMS = Limit("DULY_MAX_EACH_ITEMS", 1_000_000, "items", "Split the work among several runs")
"""Items in one `each`."""
FUNCTION_CALLS = Limit("DULY_MAX_FUNCTION_CALLS", 1_000_000, "calls", "Go on in a child flow")
"""Calls in one run of a function flow."""
WAITING_FUNCTIONS = Limit("DULY_MAX_WAITING_FUNCTIONS", 500, "functions", "Replay more of them")
"""Function flows that wait in one executor's memory. Each has a thread. Past this, it is replaced."""
CANVAS_DEPTH = Limit("DULY_MAX_CANVAS_DEPTH", 100, "levels", "Nest it less deeply")
"""Levels of nesting."""
BULK_RUNS = Limit("DULY_MAX_BULK_RUNS", 1_000_000, "items", "Start them in several calls")
"""Items in one `delay_many`."""
UPDATE_BYTES = Limit("DULY_MAX_UPDATE_BYTES", 2**16, "bytes", "Publish a path or a URL instead")
"""One value given to `publish`."""
EVENT_BYTES = Limit("DULY_MAX_EVENT_BYTES", 2**20, "bytes", "Pass a path or a URL instead")
"""The payload of `duly emit`."""
HOOK_BYTES = Limit("DULY_MAX_HOOK_BYTES", 4 * 2**20, "bytes", "Send a link to the data instead")
"""A webhook's body."""
UNVERIFIED_BYTES = Limit("DULY_MAX_UNVERIFIED_BYTES", 64 * 2**20, "bytes", "Send it again later")
"""All bodies coming in to signed hooks at once."""
BACKLOG_BYTES = Limit("DULY_MAX_BACKLOG_BYTES", 256 * 2**20, "bytes", "Let the job catch up")
"""The payloads of a job's unfinished runs. Past this its hook answers 429."""
MESSAGE_PARTS = Limit("DULY_MAX_MESSAGE_PARTS", 100, "parts", "Send a summary or a link instead")
"""Parts of one message."""
API_BYTES = Limit("DULY_MAX_API_BYTES", 4 * 2**20, "bytes", "Send a link to the data instead")
"""The body of an API request."""
API_RATE = Limit("DULY_MAX_API_RATE", 10_000, "requests a second", "Send them more slowly")
"""One token's requests a second to one web process. A token's own `--rate` replaces it."""
API_OPEN = Limit("DULY_MAX_API_OPEN", 1000, "open requests", "Wait for some to end")
"""One token's open requests to one web process."""
JOBS = Limit("DULY_MAX_JOBS", 100_000, "jobs", "Let one job fan out with each()")
"""Jobs in a workspace."""
JOB_BYTES = Limit("DULY_MAX_JOB_BYTES", 2**16, "bytes", "Give it an id in place of the data")
"""The options given to `schedules.put`."""
SIMULATED_SLOTS = Limit("DULY_MAX_SIMULATED_SLOTS", 100_000, "slots", "Simulate fewer days")
"""Slots in one simulation."""
IMPORT_SECONDS = Limit("DULY_MAX_IMPORT_SECONDS", 60, "seconds", "Do the work in a step")
"""One flow module's import.

`duly up` finds a module that hangs or crashes Python, and all processes then leave it out until it changes.
A `celery worker` with no `duly up` before it has no such guard.
"""
LEASE_SECONDS = Limit("DULY_LEASE_SECONDS", 3, "seconds", "Renew it sooner")
"""A worker's silence before its steps are claimed again.

Holders of a lock get 27 seconds more. Raise it on hosts that pause.
"""
GRACE_SECONDS = Limit("DULY_STOP_GRACE_SECONDS", 5, "seconds", "Tidy up sooner")
"""A stopped step's time to tidy up. Then it is killed."""
FREE_BYTES = Limit("DULY_MIN_FREE_BYTES", 64 * 2**20, "bytes", "Free some space")
"""Disk that is kept for accepted runs."""
SERVER_BYTES = Limit("DULY_MAX_SERVER_MEMORY_BYTES", 0, "bytes", "Let the workers catch up")
"""The private server's memory, where zero means half of the host's."""
STEP_BYTES = Limit("DULY_MAX_STEP_MEMORY_BYTES", 0, "bytes", "Work on less at a time")
"""A step's memory, where zero means 80% of the host's. Being killed for it counts as a crash."""


def clear_cache() -> None:
    """Have each limit read its setting again, in a child process with another environment."""
    for limit in globals().values():
        if isinstance(limit, Limit):
            vars(limit).pop("value", None)
