"""The real ledger and runtime over fakeredis, driven one step at a time by a test."""

import asyncio
import inspect
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, Self

import fakeredis
from celery import current_app

from duly.celery import registry
from duly.celery.engine import Engine
from duly.celery.program import CeleryProgram
from duly.celery.steps import Seconds
from duly.celery.tasks import AnyTask
from duly.delivery.dry_run import STAGES, DryRunDelivery, Sent
from duly.errors import DulyError, UsageError
from duly.jobs.job import find_flow
from duly.ledger import Ledger, Link, Record, keys, repairs
from duly.ledger.runs import Runs
from duly.ledger.work import Commit, ExecutorClient
from duly.operations import inbox
from duly.operations.history import runs
from duly.operations.history.views import RunView
from duly.policies.durations import seconds
from duly.runtime import logs
from duly.runtime.attempt import Attempt, ExecutorContext, current_log
from duly.runtime.program import Routine
from duly.workspace import Workspace

_EXECUTOR = "test#0"
_MOST_SKIPS = 100_000
Run = RunView | str


class Kit:
    """While it is open, every flow in the process runs on it, `.delay().get()` included.

    Steps run one at a time, and their time limits are not enforced.
    """

    def __init__(self, *, url: str | None = None) -> None:
        """With `url`, use that empty Redis in place of fakeredis."""
        self._now = time.time()
        pool = (
            None
            if url
            else fakeredis.FakeRedis(server=fakeredis.FakeServer(), protocol=2).connection_pool
        )
        self.ledger = Ledger(Link(url or "redis://fakeredis", pool=pool, clock=lambda: self._now))
        self.ledger.runs = _DrivenRuns(self.ledger, self.settle)
        self.ledger.values.redacts = False
        self._stand_ins: dict[str, Callable[..., Any]] = {}
        self.sent: list[Sent] = []
        """The messages that `deliver` would have sent, in order."""
        self.really_sends = False
        """Set it to have them go to their channels instead."""

    def __enter__(self) -> Self:
        self._outer = registry.engine
        app = self._outer.app if self._outer else current_app._get_current_object()  # type: ignore[attr-defined]
        self.engine = Engine(
            app, lambda: self.ledger, self._outer.workspace if self._outer else _here()
        )
        self.engine.activate()
        return self

    def __exit__(self, *_: object) -> None:
        registry.engine = self._outer

    @property
    def now(self) -> datetime:
        """The ledger's time, which stands still until something skips it ahead."""
        return datetime.fromtimestamp(self._now, UTC)

    @now.setter
    def now(self, moment: datetime) -> None:
        self._now = moment.timestamp()

    def replace(self, step: AnyTask | str, stand_in: Callable[..., Any]) -> None:
        """Call `stand_in` in place of a step's code. Its annotations and policy still hold."""
        self._stand_ins[step if isinstance(step, str) else step.name] = stand_in

    def run(self, flow: AnyTask | str, /, *args: Any, **kwargs: Any) -> RunView:
        """Run a flow until it ends, or waits for an event or a person. Sleeps and backoff are skipped."""
        flow = find_flow(self.engine, flow) if isinstance(flow, str) else flow
        return self.show(flow.apply_async(args, kwargs).id)

    def show(self, run: Run, *, settle: bool = True) -> RunView:
        """Return a run as it stands, by default once nothing more can happen by itself."""
        if settle:
            self.settle()
        return runs.show(self.ledger, _id(run))[0]

    def emit(self, event: str, payload: Any = None) -> None:
        runs.emit(self.ledger, event, payload)

    def approve(self, run: Run, *, edit: Any = inbox.UNEDITED) -> RunView:
        item = inbox.find(self.ledger, _id(run))
        inbox.decide(self.ledger, item, approved=True, by="test", edit=edit)
        return self.show(run)

    def reject(self, run: Run) -> RunView:
        inbox.decide(self.ledger, inbox.find(self.ledger, _id(run)), approved=False, by="test")
        return self.show(run)

    def cancel(self, run: Run) -> RunView:
        runs.cancel(self.ledger, runs.find(self.ledger, _id(run)))
        return self.show(run)

    def retry(self, run: Run, *, from_step: AnyTask | str | None = None) -> RunView:
        name = getattr(from_step, "name", from_step)
        runs.retry(self.ledger, runs.find(self.ledger, _id(run)), str(name) if name else None)
        return self.show(run)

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
            if (due := self._next_pause_end()) is not None:
                self._now = max(self._now, due)
            elif not repairs.mend(self.ledger.link):  # which fails a run that waits for itself
                return
        raise DulyError("The flow never stops sleeping. Start it with .delay(), and use advance().")

    def _next_pause_end(self) -> float | None:
        for entry, due in self.ledger.history.timers(1000):
            address, _, run = entry.partition(" ")
            step = self.ledger.history.fields(run, "step", [address]).get(address, {})
            if step.get("wait") not in ("event", "person"):
                return due
        return None

    def _work(self) -> None:
        program = CeleryProgram(self.engine, "test", [])
        program.prepare()
        self.ledger.leases.publish_limits(program.limits())
        muted = {} if self.really_sends else {x: partial(self._deliver, x) for x in STAGES}
        for name, stand_in in (muted | self._stand_ins).items():
            program.routines[name] = _StandIn(program.routines[name], stand_in)
        release = logs.capture(current_log, program.packages())
        try:
            while self._round(program):
                pass
        finally:
            release()

    def _deliver(self, stage: str, value: Any, *options: Any, **named: Any) -> Any:
        return STAGES[stage](DryRunDelivery(value, self.sent), *options, **named)

    def _round(self, program: CeleryProgram) -> bool:
        """Fire due timers and run what is ready. Return whether there may be more to do."""
        ledger = self.ledger
        sweep = ledger.leases.sweep([_EXECUTOR])
        known = set(program.lanes(shared=False)) | {
            keys.lane("", name) for name in program.routines
        }
        lanes = [x for x in ledger.history.lanes() if keys.lane("", keys.split_lane(x)[0]) in known]
        client = ExecutorClient(ledger.link, ledger.values, _EXECUTOR, lanes)
        client.register({"worker": "test", "worker_pid": 0, "pid": 0, "host": "", "queues": []})
        context, commits = ExecutorContext(program, ledger, client), list[Commit]()
        while claims := client.exchange(commits, room=1, streak=False):
            attempts = (Attempt.of(context, claim) for claim in claims)
            commits = [x.run(asyncio.run) if isinstance(x, Attempt) else x for x in attempts]
        return bool(lanes or commits) or (sweep.next is not None and sweep.next <= 0)


