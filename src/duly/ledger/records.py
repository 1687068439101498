"""The records that Python and the Lua scripts share. They are defined only here.

`ops/lint_lua.py` refuses a script that uses a field which is not declared, and the tests check what
the scripts store and reply against these types. Times are milliseconds since the epoch, except slots,
which are seconds. A flag is true or absent, and a counter is absent at zero. A `Value` is a string in
one of the forms that values.py lists. A plug-in declares its own fields in a subclass, in `records.py`.

These words recur in the fields and in the scripts:

    frame       a graph inside a run: a canvas that a step has returned, or a function flow's call
    generation  one pass of a run through its graph. A retry of the run begins the next
    parked      of a step: it waits for a time, a permit, an event, a person or a child run
    granted     of a step: it has all the permits of its semaphores, but no executor yet
    live        of a step: its result is still wanted, so it may go on
    cleanup     the undo steps and error handlers that run before a failed or cancelled run ends
    milestone   the node at which a job's work counts as done, before its output is delivered
    follower    the run of a job that comes `after` another job
    turn        a function flow's code running once, from its new results to its next calls
"""

import hashlib
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple, Required, TypedDict

from duly.graph.semaphores import Semaphore

Value = str
# A step's place in its run: [frame/]node[.index]..., with an index for each `each` around it.
Address = str
Entry = str  # how queues, timers and the inbox name a step: "ADDRESS RUN"
State = Literal["queued", "running", "waiting", "succeeded", "failed", "skipped", "cancelled"]


# A user's priorities go from 0, which is first, to 9. These come before them all, and a worker whose
# executors are all busy starts a spare one for them. A starved step is one that slow steps of other
# flows have kept waiting; see lua/include/spares.lua.
ALERT_PRIORITY, URGENT_PRIORITY, STARVED_PRIORITY = -3, -2, -1
FAILED_ITEMS = "!"  # in a run's `redo`, it stands for every item of an `each` that has failed


class RetrySpec(TypedDict):
    tries: int
    delays: list[int]  # before each further try; the last one repeats


class Rewind(TypedDict, total=False):
    """Where work starts over, so that no try begins on half-done work or keeps a rejected output."""

    to: Required[Address]  # the step that is done anew, with all that follows it
    first: Required[Address]  # a failure from this step on needs a rewind,
    last: Required[Address]  # until this one has succeeded
    work: Address  # the last step of the work, if it has a setup stage


class JobSpec(TypedDict, total=False):
    """What the scripts need in order to fire a job's slots and start the jobs that follow it."""

    flow: str  # whose limits apply to its runs
    paused: bool  # in its file
    holds_followers: bool  # they start at its second milestone, which follows any approval


class MessageRecord(TypedDict, total=False):
    """What has come of sending a step's task through its `apply_async`. It overrides the node."""

    fields: Value  # of its `Node`, for the executor
    arguments: Value  # if they have been changed
    ready_queue: str
    priority: int
    delay: int
    expires: int
    dropped: str  # why nothing was sent, so that the step is skipped
    generation: int


class RunOptions(TypedDict, total=False):
    """What a run is given when it is recorded, and keeps."""

    name: Required[str]
    graph: Required[str]  # its hash
    semaphores: Sequence[Semaphore]  # of the run as a whole
    exclusive: bool  # it holds a lock, so none of its steps may ever run twice at once
    priority: int
    due: int  # it starts no sooner
    expires: int  # it is cancelled if it has not started by then
    named: bool  # its caller chose its id
    delivery_tag: str  # of the Celery message that it is, in a durable app
    slot: int
    slots: int  # this one record stands for so many missed or paused slots,
    last_slot: int  # up to this one
    job: JobSpec  # only for the run of a job
    retry: RetrySpec
    rewind: Rewind
    sample: int  # it takes only so many items, sends nothing and saves no state
    headers: Value  # for each step that has no message of its own
    sender: Value  # the request of the message that has started it, with its links
    finalizer: Address  # the step that runs last, however the run ends
    host: str  # the host that its steps are pinned to
    shadow: bool  # it runs in full, but sends nothing and saves no state
    tags: dict[str, str]  # its own, and those of the run that has started it; never empty
    fair: str  # a digest of the key, such as a tenant, by which its flow's runs take turns


