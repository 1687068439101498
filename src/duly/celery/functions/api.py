"""What the code of a function flow can use, apart from its steps."""

import asyncio
import dis
import sys
import uuid
import weakref
from collections.abc import Coroutine, Mapping, Sequence
from datetime import UTC, datetime
from random import Random
from typing import Any

from duly.celery.engine import Engine
from duly.celery.functions import calls
from duly.celery.functions.loop import FunctionLoop
from duly.celery.registry import AnySignature, RegisteredStep
from duly.errors import UsageError
from duly.worker.attempt import Attempt, current, current_function
from duly.worker.live_functions import Call, LiveFunction

_NO_VALUE = object()


def perform(canvas: AnySignature, value: object = _NO_VALUE) -> Any:
    """In a function flow, run a canvas with `value` as its input, and return its output.

    The output has the type that its step is annotated with. That of a `branch`, or of a step that may
    return a canvas, is plain JSON. A failure or a `Skip` is raised, and may be caught. A rejected
    approval cancels the run.
    """
    return _wait_for(_call_of(canvas, value))


def aperform(canvas: AnySignature, value: object = _NO_VALUE) -> Coroutine[Any, Any, Any]:
    """`perform` for an async function flow, whose other tasks go on meanwhile."""
    return _awaitable(_call_of(canvas, value))


def now() -> datetime:
    """Return the time. In a function flow it is when its last call ended, as in every replay."""
    function = current_function()
    return datetime.fromtimestamp(function.now / 1000, UTC) if function else datetime.now(UTC)


def rng() -> Random:
    """Return a source of random numbers, which a replay gives again. They are no good as secrets."""
    function = current_function()
    return function.random if function else Random()


def uuid4() -> uuid.UUID:
    """Return a new id, which a replay gives again."""
    return uuid.UUID(int=rng().getrandbits(128), version=4)


def patched(name: str) -> bool:
    """Whether a run takes the new code of the change `name`: all do but those that were past it.

    It has one answer for a whole run, however often it is asked.
    """
    if not isinstance(name, str) or not 0 < len(name) <= 100:
        raise UsageError(f"patched() takes a name of up to 100 characters, and not {name!r:.120}.")
    if not (function := current_function()):
        return True
    is_new = name in function.state.get("patches", ()) or not function.is_replaying
    return function.patches.setdefault(name, is_new)


def call_step(step: RegisteredStep, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    call = calls.of_step(*_caller(), step, args, kwargs)
    return _awaitable(call) if step.is_async else _wait_for(call)


def call_flow(
    flow: AnySignature, args: Sequence[object], kwargs: Mapping[str, object], *, is_async: bool
) -> Any:
    call = calls.of_canvas(*_caller(), flow, args, kwargs)
    return _awaitable(call) if is_async else _wait_for(call)


def _caller() -> tuple[Engine, Attempt]:
    attempt = current.get()
    if not (attempt and attempt.function and Engine.current):
        raise UsageError(
            "perform() works only in a function under @flow. A step can return the canvas instead."
        )
    return Engine.current, attempt


def _call_of(canvas: AnySignature, value: object) -> Call:
    return calls.of_canvas(*_caller(), canvas, [] if value is _NO_VALUE else [value], {})


def _wait_for(call: Call) -> object:
    function, loop = _caller()[1].function, asyncio._get_running_loop()
    assert function
    function.make(call)
    while not call.result:
        (loop if isinstance(loop, FunctionLoop) else function).take_result()
    return calls.outcome(call)


def _awaitable(call: Call) -> Coroutine[Any, Any, Any]:
    """Python only warns of a missing `await`, and the run would succeed without that call.

    So a call whose coroutine a statement throws away is noted. One that is lost to an exception or to
    a cancellation is no mistake.
    """
    function = _caller()[1].function
    assert function

    def on_lost(_: object) -> None:
        function.unawaited.pop(id(call), None)
        frame = sys._getframe().f_back
        if frame and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "POP_TOP":
            function.dropped = call

    coroutine = _await(function, call)
    function.unawaited[id(call)] = weakref.ref(coroutine, on_lost)
    return coroutine


async def _await(function: LiveFunction, call: Call) -> object:
    function.unawaited.pop(id(call), None)
    loop = asyncio.get_running_loop()
    # Any other loop is one that the function has started, and its order could not be replayed.
    return await loop.outcome_of(call) if isinstance(loop, FunctionLoop) else _wait_for(call)
