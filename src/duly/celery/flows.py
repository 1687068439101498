"""`flow()`: a named canvas, which is itself a Celery task."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, Unpack, cast, overload

from celery import Task
from celery.canvas import Signature

from duly.celery import registry
from duly.celery.canvas import compile_canvas
from duly.celery.engine import Engine
from duly.celery.extensions import app_extensions
from duly.celery.functions.api import call_flow
from duly.celery.registry import AnySignature, Origin, RegisteredFunction
from duly.celery.results import RunResult
from duly.celery.steps import AdmissionOptions, P, R, Seconds
from duly.celery.tasks import DurableTask
from duly.errors import DefinitionError, NotFound, suggest
from duly.graph.contracts import Contract
from duly.graph.nodes import Node, all_nodes
from duly.graph.semaphores import RunPolicy
from duly.worker.attempt import current_function

_NO_CANVAS = object()


class FlowOptions(AdmissionOptions, total=False):
    fair: str
    rerun: bool
    budget: dict[str, float]
    cron: str
    every: Seconds
    tz: str
    input: Any
    overlap: Literal["skip", "queue", "replace", "allow"]
    max_late: Seconds
    on_failure: str
    exact: bool
    report: bool | str
    catch_up: Literal["latest", "all", "none"]


class Flow(DurableTask):
    """What `flow` returns: a Celery task that starts runs."""

    plugin_options: Mapping[str, object]  # such as its schedule and its budget

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Start a run, as calling a Celery chain does. A function flow waits for it, as its child."""
        if current_function():
            return call_flow(self.s(), args, kwargs, is_async=False)
        return self.run(*args, **kwargs) if self._is_a_message() else self.apply_async(args, kwargs)

    def delay(self, /, *args: Any, **kwargs: Any) -> RunResult:
        """Start a run. The arguments go to the first steps."""
        return self.apply_async(args, kwargs)

    async def adelay(self, /, *args: Any, **kwargs: Any) -> RunResult:
        """`delay()`, for a coroutine."""
        return await self.aapply_async(args, kwargs)


class FunctionFlow(Flow, RegisteredFunction, Generic[P, R]):
    """A flow that is a function. Inside another, calling it runs it as a child."""

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Elsewhere it starts a run as any flow does, and for that `delay` has the right type."""
        if current_function() and inspect.iscoroutinefunction(inspect.unwrap(self.function)):
            return cast("R", call_flow(self.s(), args, kwargs, is_async=True))
        return cast("R", super().__call__(*args, **kwargs))

    if TYPE_CHECKING:

        def delay(self, /, *args: P.args, **kwargs: P.kwargs) -> RunResult: ...
        async def adelay(self, /, *args: P.args, **kwargs: P.kwargs) -> RunResult: ...


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> FunctionFlow[P, R]: ...


def check_name(name: object) -> str:
    """A flow's or job's name goes into ids, file names and command lines, so it is kept plain."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise DefinitionError(
            f"{name!r} cannot be a name. Use up to 100 letters, digits, dots, dashes and underscores."
        )
    return name


@overload
def flow(name: str, **options: Unpack[FlowOptions]) -> _Decorator: ...
@overload
def flow(name: str, canvas: AnySignature, **options: Unpack[FlowOptions]) -> Flow: ...
def flow(name: str, canvas: object = _NO_CANVAS, **options: Unpack[FlowOptions]) -> Any:
    """Make a canvas durable under a name, or without one, the function that this decorates.

    With `cron` or `every` it is also a job. `lock`, `concurrency` and `rate_limit` cover a whole run.
    Callers fill a `key`, so a flow's first limit with one holds only from its next run.

    With `fair="{tenant}"`, runs with different values of that argument take turns, and so do their
    children. A `lock` still goes by age, and a running step is never stopped for another's turn. A
    job's run that is fed by an event, by `hydrate` or by another job takes its turn as that job.

    A function is replayed, so it must leave to its steps: starting runs, sending tasks, `schedules`,
    `record_spend`, threads, sockets, and `state`, `checkpoint` and `once` of `current_run()`. A replay
    validates its input again, so give a field with a random or current default its value in the caller.
    """
    if callable(name):
        raise DefinitionError(
            f'A flow needs a name. Write @flow("{getattr(name, "__name__", "")}").'
        )
    where = f"Flow {check_name(name)!r}"
    given: dict[str, object] = dict(options)
    for option in given.keys() - (known := FlowOptions.__optional_keys__):
        raise DefinitionError(f"{where}: unknown option {option!r}.{suggest(option, known)}")
    if (rerun := given.pop("rerun", False)) and isinstance(canvas, Signature):
        canvas = canvas.clone().set(rerun=True)  # type: ignore[call-arg]
    policy = RunPolicy.parse({k: given.pop(k) for k in RunPolicy.model_fields if k in given}, where)
    for extension in app_extensions.items if given else ():
        extension.check_flow(name, given)
    frame = sys._getframe(1)
    members: dict[str, Any] = {
        "name": name,
        "run_policy": policy,
        "plugin_options": given,
        "origin": Origin.of(frame),
        "__module__": frame.f_globals.get("__name__"),
    }
    if canvas is _NO_CANVAS:
        return partial(_define_function, name, members | {"rerun": rerun})
    members["chain"] = chain = compile_canvas(canvas, name)
    members["eager_canvas"] = canvas if any(node.adopted for node in all_nodes(chain)) else None
    task: Flow = type(name, (Flow,), members)()
    task.register()
    return task


def _define_function(name: str, members: dict[str, object], function: object) -> Flow:
    is_generator = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
    if not callable(function) or isinstance(function, Task | Signature) or is_generator:
        raise DefinitionError(f"@flow({name!r}) takes a plain or async function, not {function!r}.")
    own = {
        "function": staticmethod(function),
        "contract": Contract(name, function),
        "chain": [Node("function", name)],
        "__doc__": function.__doc__,
    }
    task: Flow = type(name, (FunctionFlow,), members | own)()
    task.register()
    return task


def flow_names() -> set[str]:
    return {name for name, task in registry.tasks.items() if isinstance(task, Flow)}


def find_flow(engine: Engine, name: str) -> Flow:
    if isinstance(task := registry.tasks.get(name), Flow):
        return task
    unread = "".join(f" {file} did not load." for file in engine.broken)
    raise NotFound(f"No flow is named {name!r}.{suggest(name, flow_names())}{unread}")
