"""The base of steps and flows. `delay()` on one records a run in the ledger, and sends no message."""

import asyncio
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, cast

from celery.canvas import Signature
from celery.exceptions import Ignore, Reject
from kombu.utils.functional import maybe_list

from duly.celery import binding, bulk, kombu_json, registry, sending
from duly.celery.app import current_engine
from duly.celery.backend import result_by_id, result_of
from duly.celery.canvas import runs_eagerly
from duly.celery.engine import Engine
from duly.celery.options import effective_options, headers_in
from duly.celery.registry import AnySignature, RegisteredStep, RegisteredTask
from duly.celery.results import RunResult
from duly.errors import DefinitionError, Unavailable, UsageError
from duly.graph.semaphores import StartPolicy
from duly.ledger import NewRun, values

_CANVAS_OPTIONS = ("chain", "chord", "group_id", "link", "link_error")
# What a run keeps of the call that has started it: apply_async's options, and the request's fields.
_SENDER_FIELDS = {"link": "callbacks", "link_error": "errbacks", "group_id": "group"} | {
    name: name for name in ("chain", "chord", "group_index", "reply_to", "root_id", "parent_id")
}


if TYPE_CHECKING:

    class Chainable(AnySignature):
        """A Signature is a dict, so without this, mypy reads `a | group(...)` as a dict union."""

        def __or__(self, other: AnySignature) -> "Chainable": ...  # type: ignore[override]

else:
    Chainable = Signature


