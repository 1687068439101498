"""Starting, following, listing, cancelling and retrying runs."""

from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import replace
from heapq import merge
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from duly import history
from duly.api import starts
from duly.api.caller import Caller
from duly.api.operation import (
    OFFSET,
    Cursor,
    In,
    Limit,
    Name,
    Page,
    operation,
    read_cursor,
    write_cursor,
)
from duly.config.durations import seconds
from duly.errors import Forbidden, InvalidValue, NotFound, UsageError, blaming
from duly.jobs import samples
from duly.jobs.current import job_registry
from duly.jobs.starting import Start, refuse_overrides
from duly.ledger.updates import Update
from duly.operations import bulk, inspection, runs
from duly.operations.views import RunView, StepView, summary

State = Literal["queued", "running", "waiting", "succeeded", "skipped", "failed", "cancelled"]
Run = Annotated[
    str, Field(max_length=300, description="A run's id, or a job's or flow's name for its latest.")
]
Wait = Annotated[
    float | None,
    In("query"),
    Field(ge=0, le=300, description="Wait up to so many seconds for the run to end."),
]
Input = Annotated[Any, Field(description="An object of arguments by name, or one value.")]
Ago = Annotated[str | None, Field(max_length=50, description="So long ago, as 2h or 7d.")]
Generation = Annotated[
    int | None,
    Field(ge=0, le=10**9, description="The run's. If it has been retried since, nothing is done."),
]
_UNFOLDED = 100  # items of an each or a group
_KEEP_ALIVE = 15  # seconds
_PLACES = TypeAdapter(dict[str, tuple[Annotated[int, Field(ge=0, le=10**17)], str]])


@operation("POST", "/runs", "run", status=201)
async def start_run(
    caller: Caller,
    name: Name,
    input: Input = None,
    tags: dict[str, str] | None = None,
    idempotency_key: Annotated[
        str | None,
        In("header"),
        Field(min_length=1, max_length=255, description="The same key twice is one run."),
    ] = None,
    wait: Wait = None,
) -> RunView:
    """Start a job or a flow now, for real.

    The run is stored before the answer. `steps` is empty unless `wait` is given.
    """
    key = idempotency_key and starts.run_id(idempotency_key, name, held=bool(caller.grant.flows))
    try:
        start = Start(caller.check_name(name), input, key, tags, may_override=_manages(caller))
        view = await caller.service.starts.start(start)
    except NotFound:  # its message suggests the names of others
        if caller.grant.flows:
            raise caller.unknown(name) from None
        raise
    return view if wait is None else await get_run(caller, view.id, wait)


@operation("POST", "/jobs/{name}/shadow", "run", status=201)
async def shadow_run(caller: Caller, name: Name, input: Input = None, wait: Wait = None) -> RunView:
    """Try a job or a flow in shadow: it runs and spends, but sends nothing and saves no state.

    `delivery.unsent` has what it would have sent. A job that could change things outside by
    itself, such as a command, is refused unless it has `harmless = true`.
    """

    def start() -> str:
        caller.check_defined(name)
        with blaming("input", InvalidValue):
            if not _manages(caller):
                refuse_overrides(job_registry(caller.deployment), name, input)
            return samples.start(caller.deployment, name, input, None)

    return await get_run(caller, await caller.in_thread(start), wait)


def _manages(caller: Caller) -> bool:
    """Whether it may decide, with no approval, what work is done."""
    return caller.grant.allows("manage") and not (caller.is_agent or caller.grant.flows)


@operation("GET", "/runs/{run}", "read")
async def get_run(caller: Caller, run: Run, wait: Wait = None) -> RunView:
    """Read a run: its state, output or error, what it waits for, its delivery, and each step."""
    found = await caller.in_thread(caller.find_run, run)
    if wait and "ended" not in found:
        await caller.ledger.async_runs.wait(found["id"], wait)
    return await caller.in_thread(_show, caller, found["id"])


def _show(caller: Caller, run: str) -> RunView:
    return runs.show(caller.ledger, run, most=_UNFOLDED)[0]


@operation("GET", "/runs/{run}/stream", "read", agents=None)
async def stream_run(
    caller: Caller,
    run: Run,
    last_event_id: Annotated[str | None, In("header"), Field(max_length=100)] = None,
) -> AsyncIterator[Update | None]:
    """Follow a run's progress, published values and model's text, as server-sent events.

    Each event is named by its `kind`, and the last is `end`. `Last-Event-ID` resumes a stream.
    """
    found = await caller.in_thread(caller.find_run, run)

    async def updates(after: str | None) -> AsyncIterator[Update | None]:
        """Yield None when there has been no update for a while, and at once if there is none yet."""
        timeout = 0
        while True:
            stream = caller.ledger.updates.astream(found["id"], after, timeout)
            with suppress(TimeoutError), blaming("last_event_id", InvalidValue):
                async with aclosing(stream):
                    async for update in stream:
                        yield update
                        after = update.id
                return
            yield None
            timeout = _KEEP_ALIVE

    return updates(last_event_id)


@operation("GET", "/runs/{run}/log", "read")
def get_log(
    caller: Caller,
    run: Run,
    first: Annotated[
        int | None, Field(ge=0, le=10**9, description="From this line. By default, the last lines.")
    ] = None,
    limit: Limit = 50,
) -> inspection.LogPage:
    """Read what a run's steps printed and logged. `length` counts all of its lines, from 0."""
    return inspection.log(caller.ledger, caller.find_run(run), first, limit)


