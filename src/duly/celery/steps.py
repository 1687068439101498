"""`@step`: a Celery task with a time limit, retries and a recorded result."""

import inspect
import sys
from collections.abc import Callable, Coroutine
from datetime import timedelta
from functools import cached_property
from typing import (
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from celery import Task
from celery.canvas import Signature

from duly.celery.canvas import compile_canvas
from duly.celery.functions.api import call_step
from duly.celery.registry import AnySignature, Origin, RegisteredStep
from duly.celery.requests import StepRequestMixin
from duly.celery.results import RunResult
from duly.celery.tasks import Chainable, DurableTask
from duly.errors import DefinitionError, suggest
from duly.graph import Chain
from duly.graph.contracts import Contract
from duly.graph.semaphores import fields_of
from duly.graph.step_policy import StepPolicy
from duly.worker.attempt import current_function

P = ParamSpec("P")
R = TypeVar("R")  # what a call returns, which for an async step is a coroutine
T = TypeVar("T")  # the step's output
Seconds = float | str | timedelta


class AdmissionOptions(TypedDict, total=False):
    queue: str
    priority: int
    lock: str
    concurrency: int
    rate_limit: str | float
    key: str


class StepOptions(AdmissionOptions, total=False):
    name: str
    undo: "Step[..., Any, Any] | AnySignature"
    time_limit: Seconds
    soft_time_limit: Seconds
    autoretry_for: tuple[type[BaseException], ...]
    dont_autoretry_for: tuple[type[BaseException], ...]
    max_retries: int | None
    retry_kwargs: dict[str, Any]
    default_retry_delay: Seconds
    retry_backoff: bool | Seconds
    retry_backoff_max: Seconds
    retry_jitter: bool
    max_crashes: int
    threads: bool
    needs: str | list[str]


class Step(StepRequestMixin, DurableTask, RegisteredStep, Generic[P, R, T]):
    """A function that runs durably. Outside a function flow, calling it just calls the function."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if current_function():
            return call_step(self, args, kwargs)  # type: ignore[no-any-return]
        if self._is_a_message() and not self._attempt():
            return self.run(*args, **kwargs)  # type: ignore[no-any-return]
        return self.function(*[self] * self.bound, *args, **kwargs)  # type: ignore[no-any-return]

    def delay(self, *args: P.args, **kwargs: P.kwargs) -> RunResult:
        """Start a run of this one step."""
        return self.apply_async(args, kwargs)

    async def adelay(self, *args: P.args, **kwargs: P.kwargs) -> RunResult:
        """`delay()`, for a coroutine."""
        return await self.aapply_async(args, kwargs)

    def delay_on_commit(self, *args: P.args, **kwargs: P.kwargs) -> None:
        """In Django, start a run of this one step when the current transaction commits."""
        self.apply_async_on_commit(args, kwargs)

    def si(self, *args: P.args, **kwargs: P.kwargs) -> Chainable:
        """Return a signature with these arguments alone, whatever comes before it."""
        return self.signature(args, kwargs, immutable=True)

    def apply(self, *args: Any, **options: Any) -> Any:
        """Call the function here and now, with no run, and return Celery's `EagerResult`."""
        self.app.tasks.setdefault(self.name, self)
        return Task.apply(self, *args, **options)

    def output_type(self) -> T:
        """For type checkers, which learn from it what `current_run().result(step)` is."""
        return self.contract.annotations.get("return")  # type: ignore[return-value]

    @cached_property
    def chain(self) -> Chain:  # type: ignore[override]
        return compile_canvas(self.s(), self.name)


class _Decorator:
    def __init__(self, bind: bool, options: dict[str, object]) -> None:
        self._bind, self._options = bind, options

    @overload
    def __call__(
        self, fn: Callable[P, Coroutine[Any, Any, T]]
    ) -> Step[P, Coroutine[Any, Any, T], T]: ...
    @overload
    def __call__(self, fn: Callable[P, T]) -> Step[P, T, T]: ...
    def __call__(self, fn: Callable[..., Any]) -> Any:
        return _define(fn, self._bind, self._options, Origin.of(sys._getframe(1)))


class _BoundDecorator:
    @overload
    def __call__(
        self, fn: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]
    ) -> Step[P, Coroutine[Any, Any, T], T]: ...
    @overload
    def __call__(self, fn: Callable[Concatenate[Any, P], T]) -> Step[P, T, T]: ...
    def __call__(self, fn: Callable[..., Any]) -> Any:
        raise NotImplementedError("Only its signatures are used.")


