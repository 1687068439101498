"""The two ways to get a Celery app that runs flows: a workspace's `App`, and `adopt`."""

import os
import sys
import traceback
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from celery import Celery, signals
from celery.app.utils import find_app

from duly.celery import (
    backend,
    command_line,
    patches,
    placeholders,
    registry,
    remote_control,
    retention,
    urls,
    worker,
)
from duly.celery.control import Control
from duly.celery.durable import setup as durable_apps
from duly.celery.engine import Engine
from duly.celery.extensions import app_extensions
from duly.celery.registry import Origin
from duly.celery.worker_app import plain_tasks
from duly.config.workspace import Workspace
from duly.errors import DefinitionError, DulyError, NotFound, UsageError, suggest
from duly.ledger import Connection, Ledger, NewRun, safety
from duly.secrets import log_records, redact, streams
from duly.worker import import_guard

AnyApp = TypeVar("AnyApp", bound=Celery)

_adopted: tuple[str, str | None] | None = None  # the app that was adopted, and its broker
_SETTINGS = {
    "broker_connection_retry_on_startup": True,
    "broker_connection_max_retries": None,
    "broker_channel_error_retry": True,
    "worker_prefetch_multiplier": 1,
    "worker_cancel_long_running_tasks_on_connection_loss": False,
}


class App(Celery):
    """The Celery app of a workspace. `inside` is any path in it, usually the caller's `__file__`."""

    def __init__(self, inside: str | os.PathLike[str] | None = None, **options: Any) -> None:
        super().__init__(**options)
        workspace = Workspace.find(Path(inside) if inside else None)
        self.engine = Engine(self, lambda: Ledger.of(workspace), workspace)
        url = self.engine.ledger.connection.url
        defaults = urls.settings(url) | urls.connect_redbeat(self, url)
        self.add_defaults(lambda: _SETTINGS | defaults)
        self.set_default()
        _install(self.engine, all_runs=cache(self._has_only_runs))
        signals.import_modules.connect(self._on_import_modules, sender=self, weak=False)
        self._imported = False

    def connection_for_read(self, url: str | None = None, **options: object) -> Any:
        return super().connection_for_read(url, **self._prepared(options))

    def connection_for_write(self, url: str | None = None, **options: object) -> Any:
        return super().connection_for_write(url, **self._prepared(options))

    def _prepared(self, options: dict[str, Any]) -> dict[str, object]:
        connection = self.engine.ledger.connection
        connection.prepare()
        given = options.get("transport_options") or {}
        return options | {
            "transport_options": urls.broker_options(connection.url, self.conf) | given
        }

    def send_task(self, name: str, args: Any = None, kwargs: Any = None, **options: Any) -> Any:  # type: ignore[override]
        """Record a run of a step, flow or job, with or without a worker up. Refuse unknown names."""
        if name not in self.tasks:
            self.loader.import_default_modules()
        if name in self.tasks:
            return _send(super().send_task, name, args, kwargs, **options)
        new_run = self._prepare_by_name(name, kwargs or (args[0] if args else None))
        timing = {key: options.get(key) for key in ("countdown", "eta", "expires", "priority")}
        self.engine.set_start_options(new_run, **timing)
        self.engine.set_tags(new_run, options.get("tags"))
        return backend.result_of(
            self.engine, self.engine.ledger.runs.submit(new_run, options.get("task_id"))
        )

    def _prepare_by_name(self, name: str, value: object) -> NewRun:
        for extension in app_extensions.items:
            if new_run := extension.prepare_run(self.engine, name, value):
                return new_run
        known, faults = {x for x in self.tasks if not x.startswith(("celery.", "duly."))}, []
        for names, problems in (x.known_names(self.engine) for x in app_extensions.items):
            known.update(names)
            faults += problems
        unknown = f"No flow, job or task is named {name!r}.{suggest(name, known)}"
        raise NotFound("\n".join([unknown, *faults]))

    def _has_only_runs(self) -> bool:
        self.loader.import_default_modules()
        return not plain_tasks(self.engine)

    def _on_import_modules(self, **_: object) -> None:
        """Import everything under `flows/`. One module that fails leaves the others working."""
        if self._imported or not (workspace := self.engine.workspace):
            return
        self._imported = True
        _put_on_path(workspace.root)
        self.engine.broken |= import_guard.known(workspace)
        for path in workspace.files("flows", "*.py"):
            if str(file := path.relative_to(workspace.root)) in self.engine.broken:
                continue
            try:
                with import_guard.watched(str(file)), streams.redacting_output():
                    import_module(".".join(file.with_suffix("").parts).removesuffix(".__init__"))
            except (Exception, SystemExit) as error:  # a script that was dropped here may exit
                self.engine.broken[str(file)] = _where_it_failed(error, workspace.root)


