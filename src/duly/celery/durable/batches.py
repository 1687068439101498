"""Writes that must reach the ledger together: a task's end with what follows it, or a chord's header."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import get_ident

from kombu.exceptions import OperationalError

from duly.celery.durable.messages import Message
from duly.celery.engine import Engine
from duly.celery.registry import AnyTask
from duly.errors import Unavailable
from duly.ledger import Ledger
from duly.ledger.records import Batch
from duly.ledger.tasks import graph_fields

# No script may be long, so a caller's larger batch is sent in pieces. A task's is not: after a crash
# the task would send those pieces again, under new ids.
_MOST_TASKS, _MOST_BYTES = 200, 4 * 2**20


class Pending:
    """A batch that is being put together. `owner` is the message of the task that is running."""

    def __init__(self, ledger: Ledger, owner: Message | None = None) -> None:
        self.ledger, self.owner = ledger, owner
        self.batch: Batch = {}
        self.is_collecting = owner is None  # a task's calls go at once, until its body has ended
        self.is_replaced = False  # a retry or a replacement has taken its task's place
        self.is_marked_failed = False  # the backend has its task's failure
        self.is_closed = False  # it has been handed over, so nothing more can join it
        self.thread, self._in_pieces = get_ident(), owner is None
        self._count = self._bytes = 0

    def is_of(self, task_id: str | None) -> bool:
        return bool(self.owner and self.owner.headers["id"] == task_id)

    def add(self, task: AnyTask, message: Message) -> None:
        if self.owner:  # a new one even for its own message, and the same in each attempt
            tag = f"{self.owner.properties['delivery_tag']} {self._count}".encode()
            message.properties["delivery_tag"] = hashlib.blake2b(tag, digest_size=12).hexdigest()
        spec, graph = message.spec(task)
        is_full = len(self.batch.get("tasks", ())) >= _MOST_TASKS or self._bytes > _MOST_BYTES
        if is_full and self._in_pieces:
            self.flush()
        self.batch.setdefault("tasks", []).append(spec)
        self.batch.setdefault("graphs", {})[graph.hash] = graph_fields(graph)
        self._count, self._bytes = self._count + 1, self._bytes + len(spec["message"])

    @contextmanager
    def apart(self) -> Iterator[Batch]:
        """Yield a batch of its own for what is sent meanwhile. The results so far stay in sight."""
        outer, in_pieces, results = self.batch, self._in_pieces, self.batch.get("results", {})
        inner: Batch = {"results": dict(results)}
        self.batch, self._in_pieces = inner, False
        try:
            yield inner
        finally:
            self.batch, self._in_pieces = outer, in_pieces
            stored = inner.get("results", {})
            inner["results"] = {key: x for key, x in stored.items() if x is not results.get(key)}

    def flush(self, *, tasks: bool = True) -> None:
        """Send the chords that were begun so far, and by default the messages too."""
        chords = self.batch.get("chords", {})
        begun = {name: chords.pop(name) for name, x in list(chords.items()) if "header" in x}
        piece: Batch = {"chords": begun} if begun else {}
        if tasks and self.batch.get("tasks"):
            piece |= {"tasks": self.batch.pop("tasks"), "graphs": self.batch.pop("graphs")}
            self._bytes = 0
        try:
            if piece:
                self.ledger.tasks.send(piece)
        except Unavailable as error:  # as what `delay()` raises without its broker
            raise OperationalError(str(error)) from error


_current: ContextVar[Pending | None] = ContextVar("duly_batch", default=None)


def current() -> Pending | None:
    """A copy of the context, as asyncio and asgiref make, can outlive the batch."""
    pending = _current.get()
    return None if not pending or pending.is_closed else pending


def collecting() -> Pending | None:
    """Return the batch that is to take what this thread sends, unless that goes at once."""
    pending = current()
    # What another thread adds could come just too late for the commit.
    return pending if pending and pending.is_collecting and pending.thread == get_ident() else None


def ledger() -> Ledger:
    if pending := current():
        return pending.ledger
    assert Engine.current
    return Engine.current.ledger


@contextmanager
def using(pending: Pending | None) -> Iterator[None]:
    token = _current.set(pending)
    try:
        yield
    finally:
        _current.reset(token)


def body_has_ended(task_id: str | None) -> None:
    """From now on, what this task sends is committed with its result. An eager one has another id."""
    if (pending := current()) and pending.is_of(task_id):
        pending.is_collecting = True


def is_active() -> bool:
    """Whether messages go to the ledger. A canvas that has begun there also ends there."""
    return bool(collecting() or (Engine.current and Engine.current.durable))


def may_record() -> bool:
    """Whether the app is durable, or the caller is a task that was sent while it was."""
    return bool(current() or is_active())
