"""The engine joins a Celery app to its ledger. It turns a call of a step or flow into a new run."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar

from celery import Celery

from duly import limits, plugins
from duly.celery import binding, inputs, kombu_json, registry
from duly.celery.registry import RegisteredTask
from duly.config.durations import CENTURY, instant
from duly.config.settings import Settings
from duly.config.snapshot import Faults, Snapshot, current_snapshot, read_snapshot
from duly.config.workspace import Workspace
from duly.errors import InvalidValue, UsageError
from duly.graph import Chain, Graph, Node
from duly.graph.contracts import dump
from duly.graph.nodes import all_nodes
from duly.graph.semaphores import Semaphore, StartPolicy, fill
from duly.graph.tags import check_tags
from duly.ledger import Ledger, NewRun
from duly.worker.attempt import current, current_function

_extensions = plugins.ExtensionPoint[Any]("app", "APP_EXTENSIONS", object)  # see extensions.py
REPLY = "duly.reply"  # the step of replies.py


class Engine:
    current: ClassVar[Engine | None] = None  # the one that this process uses

    def __init__(
        self, app: Celery, open_ledger: Callable[[], Ledger], workspace: Workspace | None = None
    ) -> None:
        self.app, self.workspace = app, workspace
        self.durable = False  # whether its plain tasks go through the ledger too
        self.broken: dict[str, str] = {}  # flow modules that could not be imported, and why
        self.obeys_eager = True  # the test kit's engine does not
        self._open_ledger = open_ledger
        self.graph = lru_cache(maxsize=1024)(self._graph)

    @cached_property
    def ledger(self) -> Ledger:
        return self._open_ledger()

    @property
    def config(self) -> Snapshot:
        """The files that are in force. An adopted app has no `policies/`, and so the defaults."""
        workspace = self.workspace
        return current_snapshot(workspace, self._check_files) if workspace else self._default_config

    def read_config(self, before: Snapshot | None = None) -> Snapshot:
        """Return `config` without the cache, for a caller that watches the files itself."""
        workspace = self.workspace
        return read_snapshot(workspace, self._check_files, before) if workspace else self.config

    def _check_files(self, files: Snapshot) -> Faults:
        found = (extension.check_files(self, files) for extension in _extensions.items)
        return {subject: fault for faults in found for subject, fault in faults.items()}

    @cached_property
    def _default_config(self) -> Snapshot:
        return Snapshot(Settings.parse({"tz": str(self.app.timezone)}), Path.cwd())

    @property
    def has_ledger(self) -> bool:
        """False for an adopted app whose broker is not Redis, until DULY_REDIS_URL is set."""
        try:
            return bool(self.ledger)
        except UsageError:
            return False

    def activate(self) -> None:
        """Make this the engine of the process, with every step and flow defined so far."""
        plugins.load("steps")
        Engine.current = self
        self.app.on_after_finalize.connect(self._register_all, weak=False)
        self._register_all()

    def register(self, task: RegisteredTask) -> None:
        # An app that is not finalized yet gets it from `_register_all` later.
        if not self.app.finalized:  # type: ignore[attr-defined]
            return
        if task.is_built_in:  # kept out of `app.tasks`, so that no message can name it
            task.bind(self.app)
        else:
            self.app.tasks.pop(task.name, None)
            self.app.register_task(task)

    def _register_all(self, **_: object) -> None:
        for task in list(registry.tasks.values()):
            self.register(task)

    def prepare_run(
        self,
        task: RegisteredTask,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        *,
        queue: str | None = None,
        time_limit: float | None = None,
        semaphores: Sequence[Semaphore] = (),
        replies: bool = False,
    ) -> NewRun:
        """Check a call and prepare its run. `queue` is for the steps that have none of their own."""
        if current_function():
            raise UsageError(
                f"A function flow cannot start a run of {task.name}, since every replay would start "
                "another. Call it, or start it from a step."
            )
        if not isinstance(args, list | tuple) or not isinstance(kwargs, Mapping):
            raise InvalidValue(f"{task.name} takes its args as a list, and its kwargs as a dict.")
        policy = task.run_policy
        graph = self.graph(task, queue or policy.queue, time_limit, replies)
        # Plain Celery tasks in the graph expect kombu's JSON.
        write = kombu_json.dump_input if graph.adopts else dump
        arguments = write([args, kwargs], f"The input of {task.name}")
        semaphores = (*semaphores, *policy.semaphores(task.name))
        limits.VALUE_BYTES.check(len(arguments), "The input")  # first, as `check` makes copies
        named = inputs.check(
            self.app,
            task.chain,
            (args, kwargs),
            arguments,
            adopts=graph.adopts,
            by_name=bool(semaphores or policy.fair),
        )
        # A lock or a limit may be named after an argument, as in "{channel}".
        filled = [semaphore | {"name": fill(semaphore["name"], named)} for semaphore in semaphores]
        return NewRun(
            task.name, graph, arguments, filled, policy.priority, fair=policy.tenant(named)
        )

    def set_start_options(
        self,
        new_run: NewRun,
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
                    f"{name} for {new_run.name} must be a number of seconds, within a hundred years."
                )
        try:
            new_run.delay = countdown and float(countdown)
            new_run.at = None if countdown or not eta else instant(eta)
            if isinstance(expires, int | float):
                new_run.expires = (self.ledger.connection.clock or time.time)() + expires
            elif expires:
                new_run.expires = instant(expires)
        except (ValueError, TypeError, AttributeError, OverflowError):
            asked = ", ".join(f"{k}={v!a:.80}" for k, v in given.items() if v is not None)
            raise InvalidValue(
                f"{new_run.name} cannot start by {asked}. Give `countdown` in seconds, `eta` as a "
                "datetime, and `expires` as either."
            ) from None
        if priority is not None:
            new_run.priority = StartPolicy.parse({"priority": priority}, new_run.name).priority

    def set_tags(self, new_run: NewRun, tags: object) -> None:
        """Add a call's tags. If a step is making the call, the new run also gets those of its run."""
        if tags is not None:
            new_run.tags = (new_run.tags or {}) | check_tags(tags, new_run.name)
        if attempt := current.get():
            new_run.caller = attempt.claim.run

    def _graph(
        self,
        task: RegisteredTask,
        queue: str | None,
        time_limit: float | None,
        replies: bool = False,
    ) -> Graph:
        """Return the graph of steps that a run of this task follows. `self.graph` caches it."""
        chain = self.bind(task.chain, queue, time_limit)
        nodes = list(all_nodes(chain))
        if replies or (self.stores_results and any(node.adopted for node in nodes)):
            served = next((node.queue for node in nodes if node.queue), queue)
            chain[0].finalizer = [self.bind([Node("step", REPLY, immutable=True)], served)]
        return Graph(chain)

    @cached_property
    def stores_results(self) -> bool:
        """Whether the app has a result backend that people read by itself, such as a database."""
        name = str(self.app.conf.result_backend or "disabled")
        return not name.startswith(("disabled", "redis", "sentinel", "rpc"))

    def bind(self, chain: Chain, queue: str | None, time_limit: float | None = None) -> Chain:
        """Return a copy of a chain, with its queues filled in from the app's routes."""
        return binding.bind(self.app, chain, queue, time_limit)