class RunSpec(RunOptions, total=False):
    """A run that is to be recorded. Without `id` and `input` it is a template."""

    id: str
    input: Value
    delay: int  # from now, in place of `due`
    messages: dict[Address, MessageRecord]  # of its first steps
    caller: str  # the run whose step is starting it, and whose tags it inherits
    missed: str  # why its slot is only recorded, and not run
    followers: list["RunSpec"]  # the runs that start when its work is done


class RunRecord(RunOptions, total=False):
    id: Required[str]  # added by the reader, as are the next two
    input: Value
    archived: bool

    state: Required[State]
    created: Required[int]
    started: int
    worked: int  # when it passed its milestone
    ending: State  # how it will end, once its cleanup has run
    ended: int
    output: Value
    error: Value
    failed: Address  # the step whose error that is
    reason: str  # why it was skipped or cancelled
    missed: bool
    following: int  # the slot after `last_slot`, while a pause may still extend this record
    token: int  # the fencing token of its semaphores

    # How many of its steps are in each of these states.
    enqueued: int
    running: int
    parked: int
    granted: int
    asking: int  # parked for a person

    generation: int  # how often it has been retried or rewound
    input_generation: int  # the last in which its input changed
    reopened: int  # when it was last retried
    # The names or addresses of the steps that this generation runs again.
    redo: dict[str, bool]
    idle: int  # how long it has waited between its tries,
    idle_since: int  # apart from the wait that began now and has not ended
    failed_items: int  # how many its `each(errors="keep")` have gone on without
    tries: int  # by its `retry` policy
    rewinding: bool  # it is stopping its steps, and will then start its work over
    graceful: bool  # it is cancelled, but its running steps may finish

    failures: int  # how many failed members of groups have error handlers that have yet to run
    cleanups: int  # how many undo steps and error handlers have yet to run
    cleaning: int  # the id of the one that is running
    handling: Address  # the step whose error that one has got
    finalized: bool  # its finalizer has been entered
    has_messages: bool
    has_dropped: bool  # it has gone on without a branch or a call, whose steps are no longer live
    unclean: Address  # one that has failed
    awaits_steps: bool  # it closes only once its running steps have stopped
    clearing_waits: bool  # its parked steps have yet to be cancelled,
    cursor: str  # from this point of a scan
    ready_cursor: str  # and the same for its steps in ready queues

    parent: Entry
    parent_generation: int  # that step's `input_generation`
    after: str  # the run that it is a follower of
    host_wait: int  # how long its steps wait for their `host`
    host_lost: bool  # one of them has waited longer than that
    reported: bool  # Celery knows how its task has ended
    chord: str  # the durable app's chord in which its task has been counted as failed
    parts: list[str]  # under these names
    staged: bool  # it has changes to `current_run().state` to save
    restored: bool  # it comes from a backup
    recalled: int  # when it was brought back from history
    forgotten: int  # when its values, steps and log were erased
    cancel: str  # these two hold the token of a request, so that it can be sent again
    filled: str

    # See updates.py.
    updates: int
    trimmed: int  # so many of the first have been dropped
    update_bytes: int  # of the others
    progressed: int

    spend: dict[str, int]  # see spend.py


class Decision(TypedDict, total=False):
    approved: Required[bool]
    by: Required[str]
    at: Required[int]
    note: str
    edited: bool
    token: str


class Heard(TypedDict, total=False):
    """The event that a step has taken."""

    id: Required[int]
    at: Required[int]
    expires: Required[int]
    sole: bool  # no other step was given it


class AttemptRecord(TypedDict, total=False):
    """An earlier attempt of a step."""

    state: str
    queued: int
    started: int
    ended: int
    executor: str
    error: Value


