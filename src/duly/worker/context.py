"""`current_run()`: what a step can read about its run, and store in the ledger."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, MutableMapping
from datetime import UTC, datetime
from typing import Any, Protocol, TypeVar, cast, overload

from pydantic_core import from_json

from duly.errors import NotFound, UsageError, suggest
from duly.secrets import storable
from duly.worker import previous_steps
from duly.worker.attempt import Attempt, current, current_function
from duly.worker.effects import NOTHING_SENT, Checkpoint, Effect, RecordedCall
from duly.worker.state import State

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Errors = tuple[type[BaseException], ...]


class Named(Protocol[T_co]):
    """A step, as far as its name and the type of its output go."""

    name: str

    def output_type(self) -> T_co: ...


def current_run() -> "CurrentRun":
    """Return the run that the calling step belongs to."""
    return CurrentRun(current_attempt())


def current_attempt() -> Attempt:
    if (attempt := current.get()) is None or attempt.has_ended:
        raise UsageError("current_run() works only inside a running step, or one of its threads.")
    return attempt


def refuse_in_function(what: str) -> None:
    if function := current_function():
        raise UsageError(f"{function.claim.name} is replayed, so it must leave {what} to a step.")


def _finite(number: float) -> float:
    """Return 0, which means "unknown", for infinity, NaN and absurdly large numbers."""
    return float(number) if abs(number) < 1e30 else 0


class CurrentRun:
    """What `current_run()` returns."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, claim = attempt, attempt.claim
        self.id = claim.run
        self.name = claim.name
        """The name of the job or flow."""
        self.slot = datetime.fromtimestamp(claim.slot, UTC) if claim.slot else None
        """The due time that started the run, if a schedule did."""
        self.attempt = claim.attempt
        """Counts from 1, over retries and interruptions alike."""
        self.key = claim.key
        """Names this step of this run, and is the same in every attempt."""
        self.lock_token = claim.token or claim.run_token or None
        """A number that is larger for each new holder of the step's lock, or else the flow's."""

    @property
    def input(self) -> Any:
        """What the run was started with."""
        ledger = self._attempt.context.ledger
        return ledger.values.read(self.id, ledger.history.records([self.id])[0]["input"])

    @property
    def value(self) -> Any:
        """What came to this step, even if its signature is immutable and leaves it out."""
        return self._attempt.context.ledger.values.read(self.id, self._attempt.claim.input)

    @property
    def state(self) -> MutableMapping[str, Any]:
        """What the job or flow keeps between runs. Changes are saved if this run succeeds."""
        attempt = self._attempt
        refuse_in_function("current_run().state")
        if attempt.state is None:
            stored = attempt.context.client.state(attempt.claim)
            # Another of the step's threads may have got there meanwhile.
            attempt.state = State(stored) if attempt.state is None else attempt.state
        return attempt.state

    @overload
    def result(self, step: Named[T]) -> T: ...
    @overload
    def result(self, step: str) -> Any: ...
    def result(self, step: Named[Any] | str) -> Any:
        """Return the output of an earlier step of this run, as its annotation describes it.

        Inside `each`, it is that of the same item.
        """
        name = step if isinstance(step, str) else step.name
        names = {p.node.name for p in self._attempt.graph.positions}
        if found := previous_steps.output(self._attempt, name):
            definition = self._attempt.context.app.definitions.get(found[0])
            return (
                definition.contract.load_one("return", found[1])
                if definition
                else from_json(found[1])
            )
        raise NotFound(
            f"No step named {name!r} has finished before this one in run {self.id}."
            + ("" if name in names else suggest(name, names))
        )

    def progress(self, done: float, total: float | None = None, note: str = "") -> None:
        """Say how far the step has come, for `duly show`, `--follow` and `result.stream()`."""
        progress = _finite(done), _finite(total or 0), storable(str(note), 200)
        self._attempt.updates.progress(progress)

    def publish(self, value: object) -> None:
        """Give a value to those who stream the run. It never waits, so an async step may call it."""
        self._attempt.updates.publish(value)

    def checkpoint(self, key: object, fn: Callable[[], T], *, returns: type[T] | None = None) -> T:
        """Return `fn()`, calling it only if no attempt of this step has finished it under `key`."""
        return self._call(Checkpoint(self._attempt, str(key), fn, returns))

    def once(
        self,
        key: object,
        fn: Callable[[], T],
        *,
        returns: type[T] | None = None,
        lookup: Callable[[], T | None] | None = None,
        idempotent: bool = False,
        not_sent: Errors = NOTHING_SENT,
    ) -> T:
        """Call `fn`, a write to the outside world, at most once for `key` in any run, in 30 days.

        A crash or an exception can hide whether it was sent. Then `lookup` is asked, and returns
        the result or None if nothing was sent; or with `idempotent`, it is sent again; or the step
        waits for a person in the inbox. The exceptions in `not_sent` prove that nothing was sent.
        By default they are a refused connection and a failed name look-up, if `fn` had sent nothing on
        a socket and started no process.

        If the result cannot be stored, this caller gets it, and later ones a stand-in that raises.
        """
        return self._call(
            Effect(self._attempt, str(key), fn, returns, lookup, idempotent, not_sent)
        )

    async def acheckpoint(
        self, key: object, fn: Callable[[], Awaitable[T]], *, returns: type[T] | None = None
    ) -> T:
        """`checkpoint` for a function whose result is awaited."""
        return await self._acall(Checkpoint(self._attempt, str(key), fn, returns))

    async def aonce(
        self,
        key: object,
        fn: Callable[[], Awaitable[T]],
        *,
        returns: type[T] | None = None,
        lookup: Callable[[], Awaitable[T | None]] | None = None,
        idempotent: bool = False,
        not_sent: Errors = NOTHING_SENT,
    ) -> T:
        """`once` for a function whose result is awaited."""
        return await self._acall(
            Effect(self._attempt, str(key), fn, returns, lookup, idempotent, not_sent)
        )

    def _call(self, recorded: RecordedCall[T]) -> T:
        refuse_in_function("checkpoint() or once()")

        def call(function: Callable[[], object]) -> object:
            if inspect.iscoroutine(result := function()):
                result.close()
                raise UsageError(
                    f"{recorded.key!r} is async: await acheckpoint() or aonce() instead."
                )
            return result

        if inspect.iscoroutinefunction(recorded.fn):
            return cast("T", self._acall(recorded))
        plan = recorded.plan()
        work = next(plan)
        while callable(work):
            try:
                result = call(work)
            except BaseException as error:
                work = plan.throw(error)
            else:
                work = plan.send(result)
        return cast("T", work[0])

    async def _acall(self, recorded: RecordedCall[T]) -> T:
        refuse_in_function("acheckpoint() or aonce()")
        plan = recorded.plan()
        work = await asyncio.to_thread(next, plan)
        while callable(work):
            try:
                result = work()
                result = await result if inspect.isawaitable(result) else result
            except BaseException as error:
                work = plan.throw(error)
            else:
                work = await asyncio.to_thread(plan.send, result)
        return cast("T", work[0])