@overload
def step(fn: Callable[P, Coroutine[Any, Any, T]], /) -> Step[P, Coroutine[Any, Any, T], T]: ...
@overload
def step(fn: Callable[P, T], /, **options: Unpack[StepOptions]) -> Step[P, T, T]: ...
@overload
def step(*, bind: Literal[False] = False, **options: Unpack[StepOptions]) -> _Decorator: ...
@overload
def step(*, bind: Literal[True], **options: Unpack[StepOptions]) -> _BoundDecorator: ...
def step(fn: Callable[..., Any] | None = None, /, *, bind: bool = False, **options: Any) -> Any:
    """Make a function, sync or async, a step. Times are seconds, a timedelta, or text such as "90s".

    - `name`: open runs find their code by it. The default is `module.function`.
    - `time_limit`: for each attempt, by default 15 minutes past any soft limit. It stops the step
      and every process that it has started. `soft_time_limit` raises `SoftTimeLimitExceeded` in it.
    - `autoretry_for`, `dont_autoretry_for`: the exceptions to retry, up to `max_retries` (3) times.
      `TimeLimitExceeded` may be one. An exception's `retry_after`, in seconds, is the least wait.
    - `retry_backoff`: the first wait, which doubles up to `retry_backoff_max` (600 s). True is 1 s.
      With `retry_jitter` (on) each wait is a random part of that. Without backoff, each wait is
      `default_retry_delay` (180 s).
    - `max_crashes`: the deaths of its process (5), counted apart from retries, before it fails.
    - `threads`: run a sync step in a thread, beside the async steps. Python cannot stop a thread,
      so at a time limit or a cancellation it gets a second, and is then killed with its process.
    - `queue`, `priority`, `lock`, `concurrency`, `rate_limit`, `key`: where and when it may start.
    - `undo`: a step that gets this one's output if the run fails or is cancelled.
    - `needs`: the settings without which a job that uses the step stays off.
    - `bind`: the step gets `self`, with `request`, `retry()` and `replace()`.

    For one use, a signature's `.set()` takes `queue`, `priority`, the time limits, `countdown`,
    `eta`, `expires`, `lock` and `undo`.

    Bytes travel as base64, so text from outside, such as a run's arguments, is read as base64 for a
    `bytes` parameter. An async step that crashes Python, or changes the folder, the environment or a
    handler, gets a process of its own from then on.
    """
    if fn is None:
        return _Decorator(bind, options)
    return _define(fn, bind, options, Origin.of(sys._getframe(1)))


def _define(fn: Any, bind: bool, options: dict[str, Any], origin: Origin) -> Step[..., Any, Any]:
    if not callable(fn) or not hasattr(fn, "__name__"):
        raise DefinitionError(f"@step takes a function, not {fn!r}. Give a name as name=.")
    if inspect.isasyncgenfunction(fn):
        raise DefinitionError(f"Step {fn.__name__!r} is an async generator. Return a list instead.")
    options = dict(options)
    name = options.pop("name", None) or f"{fn.__module__}.{fn.__name__}"
    undo = options.pop("undo", None)
    for option, value in options.pop("retry_kwargs", {}).items():
        options["default_retry_delay" if option == "countdown" else option] = value
    policy = StepPolicy.parse(options, f"Step {name!r}")
    contract = Contract(name, fn, bound=bind, opaque=Signature)
    _check_templates(name, policy, contract)
    members = {
        "name": name,
        "function": staticmethod(fn),
        "is_async": any(map(inspect.iscoroutinefunction, (fn, inspect.unwrap(fn)))),
        "policy": policy,
        "contract": contract,
        "undo": undo.s() if isinstance(undo, Task) else undo,
        "bound": bind,
        "origin": origin,
        "is_built_in": fn.__module__.startswith("duly."),
        "max_retries": policy.max_retries,
        "default_retry_delay": policy.default_retry_delay,
        "__module__": fn.__module__,
        "__doc__": fn.__doc__,
    }
    # A class for each, because Celery binds a task to its app through its class.
    task: Step[..., Any, Any] = type(fn.__name__, (Step,), members)()
    task.__dict__["__wrapped__"] = fn
    task.register()
    return task


def _check_templates(name: str, policy: StepPolicy, contract: Contract) -> None:
    parameters = contract.signature.parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return
    for field in fields_of(f"{policy.lock or ''} {policy.key or ''}"):
        if (first := field.partition(".")[0]) not in parameters:
            hint = suggest(first, parameters)
            raise DefinitionError(
                f"Step {name!r} has no parameter {first!r} to make a key from.{hint}"
            )