class StepRecord(AttemptRecord, total=False):
    """One node of one run. What it has of an `AttemptRecord` describes its latest attempt."""

    input: Value
    called: bool  # `input` holds all of its arguments, as `self.retry()` or its message gave them
    message: MessageRecord
    output: Value
    reason: str  # why it waits, or was skipped or cancelled
    attempt: int  # raised by each claim, and so the fence for commits
    retries: int  # by its own policy
    tries: int  # by its run's
    crashes: int
    suspected: int  # how often an event loop has died while running it
    alone: bool  # an async step that must have a process to itself
    lines: tuple[int, int]  # an attempt, and how many of that one's log lines are stored
    updates: tuple[int, int]  # likewise
    progress: tuple[float, float, str]

    enqueued: bool  # it is in a ready queue
    deferred: bool  # it is queued only because the script that reached it had run out of time
    host: str
    claimed: bool
    exclusive: bool  # it has begun an effect
    stopping: bool  # it has lost a race, and its worker is to stop it

    wait: Literal["timer", "sleep", "semaphore", "event", "person", "child", "rewind"]  # if parked
    due: int
    since: int  # when its wait began, if `due` is a delay from then and not a fixed time
    wait_list: str  # the key of the sorted set that it waits in
    woken: bool  # while it was running, so that its next snooze ends at once
    event: str
    heard: Heard
    child: str  # the run that it has started
    awaits: str  # the key of an effect that it cannot send yet
    asks: Literal["approval", "rerun", "effect", "mismatch"]
    effect: str  # the key of the one that it asks about
    draft: Value  # what a step's own code has asked a person to approve
    answer_field: str  # of its run, where the answer to that goes
    schema: str  # the JSON Schema that an edit of the draft must fit
    decision: Decision

    semaphores: Sequence[Semaphore]  # in place of its node's, once their names are filled in
    permits: int  # how many of them it has acquired
    granted: bool  # all of them, and it is not yet claimed
    token: int
    sequence: int  # its position in a wait list, which it keeps in the ready queue

    count: int  # a group's branches, or an each's items,
    entered: int  # of which so many have started,
    done: int  # and ended
    failed: int
    skipped: int
    failing: int  # how many items in a row have failed
    arriving: int  # how many more have announced their outputs
    stopped_by: Address  # the step inside it that will keep it from having an output
    handlers: list[Address]  # those of its failure, which has ended only its branch of a group
    items: str  # the name of the pages that hold an each's items
    page: int  # their size
    item_outcome: Value  # a skip or an error that has ended the item which it is part of
    chosen: int  # the branch that it has chosen, or that has ended first
    won: bool  # with an output
    frame: str  # of the canvas that it has returned
    tail: bool  # that frame returns to this one's caller
    canvas: str  # the graph of the frame that it is in

    # Of a function flow's own node.
    turn: str  # the token of its latest turn
    resumes: bool  # its next claim goes on with the same attempt
    began: int  # when it was first claimed
    calls: int  # how many it has made,
    results: int  # how many of them have ended,
    seen: int  # and how many of those it has acted on
    patches: list[str]  # the names for which `patched` is true
    cause: int  # the place among the results of the failure that has ended it
    retried: bool  # its next turn must work out what the retry keeps

    generation: int  # the last to reach it
    input_generation: int  # the one that gave it its input
    output_generation: int
    previous_state: str  # until this generation has started it
    cleanup: int  # for an undo step or an error handler, its run's `cleaning`
    undone: bool


class FrameRecord(TypedDict, total=False):
    graph: Required[str]
    back: Required[Address]  # the step that gets its output
    call: int  # if that is a function flow: the number of the call,
    digest: str  # as in its CallRecord,
    turn: str  # the turn that made it,
    at: int  # and the time that its result is to have
    ended: bool  # it has a result, or was cancelled


class CallRecord(TypedDict, total=False):
    """A call that a function flow has made."""

    frame: Required[str]
    name: Required[str]
    digest: Required[str]  # of what was called, and with what
    generation: int


class NewCall(CallRecord, total=False):
    number: Required[int]
    graph: Required[str]
    input: Required[Value]
    since: int  # the latest generation among the results that the function had seen


