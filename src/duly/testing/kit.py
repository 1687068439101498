"""The real ledger and worker code over fakeredis, driven one step at a time by a test."""

import asyncio
import inspect
import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import TYPE_CHECKING, Any, Self, cast

import fakeredis
from celery import current_app

from duly.celery.control import Control
from duly.celery.engine import Engine
from duly.celery.flows import find_flow
from duly.celery.registry import AnyTask
from duly.celery.steps import Seconds
from duly.celery.worker_app import CeleryWorkerApp
from duly.config.durations import seconds
from duly.config.workspace import Workspace
from duly.errors import DulyError, UsageError
from duly.ledger import Connection, Ledger, RunRecord, keys, repairs
from duly.ledger.async_runs import AsyncRuns
from duly.ledger.runs import Runs
from duly.ledger.updates import Update, Updates, mark_streamed
from duly.ledger.work import Commit, ExecutorClient
from duly.operations import inbox, runs
from duly.operations.views import RunView
from duly.plugins import ExtensionPoint
from duly.worker import execute, logs, output
from duly.worker.attempt import Attempt, ExecutorContext, StepDefinition, current_log
from duly.worker.live_functions import LiveFunctions

_EXECUTOR = "test#0"
_MOST_SKIPS = 100_000
Run = RunView | str
StandIns = dict[str, Callable[..., Any]]  # by the name of the step that each replaces

if TYPE_CHECKING:

    class KitRun(RunView):
        """Tells a type checker that plug-ins add attributes, as they add fields to the JSON."""

        def __getattr__(self, name: str) -> Any: ...
else:
    KitRun = RunView


class Kit:
    """While it is open, every flow in the process runs on it, `.delay().get()` included.

    Steps run one at a time, and their time limits are not enforced.
    """

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        return object.__new__(cast(type[Self], _with_mixins(cast(type, cls))))

    def __init__(self, *, url: str | None = None) -> None:
        """With `url`, use that empty Redis in place of fakeredis."""
        self._now = time.time()
        pool = (
            None
            if url
            else fakeredis.FakeRedis(server=fakeredis.FakeServer(), protocol=2).connection_pool
        )
        self.ledger = Ledger(
            Connection(url or "redis://fakeredis", pool=pool, clock=lambda: self._now)
        )
        self.ledger.runs = _InlineRuns(self.ledger, self.settle)
        self.ledger.async_runs = _InlineAsyncRuns(self.ledger.connection, self.ledger.runs)
        self.ledger.updates = _InlineUpdates(self.ledger)
        self.ledger.values.redacts = False
        self._stand_ins: StandIns = {}
        self._functions = LiveFunctions()

    if TYPE_CHECKING:  # for the attributes of the plug-ins' mixins

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: object) -> None: ...

    def default_stand_ins(self) -> StandIns:
        """Return what runs in place of steps that a test has not replaced. Mixins add to this."""
        return {}

    def __enter__(self) -> Self:
        self._outer = Engine.current
        app = self._outer.app if self._outer else current_app._get_current_object()  # type: ignore[attr-defined]
        if not self._outer:  # or `result.revoke()` would go to that app's broker
            app.control = Control(app)  # type: ignore[misc]
        self.engine = Engine(
            app, lambda: self.ledger, self._outer.workspace if self._outer else _workspace()
        )
        self.engine.durable = bool(self._outer and self._outer.durable)
        self.engine.obeys_eager = False
        self.engine.activate()
        output.patch_threads()
        return self

    def __exit__(self, *_: object) -> None:
        Engine.current = self._outer

    @property
    def now(self) -> datetime:
        """The ledger's time, which moves only when the kit skips ahead."""
        return datetime.fromtimestamp(self._now, UTC)

    @now.setter
    def now(self, moment: datetime) -> None:
        self._now = moment.timestamp()

    def replace(self, step: AnyTask | str, stand_in: Callable[..., object]) -> None:
        """Call `stand_in` in place of a step's code. Its annotations and policy still hold."""
        self._stand_ins[step if isinstance(step, str) else step.name] = stand_in

    def run(self, flow: AnyTask | str, /, *args: object, **kwargs: object) -> KitRun:
        """Run a flow until it ends, or waits for an event or a person. Sleeps and backoff are skipped."""
        flow = find_flow(self.engine, flow) if isinstance(flow, str) else flow
        return self.show(flow.apply_async(args, kwargs).id)

    def show(self, run: Run, *, settle: bool = True) -> KitRun:
        """Return a run as it stands, by default once nothing more can happen by itself."""
        if settle:
            self.settle()
        return cast(KitRun, runs.show(self.ledger, _id(run))[0])

    def emit(self, event: str, payload: object = None) -> None:
        runs.emit(self.ledger, event, payload)

    def approve(self, run: Run, *, edit: object = inbox.UNEDITED) -> KitRun:
        item = inbox.find(self.ledger, _id(run))
        inbox.decide(self, item, approved=True, by="test", edit=edit)
        return self.show(run)

    def reject(self, run: Run) -> KitRun:
        inbox.decide(self, inbox.find(self.ledger, _id(run)), approved=False, by="test")
        return self.show(run)

    def cancel(self, run: Run) -> KitRun:
        runs.cancel(self.ledger, runs.find(self.ledger, _id(run)))
        return self.show(run)

    def retry(self, run: Run, *, from_step: AnyTask | str | None = None) -> KitRun:
        name = getattr(from_step, "name", from_step)
        runs.retry(self, runs.find(self.ledger, _id(run)), str(name) if name else None)
        return self.show(run)

    def restart(self) -> None:
        """Forget the function flows that are waiting, as a new worker has, so that they are replayed."""
        self._functions.give_up_all()

    def advance(self, by: Seconds) -> None:
        """Let exactly this much time pass. Unlike skipping, it lets timeouts run out."""
        until = self._now + seconds(by)
        self._work()
        while timers := [due for _, due in self.ledger.history.timers(1) if due <= until]:
            self._now = max(self._now, timers[0])
            self._work()
        self._now = until

    def settle(self) -> None:
        """Run all that can run, skipping ahead through sleeps, backoff and rate limits."""
        for _ in range(_MOST_SKIPS):
            self._work()
            if (due := self._next_skippable_timer()) is not None:
                self._now = max(self._now, due)
            elif not repairs.repair(self.ledger.connection):  # it fails a deadlocked run
                return
        raise DulyError("The flow never stops sleeping. Start it with .delay(), and use advance().")

    def _next_skippable_timer(self) -> float | None:
        for entry, due in self.ledger.history.timers(1000):
            address, _, run = entry.partition(" ")
            step = self.ledger.history.step(run, address)
            if step.get("wait") not in ("event", "person"):
                return due
        return None

    def _work(self) -> None:
        worker_app = CeleryWorkerApp(self.engine, "test", [])
        worker_app.prepare()
        self.ledger.leases.publish_limits(worker_app.limits())
        for name, stand_in in (self.default_stand_ins() | self._stand_ins).items():
            worker_app.definitions[name] = _StandIn(worker_app.definitions[name], stand_in)
        release = logs.capture(current_log, worker_app.packages())
        try:
            while self._round(worker_app):
                pass
        finally:
            release()

    def _round(self, worker_app: CeleryWorkerApp) -> bool:
        """Fire due timers and run what is ready. Return whether there may be more to do."""
        ledger = self.ledger
        sweep = ledger.leases.sweep([_EXECUTOR])
        known = set(worker_app.ready_queues(shared=False)) | {
            keys.ready_queue("", name) for name in worker_app.definitions
        }
        ready_queues = [
            x
            for x in ledger.history.ready_queues()
            if keys.ready_queue("", keys.split_ready_queue(x)[0]) in known
        ]
        client = ExecutorClient(ledger.connection, ledger.values, _EXECUTOR, ready_queues)
        client.register({"worker": "test", "worker_pid": 0, "pid": 0, "host": "", "queues": []})
        context = ExecutorContext(worker_app, ledger, client, functions=self._functions)
        commits = list[Commit]()
        while claims := client.exchange(commits, capacity=1, continues=False):
            attempts = (Attempt.of(context, claim) for claim in claims)
            commits = [execute.run(x) if isinstance(x, Attempt) else x for x in attempts]
        return bool(ready_queues or commits) or (sweep.next is not None and sweep.next <= 0)