class _StandIn(Routine):
    def __init__(self, real: Routine, function: Callable[..., Any]) -> None:
        self.name, self.policy, self.contract = real.name, real.policy, real.contract
        self.is_async = inspect.iscoroutinefunction(function)
        self.limits, self.takes_json, self.sends_out = real.limits, real.takes_json, real.sends_out
        self.is_built_in, self._real, self._function = real.is_built_in, real, function

    def load(self, attempt: Attempt) -> tuple[list[Any], dict[str, Any]]:
        return self._real.load(attempt)

    def call(self, attempt: Attempt, args: list[Any], kwargs: dict[str, Any]) -> Any:
        return self._function(*args, **kwargs)


class _DrivenRuns(Runs):
    """Waiting for a run is what makes it run."""

    def __init__(self, ledger: Ledger, settle: Callable[[], None]) -> None:
        super().__init__(ledger.link, ledger.graphs, ledger.values)
        self._settle = settle

    def wait(self, run: str, timeout: float | None = None) -> Record:
        self._settle()
        return self.get(run)


def _here() -> Workspace | None:
    """Return the workspace under test, whose policies name the providers and budgets."""
    with suppress(UsageError):
        return Workspace.find()
    return None


def _id(run: Run) -> str:
    return run if isinstance(run, str) else run.id
