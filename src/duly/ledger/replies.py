"""The ledger's scripts, and what each replies. Their headers in `lua/` describe the requests.

Lua cannot tell an empty list from an empty table, so any empty list here arrives as `{}`.
"""

from typing import Any, Literal, Required, TypedDict

from duly.ledger.records import Address, Entry, Value
from duly.ledger.scripts import Script


class Reply(TypedDict, total=False):
    timer: int  # milliseconds until the earliest timer that the script has set


class SubmitReply(Reply, total=False):
    # "exists": nothing was changed. "no graph": store the graph, and send the request again.
    outcome: Required[
        Literal["created", "exists", "archived", "no graph", "too many tags", "damaged"]
    ]
    digest: str  # of the archived run's name and input


class SubmitManyReply(Reply):
    outcomes: list[SubmitReply]


class RenameReply(Reply):
    moved: int  # how many runs


class ExchangeReply(Reply, total=False):
    claims: list[dict[str, Any]]  # each has the fields of a Claim
    caught_up: bool  # nothing else is waiting for this executor
    cancelling: list[str]  # runs whose running steps are to be stopped
    gone: bool  # the executor's lease has run out, and it must stop


class SweepReply(Reply, total=False):
    gone: Required[list[str]]  # those of the worker's executors whose leases had run out
    silent: Required[dict[str, str]]  # any executor that has missed a heartbeat, with its `about`
    others: Required[dict[str, str]]  # likewise other workers' executors, if there are few
    cancelling: Required[list[str]]
    repair: Required[bool]  # it is this worker's turn to run repair.lua
    next: int  # milliseconds until the ledger has more to do
    urgent: int  # the priority of an urgent step that the worker has been too busy to claim


class FencedReply(Reply, total=False):
    stale: bool  # the claim is no longer the caller's


class ArriveReply(FencedReply, total=False):
    """The node that will get the value, if this step is the last that it waits for."""

    graph: str
    address: Address
    input: Value


class EffectReply(Reply, total=False):
    # "sending": another step is. "held": by a restore. "unknown": an earlier sender has died.
    outcome: Literal["go", "done", "sending", "held", "unknown", "stale"]
    result: Value
    entry: Entry  # of the step that has sent it
    at: int


class CancelReply(Reply):
    cancelled: bool  # false if there was nothing left to stop


class ChordReply(Reply, total=False):
    known: Required[bool]  # false for a chord that the app's result backend counts
    joins: bool  # this part has completed it, and must send its body


class WaitingReply(Reply, total=False):
    steps: Required[list[dict[str, Any]]]  # see `WaitingStep` in queues.py
    offset: int  # for the next page, if there may be one


class RetryReply(Reply):
    outcome: Literal["retried", "busy", "chord_ended"]


class DecideReply(Reply):
    outcome: Literal["decided", "unknown"]


class EmitReply(Reply):
    woken: int


class FireReply(Reply):
    fired: list[str]  # the ids of the new runs


class RescheduleReply(Reply, total=False):
    skip: int  # send the request again with this, unless it is done


class FillReply(Reply):
    started: bool  # false if the slot has a run already


class NoticeReply(Reply):
    changed: bool  # the inbox has gained or lost an item


class FeedReply(Reply):
    entries: list[tuple[str, tuple[str, str]]]  # none while another process is reading the feed


class RepairReply(Reply, total=False):
    faults: Required[list[tuple[str, str]]]  # a run, and what is wrong with it
    checked: Required[int]
    cursor: str  # unless all runs were seen


class UnsavedReply(Reply):
    runs: list[tuple[str, str, str, int, int, int]]  # see `_Unsaved` in saving.py


class SavedReply(Reply):
    alerted: bool  # the inbox says that runs are waiting to be saved


class ForgetReply(Reply):
    forgotten: bool


class TrimReply(Reply):
    deleted: list[str]


class RecallReply(Reply):
    here: bool  # whether the run is in Redis now


SUBMIT = Script("submit", SubmitReply)
SUBMIT_MANY = Script("submit_many", SubmitManyReply)
EXCHANGE = Script("exchange", ExchangeReply)
SWEEP = Script("sweep", SweepReply)
REGISTER = Script("register", Reply)
REPORT_DEATH = Script("report_death", Reply)
LIMITS = Script("limits", Reply)
CHECKPOINT = Script("checkpoint", FencedReply)
ARRIVE = Script("arrive", ArriveReply)
EFFECT = Script("effect", EffectReply)
CANCEL = Script("cancel", CancelReply)
WAITING = Script("waiting", WaitingReply)
RETRY = Script("retry", RetryReply)
DECIDE = Script("decide", DecideReply)
SEND_TASKS = Script("send_tasks", Reply)
COUNT_PART = Script("count_part", ChordReply)
REVOKE_TASKS = Script("revoke_tasks", Reply)
EMIT = Script("emit", EmitReply)
PUBLISH = Script("publish", Reply)
RENAME = Script("rename", Reply)
RENAME_HISTORY = Script("rename_history", RenameReply)
FIRE = Script("fire", FireReply)
RESCHEDULE = Script("reschedule", RescheduleReply)
FILL = Script("fill", FillReply)
NOTICE = Script("notice", NoticeReply)
AUDIT, ERASE_AUDIT = Script("audit", Reply), Script("erase_audit", Reply)
FEED = Script("feed", FeedReply)
REPAIR = Script("repair", RepairReply)
ADOPT_HISTORY = Script("adopt_history", Reply)
UNSAVED = Script("unsaved", UnsavedReply)
SAVED = Script("saved", SavedReply)
FORGET = Script("forget", ForgetReply)
TRIM = Script("trim", TrimReply)
RELEASE = Script("release", Reply)
RECALL = Script("recall", RecallReply)
ABANDONED = Script("abandoned", Reply)