def adopt(app: AnyApp, *, durable: bool = False) -> AnyApp:
    """Let an existing Celery app run flows. It connects to nothing, and reads no setting yet.

    With `durable`, its plain tasks and canvases go through the ledger too. Otherwise they, their
    results and the schedule stay as they are. A process adopts one app.

    The ledger is at DULY_REDIS_URL, or else in the broker's Redis, and never on a private server.
    """

    def open_ledger() -> Ledger:
        url = os.environ.get("DULY_REDIS_URL") or urls.of_broker(app.conf)
        ledger = Ledger.at(url, Path.cwd())
        ledger.connection.before_work = partial(_before_work, app, ledger.connection)
        return ledger

    if Engine.current and Engine.current.app is app:
        Engine.current.durable |= durable
        return app
    _refuse_second_app(app, Origin.of(sys._getframe(1)))
    Workspace(Path.cwd()).watch_secrets()
    engine = Engine(app, open_ledger)
    engine.durable = durable
    _install(engine, all_runs=lambda: False)
    durable_apps.install(engine)
    patches.wrap_send_task(app, _send)
    return app


def _before_work(app: Celery, connection: Connection) -> None:
    safety.check(connection)
    placeholders.note_broker(app, connection)


def _refuse_second_app(app: Celery, origin: Origin) -> None:
    """Steps and flows name no app, so a process has only one. An app factory may repeat itself."""
    global _adopted
    this = f"the app {app.main!r}, at {origin}", app._preconf.get("broker_url")  # type: ignore[attr-defined]
    if Engine.current and _adopted not in (None, this):
        raise UsageError(
            f"adopt() was called for {_adopted and _adopted[0]}, and now for "
            f"{this[0]}. A process runs its flows on one app. Adopt only one here, and reach the "
            "other's flows by name, with a plain app's send_task()."
        )
    _adopted = this


def current_engine() -> Engine:
    """Return the engine of the app that this process uses. Without one, load its workspace's."""
    return Engine.current or load()


def load(spec: str | None = None) -> Engine:
    """Import the app that `spec` names, as `celery -A` does, or else the current workspace's."""
    root = Path.cwd() if spec else Workspace.find().root
    _put_on_path(root)
    if spec or (root / "workers" / "__init__.py").exists():
        try:
            find_app(spec or "workers")
        except DulyError:
            raise
        except Exception as error:
            why = _where_it_failed(error, root)
            raise DefinitionError(f"The app {spec or 'workers'!r} did not load: {why}") from None
    else:
        App(root)
    if Engine.current is None:
        raise UsageError(
            f"The app {spec or 'workers'!r} runs no flows. Call duly.adopt(app) on it."
        )
    return Engine.current


def _install(engine: Engine, all_runs: Callable[[], bool]) -> None:
    app: Any = engine.app
    app.backend_cls = backend.factory(engine, all_runs)
    app._backend_cache = app._local.backend = None  # in case it was used before `adopt`
    patches.patch_redis_transport(app)
    if app.control_cls == Celery.control_cls:
        app.control_cls = Control
    worker.install(engine)
    remote_control.install()
    retention.install(engine)
    command_line.install(app)
    for starting in (signals.worker_init, signals.beat_init):
        starting.connect(_redact_logs)
    for extension in app_extensions.items:
        extension.install(engine)
    engine.activate()


def _redact_logs(**_: object) -> None:
    log_records.redact_all()


def _send(
    stock: Callable[..., object],
    name: str,
    args: Any = None,
    kwargs: Any = None,
    *more: object,
    **options: Any,
) -> Any:
    # A worker sends whatever a message links to, so this is open to any client of the broker.
    if (task := registry.tasks.get(name)) and task.is_built_in:
        raise NotFound(f"{name} is a part of duly's jobs and flows, and cannot be called by name.")
    if task and not more:
        return task.apply_async(args, kwargs, **options)
    return stock(name, args, kwargs, *more, **options)


def _put_on_path(root: Path) -> None:
    # `celery` takes the folder off the path again once it has found the app.
    sys.path.insert(0, str(root))


def _where_it_failed(error: BaseException, root: Path) -> str:
    """Describe an import error by the last line of the user's own code that it passed through."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).is_relative_to(root)
        and not {"site-packages", "duly"} & set(Path(frame.filename).relative_to(root).parts)
    ]
    at = (
        f" ({Path(frames[-1].filename).relative_to(root)}, line {frames[-1].lineno})"
        if frames
        else ""
    )
    return redact(f"{type(error).__name__}: {error}{at}")