class ResultRecord(TypedDict, total=False):
    """How a call has ended: with one of the last three fields."""

    call: Required[int]
    at: Required[int]
    generation: int
    output: Value
    error: Value
    skipped: str


class FunctionState(TypedDict, total=False):
    """What the claim of a function flow's turn has from its StepRecord."""

    turn: Required[str]
    began: Required[int]
    generation: Required[int]
    calls: Required[int]
    results: Required[int]
    seen: Required[int]
    patches: list[str]
    retried: bool
    latest: ResultRecord  # if just one is new
    ahead: bool  # the executor has taken this turn without a claim; see `accepts` in functions.lua


class NodeRecord(TypedDict, total=False):
    """What the scripts know of a node. `Node` and `Position` in graph/nodes.py describe the fields."""

    kind: Required[str]
    name: Required[str]
    next: int
    up: int
    branch: int
    item: bool  # the node above it is an each
    first: int
    count: int
    handlers: list[int]
    undo: int
    cleanup: bool
    ready_queue: str
    branch_queue: str  # the one that all its branches start in, whose workers then start them
    priority: int
    semaphores: list[Semaphore]
    exclusive: bool
    interrupted: str
    max_crashes: int
    milestone: bool
    through: bool
    host: str
    pins_host: int
    limit: int
    batch: int
    keeps_errors: bool
    waits_for_all: bool
    question: str
    labels: list[Value]  # the names of the branches of a `first`
    default: Value
    delay: int
    at: int
    expires: int
    expires_in: int
    timeout: int


class ErrorRecord(TypedDict, total=False):
    """An exception. The scripts treat it as a value, and write only the first three fields."""

    module: Required[str]
    type: Required[str]
    message: Required[str]
    traceback: str
    bases: list[tuple[str, str]]  # its base classes' modules and names
    args: list[Any]
    details: str  # its arguments and attributes, in kombu's JSON
    members: list["ErrorRecord"]  # of an exception group
    title: str  # of pydantic's ValidationError,
    faults: list[dict[str, Any]]  # with its errors


class Notice(TypedDict, total=False):
    """An item of the inbox that no step waits on. An alert has the same form."""

    kind: Required[str]
    name: Required[str]
    text: Required[str]
    at: int
    run: str
    address: Address
    critical: bool
    count: int  # how many failures it stands for
    key: str  # of the item that an alert is about


class Claim(NamedTuple):
    """An executor's right to run one attempt of a step. The fields are the step's and its run's."""

    run: str
    name: str
    graph: str
    address: Address
    attempt: int
    input: Value
    slot: int = 0
    called: bool = False
    retries: int = 0
    crashes: int = 0
    input_generation: int = 0
    token: int = 0
    run_token: int = 0
    exclusive: bool = False
    cleanup: bool = False  # a cancellation does not stop it
    permits: int = 0
    message: Value = ""  # its `fields`
    headers: Value = ""
    function_state: FunctionState | None = None
    called_by: tuple[str, int] | None = None  # the turn of a function flow, and the time now

    @property
    def entry(self) -> Entry:
        return f"{self.address} {self.run}"

    @property
    def key(self) -> str:
        """What names the step in every attempt and generation of its run."""
        return f"{self.run}:{self.address}"

    def is_stopped_by(self, cancelling: Collection[str]) -> bool:
        """`cancelling` has the ids of runs, and the entries of steps that have lost a race."""
        return self.entry in cancelling or (self.run in cancelling and not self.cleanup)

    @property
    def number(self) -> int:
        """Its node's number in its graph."""
        return int(self.address.rpartition("/")[2].partition(".")[0])


class TaskSpec(TypedDict):
    run: RunSpec
    message: str  # see celery/durable/messages.py


class ChordChange(TypedDict, total=False):
    header: str  # its parts' ids, as JSON, if their results are nested
    size: int
    parts: list[str]  # the names of those that were counted, and that this batch commits
    failed: bool  # one of them has failed
    body: "Batch"  # what to write once every part is committed


class StoredResult(TypedDict, total=False):
    value: Required[str]
    db: Required[int]
    expires: int  # in seconds


