"""What the ledger keeps of an event, and the fields that hooks add to a run."""

from typing import Required, TypedDict

from duly.ledger import RunRecord


class EventRecord(TypedDict, total=False):
    """Times are milliseconds. `Event` in event_log.py describes the fields that it has too."""

    hook: Required[str]
    id: Required[str]
    admission: Required[str]  # "admitted", "shadow", "noticed" or "filtered"
    source: Required[str]
    received: Required[int]
    hooked: int  # when its hook first got it
    polled: int  # when a poll first listed it
    poll: str  # the run that took it, if a poll did
    runs: dict[str, str]  # by job
    earlier: list[tuple[str, str]]  # the jobs and runs from before its replays
    repeats: int
    replays: int
    held: tuple[str, str]  # the run that holds its large payload, and that as a value
    token: str
    digest: str
    reason: str
    type: str
    key: str
    time: int
    emits: str
    variant: str


class EventRun(RunRecord, total=False):
    hook: str
    event: str  # its event's id; in a batch, the first one's
    events: int  # how many it has been given
    latest: int  # the time of the event that a debounced run has
    gathered: int  # how many bytes of its job's backlog it holds
    polled: int  # it has taken events as a poll, and they are kept for so long
