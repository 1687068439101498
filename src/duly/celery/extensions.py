"""What a plug-in can add to a Celery app. It lists an instance in `APP_EXTENSIONS`, in `app.py`."""

from collections.abc import Collection, Mapping

from duly.celery.engine import Engine
from duly.config.snapshot import Faults, Snapshot
from duly.ledger import NewRun
from duly.plugins import ExtensionPoint


class AppExtension:
    def install(self, engine: Engine) -> None:
        """Called once for each app. Connect to Celery's signals here, and open no connection."""

    def check_flow(self, name: str, options: Mapping[str, object]) -> None:
        """Raise DefinitionError if this plug-in's options of a `flow()` are wrong."""

    def check_files(self, engine: Engine, files: Snapshot) -> Faults:
        """Return what is wrong with `beat/` and `policies/` together. Do not use `engine.config`."""
        return {}

    def prepare_run(self, engine: Engine, name: str, value: object) -> NewRun | None:
        """Return the run for a `send_task` that names no task, if this plug-in knows the name."""
        return None

    def known_names(self, engine: Engine) -> tuple[Collection[str], list[str]]:
        """Return the names that `prepare_run` knows, and any faults that may hide others."""
        return (), []


app_extensions = ExtensionPoint[AppExtension]("app", "APP_EXTENSIONS", AppExtension)