@operation("GET", "/runs/{run}/failed-items", "read")
def list_failed_items(
    caller: Caller,
    run: Run,
    address: Annotated[
        str | None,
        Field(max_length=300, description="Of an each. By default, the first that has failures."),
    ] = None,
    limit: Limit = 20,
    cursor: Cursor = None,
) -> Page[StepView]:
    """List the failed items of a run's each, with their `item_input` and `error`."""
    first = read_cursor(OFFSET, cursor) if cursor else 0
    found, following = inspection.failed_items(
        caller.ledger, caller.find_run(run), address, first, limit
    )
    return Page(found, None if following is None else write_cursor(following))


@operation("GET", "/runs", "read")
def list_runs(
    caller: Caller,
    name: Name | None = None,
    state: State | None = None,
    since: Ago = None,
    until: Ago = None,
    tag: Annotated[list[str], Field(max_length=50, description="Each as NAME=VALUE.")] = [],  # noqa: B006
    error: Annotated[str | None, Field(max_length=300, description="Part of its error.")] = None,
    limit: Limit = 20,
    cursor: Cursor = None,
) -> Page[RunView]:
    """List runs, newest first, without their input, output and steps."""
    ledger = caller.ledger
    with blaming("tag"):
        tags = list(map(runs.tag, tag))
    wanted = runs.Filter(None, state, _ago("since", since), _ago("until", until), tags, error)
    # A token that is held to some flows reads each one's own list, so that no cursor is another's.
    names = [caller.check_name(name)] if name else caller.grant.flows or [""]
    places = read_cursor(_PLACES, cursor) if cursor else dict.fromkeys(names, history.Cursor())

    def page(name: str, size: int) -> tuple[list[str], tuple[int, str] | None]:
        return runs.page(ledger, replace(wanted, name=name), history.Cursor(*places[name]), size)

    pages = {x: page(x, limit) for x in names if x in places}
    lists = [[(run, x) for run in ledger.history.records(ids)] for x, (ids, _) in pages.items()]
    newest = list(islice(merge(*lists, key=lambda pair: -pair[0]["created"]), limit))
    following = {}
    for (each, (_, place)), found in zip(pages.items(), lists, strict=True):
        if (taken := sum(x == each for _, x in newest)) < len(found):
            place = page(each, taken)[1] if taken else places[each]
        if place:
            following[each] = place
    views = [summary(ledger, run, values=False) for run, _ in newest]
    return Page(views, write_cursor(following) if following else None)


def _ago(field: str, text: str | None) -> float | None:
    try:
        return None if text is None else seconds(text)
    except ValueError as error:
        raise InvalidValue(f"{field} = {text!r}: {error}.", field=field) from None


@operation("POST", "/runs/{run}/cancel", "run")
def cancel_run(
    caller: Caller,
    run: Run,
    reason: Annotated[str | None, Field(max_length=1000)] = None,
    generation: Generation = None,
) -> RunView:
    """Stop a run, with its running steps and its children."""
    found = caller.find_run(run)
    if found["name"].startswith("duly.") and not _manages(caller):
        raise Forbidden("That run is duly's own, such as an alert. Leave it to a person.")
    bulk.cancel(caller.ledger, found, reason, generation)
    return _show(caller, found["id"])


@operation("POST", "/runs/{run}/retry", "run")
def retry_run(
    caller: Caller,
    run: Run,
    from_step: Annotated[
        str | None,
        Field(max_length=300, description="Run anew from this step."),
    ] = None,
    failed_items: Annotated[
        bool,
        Field(description="Run the failed items that it went on without, and all that follows."),
    ] = False,
    generation: Generation = None,
) -> RunView:
    """Resume a failed or cancelled run at the step where it stopped.

    It keeps its input, and goes on with the job as that is now. Of an each, only the items that did
    not succeed run again. `from_step` and `failed_items` repeat steps that have succeeded, so they
    need the scope manage, and an agent must leave them to a person.
    """
    found = caller.find_run(run)
    field = "from_step" if from_step else "failed_items" if failed_items else "run"
    # Each of these could repeat a step that was approved only once.
    if (from_step or failed_items or found["state"] == "succeeded") and not _manages(caller):
        raise Forbidden(
            "That would repeat steps that have succeeded. It takes a person, or a manage token that "
            "is not an agent's or held to some flows.",
            field=field,
        )
    if not _manages(caller) and found["name"] not in runs.defined_names(caller.deployment):
        raise Forbidden(f"{found['name']} is not a job or a flow now. Leave its runs to a person.")
    with blaming(field, UsageError):
        runs.retry(
            caller.deployment, found, from_step, failed_items=failed_items, generation=generation
        )
    return _show(caller, found["id"])


@operation("POST", "/events", "run", whole=True)
def emit_event(
    caller: Caller, event: Annotated[str, Field(min_length=1, max_length=1000)], payload: Any = None
) -> runs.Emitted:
    """Send an event to the runs that `wait_for` it. If none does yet, it is kept for 30 days."""
    with blaming("payload"):
        return runs.Emitted(event, runs.emit(caller.ledger, event, payload))