KIT_MIXINS = ExtensionPoint[type[Kit]]("testing", "KIT_MIXINS", subclass_of=Kit)
"""Subclasses of `Kit`. Every kit is an instance of all of them, so each must call `super()`.

One can add attributes and methods, and extend `default_stand_ins` to keep its steps from acting.
"""


@cache
def _with_mixins(cls: type[Kit]) -> type[Kit]:
    bases = dict.fromkeys([cls, *KIT_MIXINS.items, Kit])
    # Python wants every class listed before its own bases.
    return type("Kit", tuple(sorted(bases, key=lambda base: -len(base.__mro__))), {})


class _StandIn(StepDefinition):
    def __init__(self, real: StepDefinition, function: Callable[..., object]) -> None:
        self.name, self.policy, self.contract = real.name, real.policy, real.contract
        self.is_async = inspect.iscoroutinefunction(function)
        self.limits, self.takes_json, self.masks_input = (
            real.limits,
            real.takes_json,
            real.masks_input,
        )
        self.is_built_in, self._real, self._function = real.is_built_in, real, function

    def load(self, attempt: Attempt) -> tuple[list[Any], dict[str, Any]]:
        return self._real.load(attempt)

    def call(self, attempt: Attempt, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return self._function(*args, **kwargs)


class _InlineRuns(Runs):
    """With no worker, `wait` runs the steps itself."""

    def __init__(self, ledger: Ledger, settle: Callable[[], None]) -> None:
        super().__init__(ledger.connection, ledger.graphs, ledger.values)
        self._settle, self._lock = settle, threading.RLock()

    def wait(self, run: str, timeout: float | None = None) -> RunRecord:
        with self._lock:
            self._settle()
        return self.get(run)


class _InlineAsyncRuns(AsyncRuns):
    async def wait(self, run: str, timeout: float | None = None) -> RunRecord:
        return await asyncio.to_thread(self._runs.wait, run)  # an async step needs a loop to itself


class _InlineUpdates(Updates):
    """A stream runs the steps first, and then yields their updates without waiting."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger.connection, ledger.runs, ledger.history, ledger.async_runs)

    def stream(
        self, run: str, after: str | None = None, timeout: float | None = None
    ) -> Generator[Update, None, None]:
        self._connection.call(*mark_streamed(self._runs.get(run)))
        self._runs.wait(run)
        return super().stream(run, after, 0)

    async def astream(
        self, run: str, after: str | None = None, timeout: float | None = None
    ) -> AsyncGenerator[Update, None]:
        for update in await asyncio.to_thread(self.stream, run, after):
            yield update


def _workspace() -> Workspace | None:
    """Return the workspace under test, so that its policies/ apply."""
    with suppress(UsageError):
        return Workspace.find()
    return None


def _id(run: Run) -> str:
    return run if isinstance(run, str) else run.id