class DurableTask(RegisteredTask):
    # These apply when a client without duly sends a message that names this task: see `run`.
    acks_late = ignore_result = store_errors_even_if_ignored = True
    typing = False
    eager_canvas: AnySignature | None = None  # of a flow that has plain tasks

    def register(self) -> None:
        """Make it known by name to this process, and to its app if there is one yet."""
        registry.add(self)
        if Engine.current:
            Engine.current.register(self)

    def signature(self, args: Any = None, *more: Any, **options: Any) -> Chainable:
        """Return a signature, without needing an app yet."""
        return Chainable(self, args, *more, **options)

    subtask = signature

    if TYPE_CHECKING:

        def s(self, *args: Any, **kwargs: Any) -> Chainable: ...
        def si(self, *args: Any, **kwargs: Any) -> Chainable: ...

    else:  # hidden from mypy, which then reports `step | step` by itself

        def __or__(self, other):
            raise DefinitionError(f"A canvas is made of signatures: write {self.name}.s() | ...")

    def apply_async(  # type: ignore[override]
        self,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        task_id: str | None = None,
        *,
        countdown: float | None = None,
        eta: datetime | str | None = None,
        expires: float | datetime | str | None = None,
        queue: str | None = None,
        priority: int | None = None,
        tags: Mapping[str, str] | None = None,
        **options: Any,
    ) -> RunResult:
        """Record a run, and return its result. The same `task_id` twice is one run.

        A tag's name has up to 64 letters, digits and `. : / _ -`, and its value up to 200 characters.
        """
        engine = current_engine()
        if self._is_eager(engine):
            return self._apply_eagerly(args, kwargs, options)
        own = countdown, eta, expires, queue, priority, tags
        new_run, headers = self._prepare(engine, args, kwargs, *own, **options)
        run = sending.prepare(engine, new_run, task_id, headers)
        return result_of(engine, run if isinstance(run, str) else engine.ledger.runs.record(run))

    async def aapply_async(
        self,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        task_id: str | None = None,
        *,
        countdown: float | None = None,
        eta: datetime | str | None = None,
        expires: float | datetime | str | None = None,
        queue: str | None = None,
        priority: int | None = None,
        tags: Mapping[str, str] | None = None,
        **options: Any,
    ) -> RunResult:
        """`apply_async()`, for a coroutine. If it is cancelled, the run may have been recorded."""
        engine = current_engine()
        if self._is_eager(engine):
            return await asyncio.to_thread(self._apply_eagerly, args, kwargs, options)
        own = countdown, eta, expires, queue, priority, tags
        new_run, headers = self._prepare(engine, args, kwargs, *own, **options)
        prepare = partial(sending.prepare, engine, new_run, task_id, headers)
        run = await asyncio.to_thread(prepare) if sending.may_hook(new_run, headers) else prepare()
        run = run if isinstance(run, str) else await engine.ledger.async_runs.submit(run)
        return result_of(engine, run)

    def delay_many(
        self, items: Iterable[object], *, task_ids: Iterable[str] | None = None, **options: Any
    ) -> list[RunResult]:
        """Start a run for each item: a dict of arguments, a tuple of them, or the only one.

        All are checked before any starts. The options are those of `apply_async`, for every run.
        """
        engine, calls = current_engine(), bulk.calls_of(self.name, items)
        if self._is_eager(engine):
            return [self._apply_eagerly(*call, options) for call in calls]
        runs = bulk.submit(engine, calls, task_ids, partial(self._prepare, engine, **options))
        return [result_of(engine, run) for run in runs]

    async def adelay_many(
        self, items: Iterable[object], *, task_ids: Iterable[str] | None = None, **options: object
    ) -> list[RunResult]:
        """`delay_many()`, in a thread, since checking the items would hold the event loop."""
        return await asyncio.to_thread(self.delay_many, items, task_ids=task_ids, **options)

    def AsyncResult(self, task_id: str, **options: object) -> RunResult:
        """Return the result of a run by its id."""
        return result_by_id(current_engine(), task_id, **options)

    def _prepare(
        self,
        engine: Engine,
        args: Sequence[object] | None,
        kwargs: Mapping[str, object] | None,
        /,
        countdown: float | None = None,
        eta: datetime | str | None = None,
        expires: float | datetime | str | None = None,
        queue: str | None = None,
        priority: int | None = None,
        tags: Mapping[str, str] | None = None,
        **options: object,
    ) -> tuple[NewRun, dict[str, Any]]:
        """Check a call, and return its run and its headers. It does not use the ledger."""
        headers, sender = self._read_options(options) if options else ({}, None)
        if queue is None and options.get("routing_key"):
            queue = binding.queue_of(engine.app, options)
        if queue is not None:
            queue = StartPolicy.parse(
                {"queue": getattr(queue, "name", queue) or None}, self.name
            ).queue
        call = args or (), kwargs or {}
        new_run = engine.prepare_run(self, *call, queue=queue, replies=sender is not None)
        if countdown or eta or expires or priority is not None:
            engine.set_start_options(
                new_run, countdown=countdown, eta=eta, expires=expires, priority=priority
            )
        engine.set_tags(new_run, tags)
        if sender is not None:
            text = kombu_json.dump(sender, f"A link of {self.name}")
            new_run.sender = values.pack(text, uuid.uuid4().hex, new_run.fields)
        return new_run, headers

    def _is_eager(self, engine: Engine) -> bool:
        return bool(self.eager_canvas and engine.obeys_eager and engine.app.conf.task_always_eager)

    def _apply_eagerly(self, args: Any, kwargs: Any, options: Mapping[str, object]) -> RunResult:
        own = ("countdown", "eta", "expires", "queue", "priority", "tags")
        rest = {name: value for name, value in options.items() if name not in own}
        result = self._eager().apply_async(args, kwargs, **rest)
        result.aget = partial(asyncio.to_thread, result.get)
        return cast(RunResult, result)

    def apply(self, *args: Any, **options: Any) -> Any:
        """Run a flow of plain tasks here and now, with no run, as Celery does a canvas."""
        return self._eager().apply(*args, **options)

    def _eager(self) -> Any:
        if self.eager_canvas is None or not runs_eagerly(self.eager_canvas):
            raise UsageError(f"{self.name} cannot run without a ledger. In tests, use `duly_kit`.")
        return self.eager_canvas.clone()

    def delay_on_commit(self, *args: Any, **kwargs: Any) -> None:
        """In Django, start the run when the current transaction commits, and never if it does not."""
        self.apply_async_on_commit(args, kwargs)

    def apply_async_on_commit(self, *args: Any, **kwargs: Any) -> None:
        on_commit: Callable[..., None] = import_module("django.db.transaction").on_commit
        on_commit(partial(self.apply_async, *args, **kwargs))

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Called by a Celery worker that gets a message for this task. Record a run of the same id."""
        request = self.request
        sender = {name: request.get(name) for name in _SENDER_FIELDS.values()}
        headers = headers_in(request.as_execution_options())
        try:
            self.apply_async(args, kwargs, request.id, headers=headers, sender=sender)
        except Unavailable as error:
            raise Reject(str(error), requeue=True) from None
        raise Ignore  # or Celery would store None as the result, and send the links at once

    def _is_a_message(self) -> bool:
        """Whether Celery is calling it for a message, as against code calling it as a function."""
        return self.__bound__ and not (self.request.called_directly or self.request.is_eager)

    def _read_options(
        self, options: Mapping[str, object]
    ) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """Return a call's headers, and the fields of its request if something is linked to it."""
        given = effective_options(options, self.name)
        headers, sender = given.pop("headers", {}), given.pop("sender", None)
        if given.keys() & _CANVAS_OPTIONS:
            if isinstance(self, RegisteredStep):
                raise UsageError(
                    f"{self.name} is part of a canvas that Celery is running by itself. "
                    "Wrap the canvas in flow(NAME, canvas), and call that."
                )
            sender = {field: options.get(name) for name, field in _SENDER_FIELDS.items()}
            sender |= {name: maybe_list(sender[name]) for name in ("callbacks", "errbacks")}
        for name, value in given.items():
            if value and name not in (*_SENDER_FIELDS, "routing_key"):
                raise UsageError(f"{self.name} cannot honour {name}={value!r}. Leave it out.")
        return headers, sender
