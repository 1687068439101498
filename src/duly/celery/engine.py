"""An app's engine: it binds steps and flows to the app's routes, and to a ledger."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

from celery import Celery
from celery.result import AsyncResult

from duly import limits
from duly.celery import binding, dialect, inputs, registry
from duly.celery.backend import runs_only
from duly.celery.tasks import DurableTask
from duly.errors import InvalidValue, UsageError
from duly.graph import Chain, Graph
from duly.graph.contracts import dump
from duly.ledger import Launch, Ledger
from duly.policies.durations import CENTURY, instant
from duly.policies.gates import Admission, Gate, fill
from duly.workspace import Workspace


class Engine:
    def __init__(
        self, app: Celery, open_ledger: Callable[[], Ledger], workspace: Workspace | None = None
    ) -> None:
        self.app, self.workspace = app, workspace
        self.broken: dict[str, str] = {}  # flow modules that could not be imported, and why
        self._open_ledger = open_ledger
        self.graph = lru_cache(maxsize=1024)(self._graph)

    @cached_property
    def ledger(self) -> Ledger:
        return self._open_ledger()

    @property
    def has_ledger(self) -> bool:
        """False for an adopted app whose broker is not Redis, until DULY_REDIS_URL is set."""
        try:
            return bool(self.ledger)
        except UsageError:
            return False

    def activate(self) -> None:
        """Make this the engine of the process, with every step and flow defined so far."""
        registry.engine = self
        self.app.on_after_finalize.connect(self._register_all, weak=False)
        self._register_all()

    def register(self, task: DurableTask) -> None:
        # An app that is not finalized yet will take it along with all the others.
        if not self.app.finalized:  # type: ignore[attr-defined]
            return
        if task.is_built_in:
            task.bind(self.app)
        else:
            self.app.tasks.pop(task.name, None)
            self.app.register_task(task)

    def _register_all(self, **_: object) -> None:
        for task in list(registry.tasks.values()):
            self.register(task)

    def result(self, run: str) -> AsyncResult[Any]:
        return AsyncResult(run, backend=self._backend, app=self.app)

    @cached_property
    def _backend(self) -> Any:
        return runs_only(self.app, self)

    def launch(
        self,
        task: DurableTask,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        queue: str | None = None,
        time_limit: float | None = None,
        gates: Sequence[Gate] = (),
    ) -> Launch:
        """Check a call and prepare its run. `queue` is for the steps that have none of their own."""
        if not isinstance(args, list | tuple) or not isinstance(kwargs, Mapping):
            raise InvalidValue(f"{task.name} takes its args as a list, and its kwargs as a dict.")
        policy = task.run_policy
        graph = self.graph(task, queue or policy.queue, time_limit)
        write = dialect.dump_input if graph.adopts else dump
        arguments = write([args, kwargs], f"The input of {task.name}")
        gates = (*gates, *policy.gates(task.name))
        limits.VALUE_BYTES.check(len(arguments), "The input")  # before checking makes copies of it
        named = inputs.check(
            self.app, task.chain, (args, kwargs), arguments, adopts=graph.adopts, naming=bool(gates)
        )
        filled = [gate | {"name": fill(gate["name"], named)} for gate in gates]
        return Launch(task.name, graph, arguments, filled, policy.priority)

    def time(
        self,
        launch: Launch,
        *,
        countdown: float | None,
        eta: datetime | str | None,
        expires: float | datetime | str | None,
        priority: int | None,
    ) -> None:
        """Apply the options of `apply_async` that say when a run may start."""
        given = {"countdown": countdown, "eta": eta, "expires": expires}
        for name, value in given.items():
            if isinstance(value, int | float) and not -CENTURY <= value <= CENTURY:
                raise InvalidValue(
                    f"{name} for {launch.name} must be a number of seconds, within a hundred years."
                )
        try:
            launch.delay = countdown and float(countdown)
            launch.at = None if countdown or not eta else instant(eta)
            if isinstance(expires, int | float):
                launch.expires = (self.ledger.link.clock or time.time)() + expires
            elif expires:
                launch.expires = instant(expires)
        except (ValueError, TypeError, AttributeError, OverflowError):
            asked = ", ".join(f"{k}={v!a:.80}" for k, v in given.items() if v is not None)
            raise InvalidValue(
                f"{launch.name} cannot start by {asked}. Give `countdown` in seconds, `eta` as a "
                "datetime, and `expires` as either."
            ) from None
        if priority is not None:
            launch.priority = Admission.parse({"priority": priority}, launch.name).priority

    def _graph(self, task: DurableTask, queue: str | None, time_limit: float | None) -> Graph:
        return Graph(self.bind(task.chain, queue, time_limit))

    def bind(self, chain: Chain, queue: str | None, time_limit: float | None = None) -> Chain:
        return binding.bind(self.app, chain, queue, time_limit)
