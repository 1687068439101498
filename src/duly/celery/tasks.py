"""What steps and flows share: calling one records a run, in place of sending a message."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from importlib import import_module
from types import FrameType
from typing import TYPE_CHECKING, Any, Self

from celery import Task
from celery.canvas import Signature
from celery.exceptions import Reject
from celery.result import AsyncResult

from duly.celery import registry
from duly.celery.options import that_matter
from duly.errors import DefinitionError, DulyError, Unavailable, UsageError
from duly.graph import Chain
from duly.policies.gates import Admission

_OF_A_CANVAS = ("chain", "chord", "group_id", "link", "link_error")


@dataclass(frozen=True)
class Origin:
    file: str
    line: int
    lasting: bool  # at the top of a module, and not made anew by each call of a function

    @classmethod
    def of(cls, frame: FrameType) -> Self:
        return cls(frame.f_code.co_filename, frame.f_lineno, frame.f_locals is frame.f_globals)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


if TYPE_CHECKING:
    AnyTask = Task[..., Any]

    class Chainable(Signature[Any]):
        """A signature, to type checkers. They take `Signature | group` for a union of two dicts."""

        def __or__(self, other: Signature[Any]) -> "Chainable": ...  # type: ignore[override]

else:
    AnyTask, Chainable = Task, Signature


class DurableTask(AnyTask):
    origin: Origin
    chain: Chain
    run_policy: Admission = Admission()
    # duly's own steps take shell lines and tools as arguments, so no message may name one.
    is_built_in = False

    # For a message that names this task, from a sender that does not use duly: see `run`.
    acks_late = ignore_result = store_errors_even_if_ignored = True
    typing = False

    def signature(self, args: Any = None, *more: Any, **options: Any) -> Chainable:
        """Return a signature, without needing an app yet."""
        return Chainable(self, args, *more, **options)

    subtask = signature

    if TYPE_CHECKING:

        def s(self, *args: Any, **kwargs: Any) -> Chainable: ...
        def si(self, *args: Any, **kwargs: Any) -> Chainable: ...

    else:  # mypy goes on refusing it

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
        **options: Any,
    ) -> "AsyncResult[Any]":
        """Record a run, and return its result. The same `task_id` twice is one run."""
        if options:
            self._check_options(options)
        if queue is not None:
            queue = Admission.parse(
                {"queue": getattr(queue, "name", queue) or None}, self.name
            ).queue
        engine = registry.current_engine()
        launch = engine.launch(self, args or (), kwargs or {}, queue=queue)
        if countdown or eta or expires or priority is not None:
            engine.time(launch, countdown=countdown, eta=eta, expires=expires, priority=priority)
        return engine.result(engine.ledger.runs.submit(launch, task_id))

    def apply(self, *args: Any, **options: Any) -> Any:
        raise UsageError(f"{self.name} cannot run without a ledger. In tests, use `duly_kit`.")

    def delay_on_commit(self, *args: Any, **kwargs: Any) -> None:
        """In Django, start the run when the current transaction commits, and never if it does not."""
        self.apply_async_on_commit(args, kwargs)

    def apply_async_on_commit(self, *args: Any, **kwargs: Any) -> None:
        on_commit: Callable[..., None] = import_module("django.db.transaction").on_commit
        on_commit(partial(self.apply_async, *args, **kwargs))

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Turn a message into a run of the same id."""
        request = self.request
        # What Celery would call next would get no result, and get it too early.
        self._check_options({"chain": request.chain or request.chord or request.callbacks})
        try:
            self.apply_async(args, kwargs, request.id)
        except Unavailable as error:
            raise Reject(str(error), requeue=True) from None

    def _is_a_message(self) -> bool:
        """Whether Celery is calling it for a message, as against code calling it as a function."""
        return self.__bound__ and not (self.request.called_directly or self.request.is_eager)

    def _check_options(self, options: Mapping[str, Any]) -> None:
        asked = that_matter(options, self.name)
        if asked.keys() & _OF_A_CANVAS:
            raise UsageError(
                f"{self.name} is part of a canvas that Celery is running by itself. "
                "Wrap the canvas in flow(NAME, canvas), and call that."
            )
        for name, value in asked.items():
            if value:
                raise UsageError(f"{self.name} cannot honour {name}={value!r}. Leave it out.")


@contextmanager
def plainly_on_the_command_line() -> Iterator[None]:
    """Under the `celery` command, report duly's own errors as a line and not a traceback."""
    try:
        yield
    except DulyError as error:
        if not on_the_command_line():
            raise
        refusal = sys.modules["click"].ClickException(str(error))
        refusal.exit_code = error.exit_code
        raise refusal from None


def on_the_command_line() -> bool:
    context = "click" in sys.modules and sys.modules["click"].get_current_context(silent=True)
    if not context or context.command.name not in ("call", "result"):
        return False
    return bool(context.command.callback.__module__.startswith("celery."))
