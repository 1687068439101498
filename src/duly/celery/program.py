"""An app's tasks, as the runtime sees them."""

import os
import sys
from collections.abc import Callable
from typing import Any

import billiard
from celery import platforms, signals
from celery.canvas import Signature
from celery.concurrency.prefork import process_initializer
from pydantic_core import to_json

from duly.celery import dialect, registry
from duly.celery.announcer import Announcer
from duly.celery.canvas import compile_canvas
from duly.celery.engine import Engine
from duly.celery.flows import Flow
from duly.celery.routines import AdoptedRoutine, StepRoutine, TaskRoutine, TimeLimits
from duly.celery.steps import Step
from duly.celery.tasks import AnyTask, DurableTask
from duly.graph import Graph
from duly.graph.nodes import first_nodes
from duly.ledger import Launch, keys
from duly.policies.gates import kind_of
from duly.runtime.attempt import Attempt, current
from duly.runtime.program import LISTEN, SPLIT, Routine
from duly.workspace import host_name


def plain_tasks(engine: Engine) -> list[AnyTask]:
    """Return the app's tasks that are neither Celery's own nor duly's."""
    return [
        task
        for name, task in engine.app.tasks.items()
        if not name.startswith("celery.") and not isinstance(task, DurableTask)
    ]


class CeleryProgram:
    def __init__(
        self,
        engine: Engine,
        hostname: str,
        queues: list[str],
        events_on: Callable[[], object] = bool,
        time_limits: TimeLimits = (None, None),
    ) -> None:
        self._engine, self._hostname, self.queues = engine, hostname, queues
        self.home = host_name(engine.workspace)
        self._announcer = Announcer(engine.app, hostname, events_on)
        found: list[TaskRoutine] = [AdoptedRoutine(x, time_limits) for x in plain_tasks(engine)]
        found += [StepRoutine(task) for task in registry.tasks.values() if isinstance(task, Step)]
        self._tasks = {routine.name: routine.task for routine in found}
        self.routines: dict[str, Routine] = {routine.name: routine for routine in found}

    def packages(self) -> set[str]:
        return {type(task).__module__.partition(".")[0] for task in self._tasks.values()} - {"duly"}

    def lanes(self, *, shared: bool) -> list[str]:
        flows = [name for name, task in registry.tasks.items() if isinstance(task, Flow)]
        return [keys.lane("", name) for name in (SPLIT, LISTEN, *flows)] + [
            keys.lane(queue, routine.name, alone=routine.is_async and not shared, host=host)
            for routine in self.routines.values()
            for queue in self.queues
            for host in ("", self.home)
            if routine.is_async or not shared
        ]

    def limits(self) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {
            name: {kind_of(gate): gate for gate in routine.limits}
            for name, routine in self.routines.items()
        }
        for name, task in registry.tasks.items():
            if isinstance(task, Flow):
                found[name] = {kind_of(x): x for x in task.run_policy.gates(name)} | {"flow": True}
        return found

    def first_steps(self, flow: str) -> list[str]:
        first = first_nodes(task.chain) if (task := registry.tasks.get(flow)) else []
        return [node.step for node in first if node.kind == "step" and not node.immutable]

    def compile(self, canvas: Signature[Any], attempt: Attempt) -> Graph:
        node = attempt.node
        chain = compile_canvas(canvas, node.step, returned=True)
        return Graph(self._engine.bind(chain, node.queue), owner=attempt.claim.run)

    def launch(self, flow: str, args: list[Any], kwargs: dict[str, Any]) -> Launch:
        if (parent := current.get()) and parent.graph.adopts:
            args, kwargs = dialect.load(to_json([args, kwargs]))
        return self._engine.launch(registry.tasks[flow], args, kwargs)

    def prepare(self) -> None:
        for routine in self.routines.values():
            if isinstance(routine, AdoptedRoutine):
                routine.prepare()

    def on_process_start(self, name: str) -> None:
        billiard.current_process().name = f"Executor-{os.getpid()}"
        if workspace := self._engine.workspace:
            os.chdir(workspace.root)
        # The executor has asked for this already, and billiard would load a C parser to do it.
        platforms.set_pdeathsig = lambda name: None  # type: ignore[attr-defined]
        if sys.platform == "darwin":
            platforms._setproctitle = None  # type: ignore[attr-defined]  # see processes.set_title
        process_initializer(self._engine.app, self._hostname)
        self.prepare()

    def on_process_end(self) -> None:
        signals.worker_process_shutdown.send(sender=self._hostname, pid=os.getpid(), exitcode=0)

    def on_start(self, attempt: Attempt) -> None:
        self._announcer.started(self._tasks[attempt.node.step], attempt)

    def on_end(self, attempt: Attempt, outcome: str, result: Any) -> None:
        self._announcer.ended(self._tasks[attempt.node.step], attempt, outcome, result)