class Batch(TypedDict, total=False):
    """What Celery has sent and stored in a durable app, to be written by one script."""

    tasks: list[TaskSpec]
    graphs: dict[str, list[str]]  # theirs, by hash: the fields and values of each
    retry: TaskSpec  # the next attempt of the task that commits this
    unreported: bool  # that task has failed, and its backend does not know
    chords: dict[str, ChordChange]
    results: dict[str, StoredResult]  # by their keys in Celery's Redis backend


class Outcome(TypedDict, total=False):
    """What an executor reports of an attempt. Without `outcome`, the attempt is still running."""

    outcome: Literal[
        "done",  # with its `value`, or the `graph` of a canvas that it has returned
        "failed",  # with the error as `value`
        "retry",  # likewise, and after `delay`
        "skipped",
        "revoked",  # it was not run, and its run is cancelled for a `reason`
        "stopped",  # by a cancellation
        "interrupted",  # its process has died, or must
        "unstarted",  # the executor gives the claim back
        "needs_semaphores",  # likewise, until it has acquired these `semaphores`
        "sent",  # likewise, now that its task has been sent and has a `message`
        "snooze",  # run it again after `delay` or at `due`, without using up a retry
        "unknown_effect",  # ask a person whether `effect` was sent
        "needs_approval",  # ask a person about `value`, and run it again with the answer
        "split",  # an each has `count` items
        "choose",  # a branch
        "listen",  # for an `event`
        "spawn",  # a `child` run
        "calls",  # a function flow waits for its `calls`
        "rewind",  # it has been retried, and keeps only the results that it has `seen`
        "mismatch",  # its calls are not the recorded ones, and a person must look
    ]
    value: Value
    graph: str
    reason: str
    final: bool  # its run's retry policy does not apply
    delay: int
    due: int
    arguments: Value  # for the retry
    message: MessageRecord  # of the retry, or of the step itself
    messages: dict[Address, MessageRecord]  # of the steps that get its output
    charged: bool  # the interruption counts as a crash of this step
    suspect: int  # or may be its fault: after so many of those it runs `alone`
    alone: bool
    semaphores: Sequence[Semaphore]
    awaits: str
    wakeable: bool  # end the snooze early if a provider recovers
    effect: str
    answer_field: str
    schema: str
    count: int
    items: str
    page: int
    chosen: int
    event: str
    child: RunSpec
    batch: Batch

    after: str  # the token of a function flow's last turn,
    turn: str  # and of this one
    ahead: int  # it had no claim for this turn, and has counted on so many results
    at: int  # for the step before such a turn: the time of its result
    seen: int
    calls: list[NewCall]
    more: bool  # it has made more calls than one script takes
    cancels: list[str]  # the frames of calls
    patches: list[str]
    cause: int
    forgets: list[int]  # the numbers of calls
    undo: list[dict[str, str]]  # the undo steps of the calls that it keeps

    state: dict[str, str]  # its changes to `current_run().state`
    read: dict[str, str]  # digests of what it had read of those keys
    progress: tuple[float, float, str]
    lines: list[str]  # of its log
    offset: int  # the number of the first of them
    updates: list[str]  # for those who stream its run, each as JSON
    first_update: int


class Report(Outcome):
    run: str
    address: Address
    attempt: int


def frame_of(claim: Claim) -> str:
    """Return the frame of the canvas that a step returns, as `expand` in graph.lua names it."""
    return hashlib.sha1(claim.address.encode(), usedforsecurity=False).hexdigest()[:16] + "/"


def split_address(address: Address) -> tuple[str, int, list[str]]:
    """Return an address's frame, its node's number, and its index in each `each` around it."""
    frame, slash, rest = address.rpartition("/")
    number, *indices = rest.split(".")
    return frame + slash, int(number), indices


def run_in(entry: Entry) -> str:
    """Return the id of an entry's run."""
    return entry.partition(" ")[2]


def parent_of(run: RunRecord) -> str:
    """Return the id of the run that has this one as its child, or "" if none has."""
    return run_in(run.get("parent", ""))
