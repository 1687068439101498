"""Listing, explaining and changing jobs. An agent's change is a proposal; see proposals.py."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from duly.api.caller import Caller
from duly.api.operation import Cursor, Limit, Name, Page, operation, read_cursor, write_cursor
from duly.celery.flows import check_name
from duly.errors import Conflict, DefinitionError, NotFound, blaming
from duly.importers.originals import originals
from duly.jobs import changes, overview, scheduling
from duly.jobs.current import job_registry
from duly.jobs.definitions import definition as definition_of
from duly.jobs.schedules import schedules
from duly.operations import audit

_KEYS = (
    "A job's keys, as in its table under beat/. A trigger: cron (with tz), every, at or after. One "
    "kind of work: command, flow (with input) or prompt (with model). And such as deliver, when, "
    'timeout, on_failure and budget. For example {"cron": "0 7 * * *", "command": "./backup.sh"}.'
)
Definition = Annotated[dict[str, Any], Field(description=_KEYS)]
_NAME = TypeAdapter(str)


@dataclass
class Explanation:
    job: overview.JobView
    definition: dict[str, str]  # the keys that are not at their defaults
    slots: list[overview.SlotView]


@operation("GET", "/jobs", "read")
def list_jobs(caller: Caller, limit: Limit = 20, cursor: Cursor = None) -> Page[overview.JobView]:
    """List jobs and flows by name, each with its schedule, its last run, and any trouble."""
    after = read_cursor(_NAME, cursor) if cursor else ""
    names = sorted(x for x in caller.names() if x > after)
    views = sorted(overview.overview(caller.deployment, names[:limit]), key=lambda x: x.name)
    return Page(views, write_cursor(names[limit - 1]) if names[limit:] else None)


@operation("GET", "/jobs/{name}", "read")
def explain_job(caller: Caller, name: Name, limit: Limit = 10) -> Explanation:
    """Say why a job did or did not run, and whether its output was delivered.

    It gives the job's trouble with the cause and the fix, its last run, its definition, and what
    became of each of its latest slots.
    """
    view, job = _view(caller, name), job_registry(caller.deployment).jobs.get(name)
    slots = overview.why(caller.deployment, name, limit) if view.kind == "job" else []
    return Explanation(view, definition_of(job) if job else {}, slots)


def _view(caller: Caller, name: str) -> overview.JobView:
    return overview.overview(caller.deployment, caller.check_defined(name))[0]


@operation("POST", "/jobs", "manage", status=201, whole=True, agents="proposal")
def add_job(caller: Caller, name: Name, definition: Definition) -> scheduling.Added:
    """Write a new job to beat/jobs.toml."""
    with blaming("name"):
        check_name(name)
    with blaming("definition", DefinitionError):
        return scheduling.add(caller.deployment, name, definition, "jobs.toml", move=False)


@operation("PUT", "/jobs/{name}", "manage", whole=True, agents=None)
def put_job(caller: Caller, name: Name, definition: Definition) -> overview.JobView:
    """Make or replace a job that is kept in the ledger and in no file, as `schedules.put` does."""
    caller.deployment.engine  # noqa: B018  it makes the app, which `schedules` finds by itself
    with blaming("name"):
        check_name(name)
    with blaming("definition", DefinitionError):
        schedules.put(name, **definition)
    audit.record(caller.ledger, "job.put", name)
    return _view(caller, name)


@operation("PATCH", "/jobs/{name}", "manage", whole=True, agents="proposal")
def edit_job(
    caller: Caller,
    name: Name,
    set: Annotated[
        dict[str, Any],
        Field(description=f"The keys to set. budget.day names an inner one. {_KEYS}"),
    ] = {},  # noqa: B006
    unset: Annotated[list[str], Field(max_length=100, description="The keys to remove.")] = [],  # noqa: B006
) -> changes.Edited:
    """Change some of a job's keys in its file. A new trigger replaces the old one."""
    with blaming("name", NotFound), blaming("set", DefinitionError):
        return changes.edit(caller.deployment, name, (), set, unset)


@operation("DELETE", "/jobs/{name}", "manage", whole=True, agents="proposal")
def remove_job(caller: Caller, name: Name) -> scheduling.Removed:
    """Remove a job. Its history stays."""
    with blaming("name"):
        return scheduling.Removed(name, scheduling.remove(caller.deployment, name))


@operation("POST", "/jobs/{name}/pause", "manage", agents="proposal")
def pause_job(caller: Caller, name: Name) -> overview.JobView:
    """Skip a job's slots until it is resumed."""
    scheduling.pause(caller.deployment, [_job_name(caller, name)])
    return _view(caller, name)


@operation("POST", "/jobs/{name}/resume", "manage", agents="proposal")
def resume_job(caller: Caller, name: Name) -> overview.JobView:
    """Let a paused job fire again, from its next slot."""
    job = job_registry(caller.deployment).get(_job_name(caller, name))
    for original in originals([job] * job.policy.paused).values():
        if original.still_on:
            raise Conflict(
                f"Its original is on, so it would fire twice. {original.how_to_turn_off}"
            )
    scheduling.resume(caller.deployment, [job])
    return _view(caller, name)


def _job_name(caller: Caller, name: str) -> str:
    if _view(caller, name).kind != "job":
        raise Conflict(f"{name} is a flow, which has no slots of its own.", field="name")
    return name
