"""Gives the worker's processes what they need from a Celery app: its steps, queues and hooks."""

import multiprocessing
import os
from collections.abc import Callable

import billiard
from celery import signals
from celery.app import trace
from celery.canvas import Signature
from celery.concurrency.prefork import process_initializer
from pydantic_core import to_json

from duly.celery import kombu_json, patches, registry, sending
from duly.celery.canvas import compile_canvas
from duly.celery.definitions import DecoratedStep, TaskDefinition, TimeLimits
from duly.celery.durable.definition import PlainTask
from duly.celery.engine import Engine
from duly.celery.functions.turns import FunctionDefinition
from duly.celery.lifecycle import LifecycleHooks
from duly.celery.registry import AnySignature, AnyTask, RegisteredFunction, RegisteredTask
from duly.celery.replies import Reply
from duly.celery.requests import StepRequestMixin
from duly.config.durations import CENTURY
from duly.config.workspace import host_name
from duly.graph import Graph
from duly.graph.nodes import first_nodes
from duly.graph.semaphores import StartPolicy, spaced
from duly.ledger import NewRun, keys
from duly.worker.attempt import Attempt, Limits, StepDefinition, current
from duly.worker.control_flow import EACH, WAIT_FOR
from duly.worker.controls import Options
from duly.worker.failures import describe


def plain_tasks(engine: Engine) -> list[AnyTask]:
    """Return the app's tasks that are neither Celery's own nor duly's."""
    return [
        task
        for name, task in engine.app.tasks.items()
        if not name.startswith("celery.") and not isinstance(task, RegisteredTask)
    ]


def _log_failure(attempt: Attempt, error: Exception) -> None:
    """Tell the worker's log of a step's failure, as Celery's tracer does of a task's."""
    if attempt.definition.is_built_in:
        return
    token = current.set(None)  # the run has the error already, and needs it in its log no more
    try:
        name, key, text = attempt.node.step, attempt.claim.key, describe(error)["traceback"]
        trace.logger.error("Step %s[%s] failed:\n%s", name, key, text.rstrip())
    finally:
        current.reset(token)


class CeleryWorkerApp:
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
        self._lifecycle = LifecycleHooks(engine.app, hostname, events_on)
        own = (x for name, x in engine.app.tasks.items() if name.startswith("celery."))
        tasks = [*plain_tasks(engine), *(() if engine.workspace else own)]  # such as `celery.map`
        found: list[TaskDefinition] = [PlainTask(x, time_limits, self._lifecycle) for x in tasks]
        found += map(DecoratedStep, registry.steps())
        self._tasks = {definition.name: definition.task for definition in found}
        self._functions = [x for x in registry.flows() if isinstance(x, RegisteredFunction)]
        functions = [FunctionDefinition(engine, flow) for flow in self._functions]
        self.definitions: dict[str, StepDefinition] = {
            definition.name: definition for definition in (*found, *functions, Reply(engine))
        }

    def configure(self, options: Options) -> None:
        self.queues = options["queues"]
        for name, rate in options["rate_limits"].items():
            own = self.definitions[name]
            # A step's rate limit may be one for each key.
            given = StartPolicy.parse({"rate_limit": rate or None, "key": own.policy.key}, name)
            rates = [spaced(x) if isinstance(own, PlainTask) else x for x in given.semaphores(name)]
            own.limits = [*(x for x in own.limits if x["kind"] != "rate"), *rates]
        for name, (hard, soft) in options["time_limits"].items():
            own = self.definitions[name]
            limits = {"time_limit": hard or CENTURY, "soft_time_limit": soft}
            own.policy = own.policy.model_copy(update=limits)

    def packages(self) -> set[str]:
        tasks = (*self._tasks.values(), *self._functions)
        return {type(task).__module__.partition(".")[0] for task in tasks} - {"duly", "celery"}

    def ready_queues(self, *, shared: bool) -> list[str]:
        flows = [flow.name for flow in registry.flows()]
        return [keys.ready_queue("", name) for name in (EACH, WAIT_FOR, *flows)] + [
            keys.ready_queue(
                queue, definition.name, alone=definition.is_async and not shared, host=host
            )
            for definition in self.definitions.values()
            for queue in self.queues
            for host in ("", self.home)
            if definition.is_async or not shared
        ]

    def limits(self) -> dict[str, Limits]:
        found: dict[str, Limits] = {
            name: {semaphore["kind"]: semaphore for semaphore in definition.limits}
            for name, definition in self.definitions.items()
        }
        for flow in registry.flows():
            found[flow.name] = {x["kind"]: x for x in flow.run_policy.semaphores(flow.name)}
            found[flow.name]["flow"] = True
        return found

    def first_steps(self, flow: str) -> list[str]:
        first = first_nodes(task.chain) if (task := registry.tasks.get(flow)) else []
        return [
            node.step for node in first if node.kind in ("step", "function") and not node.immutable
        ]

    def compile(self, canvas: AnySignature, attempt: Attempt) -> Graph:
        node = attempt.node
        chain = compile_canvas(canvas, node.step, returned=True)
        return Graph(self._engine.bind(chain, node.queue), owner=attempt.claim.run)

    def prepare_run(self, flow: str, args: list[object], kwargs: dict[str, object]) -> NewRun:
        if (parent := current.get()) and parent.graph.adopts:
            args, kwargs = kombu_json.load(to_json([args, kwargs]))
        return self._engine.prepare_run(registry.tasks[flow], args, kwargs)

    def prepare(self) -> None:
        """Make plain tasks' `request`, `retry` and `replace` work when they run as steps."""
        for task in self._tasks.values():
            patches.add_base_class(task, StepRequestMixin)
            task.__trace__ = None  # built anew, from the task as it is now

    def on_process_start(self, index: int) -> None:
        process = billiard.current_process()
        process.name, process.index = f"Executor-{os.getpid()}", index  # type: ignore[attr-defined]
        multiprocessing.current_process().name = process.name  # which log lines show
        if workspace := self._engine.workspace:
            os.chdir(workspace.root)
        patches.patch_process_initializer()
        self.prepare()
        process_initializer(self._engine.app, self._hostname)

    def on_process_end(self) -> None:
        signals.worker_process_shutdown.send(sender=self._hostname, pid=os.getpid(), exitcode=0)

    def on_start(self, attempt: Attempt) -> None:
        if task := self._tasks.get(attempt.node.step):
            self._lifecycle.started(task, attempt)

    def on_end(self, attempt: Attempt, outcome: str, result: object) -> None:
        if outcome == "failed" and isinstance(result, Exception) and not attempt.node.adopted:
            _log_failure(attempt, result)
        has_value = outcome == "done" and not isinstance(result, Signature)
        if attempt.graph.adopts and has_value and not attempt.node.adopted:
            sending.send_next(self._engine.app, attempt, result)
        if task := self._tasks.get(attempt.node.step):
            self._lifecycle.ended(task, attempt, outcome, result)
