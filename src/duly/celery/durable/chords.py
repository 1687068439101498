"""The ledger counts a chord's parts, whatever the app's result backend.

A chord that the ledger does not know was begun by a sender without duly, or has parts for other
services' workers. That is left to the backend, where those workers count too.
"""

import logging
import math
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from itertools import islice
from typing import TYPE_CHECKING, Any

from celery import Celery, states
from celery.app.task import Context
from celery.canvas import maybe_signature
from celery.exceptions import ChordError
from celery.result import GroupResult
from celery.utils.functional import _regen  # type: ignore[attr-defined]
from kombu.utils.encoding import ensure_bytes
from pydantic_core import from_json, to_json

from duly.celery.durable import batches
from duly.celery.durable.batches import Pending
from duly.celery.durable.publishing import durable_task

logger = logging.getLogger("duly")

sends_header = ContextVar("duly_chord", default=False)  # of a chord that the ledger counts
_failed_before: ContextVar[set[str] | None] = ContextVar("duly_failed_parts", default=None)

if TYPE_CHECKING:  # the real base is known only at run time
    _Backend = Any
else:
    _Backend = object


def run_chord(
    stock: Callable[..., Any], chord: Any, header: Any, /, *args: Any, **options: Any
) -> Any:
    """Send a chord's header as one batch, so that a sender which dies leaves no chord half sent."""
    app = options.get("app") or chord.app
    ours = isinstance(app.backend, ChordsMixin) and batches.is_active()
    ours = ours and all(durable_task(app, name) for name in _task_names(header))
    token = sends_header.set(ours)
    try:
        # The first parts of a generator are meant to run while it makes the rest.
        if not ours or batches.collecting() or isinstance(header.tasks, _regen):
            return stock(chord, header, *args, **options)
        with batches.using(pending := Pending(batches.ledger())):
            result = stock(chord, header, *args, **options)
        pending.is_closed = True
        pending.flush()
        return result
    finally:
        sends_header.reset(token)


def _task_names(canvas: Any) -> Iterator[str]:
    if isinstance(canvas, dict) and canvas.get("subtask_type") in ("group", "chain", "chord"):
        for name in ("tasks", "body"):  # the parts of an inner chord's header count elsewhere
            yield from _task_names(canvas["kwargs"].get(name))
    elif isinstance(canvas, dict):
        yield canvas["task"]
    elif canvas is not None:  # a generator is judged by its first task
        for part in islice(canvas, 1) if isinstance(canvas, _regen) else canvas:
            yield from _task_names(part)


class ChordsMixin(_Backend):  # type: ignore[misc]
    """Mixed into the app's own backend."""

    app: Celery

    def __init__(self, *args: object, **options: object) -> None:
        super().__init__(*args, **options)
        # A key-value backend puts its own way on the instance.
        self._apply_natively = self.__dict__.pop("apply_chord", super().apply_chord)

    def apply_chord(self, header_result_args: Any, body: Any, **options: Any) -> None:
        if not sends_header.get():
            self._apply_natively(header_result_args, body, **options)
            return
        self.ensure_chords_allowed()
        chord, results = header_result_args
        nested = not isinstance(results, _regen) and any(
            isinstance(x, GroupResult) for x in results
        )
        header = to_json(list(map(_ids, results)) if nested else None).decode()
        if pending := batches.collecting():
            pending.batch.setdefault("chords", {})[chord] = {"header": header}
        else:
            batches.ledger().tasks.send({"chords": {chord: {"header": header}}})

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        pending = batches.collecting()
        if pending and "header" in (chord := pending.batch.get("chords", {}).get(group_id, {})):
            chord["size"] = chord_size
        elif not self._count(group_id, size=chord_size):
            super().set_chord_size(group_id, chord_size)

    def add_to_chord(self, group_id: str, result: Any) -> None:
        if not self._count(group_id, add=result.id):
            super().add_to_chord(group_id, result)

    def on_chord_part_return(
        self, request: Context, state: str, result: object, **options: object
    ) -> None:
        chord, pending = request.group, batches.collecting()
        if not (chord and request.id and batches.may_record()):
            super().on_chord_part_return(request, state, result, **options)
            return
        part = f"{'' if request.group_index is None else request.group_index}:{request.id}"
        committer = pending if pending and pending.owner else None
        change = committer.batch.get("chords", {}).get(chord, {}) if committer else {}
        if "body" in change and part in change["parts"]:
            return
        value = self.encode([request.id, state, self.encode_result(result, state)])
        tasks, text = batches.ledger().tasks, b64encode(ensure_bytes(value)).decode()
        reply = tasks.count(chord, part=part, value=text, open=bool(committer))
        if not reply["known"]:
            if request.id not in (_failed_before.get() or ()):
                self._count_natively(request, state, result, **options)
            return
        change.setdefault("parts", []).append(part)
        if state in states.PROPAGATE_STATES:
            change["failed"] = True
        if reply.get("joins"):
            joiner = committer or Pending(batches.ledger())
            with batches.using(joiner), joiner.apart() as change["body"]:
                self._join(request)
        if committer:
            committer.batch.setdefault("chords", {})[chord] = change
        elif "body" in change:
            tasks.send({"chords": {chord: change}})

    def _fail_chain(self, *args: object, **options: object) -> None:
        """Celery skips a part that is stored as failed, but its attempt may have died uncommitted."""
        token = _failed_before.set(set() if batches.current() else None)
        try:
            super()._fail_chain(*args, **options)
        finally:
            _failed_before.reset(token)

    def get_state(self, task_id: str) -> Any:
        state = super().get_state(task_id)
        if state in states.PROPAGATE_STATES and (failed := _failed_before.get()) is not None:
            failed.add(task_id)
            return states.PENDING
        return state

    def _count(self, chord: str, **change: object) -> bool:
        return batches.may_record() and batches.ledger().tasks.count(chord, **change)["known"]

    def _count_natively(self, *args: object, **options: object) -> None:
        """The backend may read the parts' results, and forgets the chord once its body is sent."""
        self.flush_results()
        with batches.using(None):
            super().on_chord_part_return(*args, **options)

    def _join(self, request: Any) -> None:
        body: Any = maybe_signature(request.chord, app=self.app)
        try:
            self.app.amqp._retry_publish(body.delay, self._values(request.group))  # type: ignore[attr-defined]
        except Exception as error:
            logger.exception("Chord %r raised: %r", request.group, error)
            failed = isinstance(error, ChordError)
            self.chord_error_from_stack(
                body, error if failed else ChordError(f"Callback error: {error!r}")
            )

    def _values(self, chord: str) -> list[Any]:
        header, stored = batches.ledger().tasks.parts(chord)
        names = sorted(stored, key=lambda x: (float(x.partition(":")[0] or math.inf), x))
        parts = [self.decode(b64decode(stored[name])) for name in names]
        for task_id, state, value in parts:
            if state in states.PROPAGATE_STATES:
                cause = self.exception_to_python(value)
                raise ChordError(f"Dependency {task_id} raised {cause!r}") from cause
        if not (shape := from_json(header)):
            return [value for _, _, value in parts]
        by_id = {task_id: value for task_id, _, value in parts}

        def fill(ids: object) -> object:
            if isinstance(ids, list):
                return list(map(fill, ids))
            return by_id[ids] if ids in by_id else self.get_result(ids)

        return list(map(fill, shape))


def _ids(result: Any) -> Any:
    return list(map(_ids, result)) if isinstance(result, GroupResult) else result.id
