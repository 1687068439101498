"""The deployment that an operation works on. It loads the user's code only if it must."""

from __future__ import annotations

import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from duly.ledger import Ledger
from duly.server import PrivateServer
from duly.workspace import Workspace

if TYPE_CHECKING:
    from duly.celery.engine import Engine
    from duly.jobs.catalogue import Catalogue


class Deployment:
    def __init__(self, app: str | None = None) -> None:
        """`app` names a Celery app as `celery -A` does. Without one, find the workspace."""
        self.app = app
        self.workspace = Workspace(Path.cwd()) if app else Workspace.find()
        self.workspace.watch_secrets()

    @property
    def app_name(self) -> str:
        own = (self.workspace.root / "workers" / "__init__.py").exists()
        return self.app or ("workers" if own else "duly.default_app")

    @cached_property
    def ledger(self) -> Ledger:
        """Reading history needs no code, unless only the app can say where its ledger is."""
        return Ledger.of(self.workspace) if self._has_plain_app() else self.engine.ledger

    def _has_plain_app(self) -> bool:
        """Whether the app is plainly an `App`. Any other may be adopted, in whatever module."""
        own = self.workspace.root / "workers" / "__init__.py"
        if self.app or not own.exists():
            return not self.app
        names = set(re.findall(rb"\w+", own.read_bytes()))
        return b"App" in names and b"adopt" not in names

    @property
    def has_history(self) -> bool:
        """False where reading the ledger would only start a private server with nothing in it."""
        return not self.uses_private_server or self.has_private_data

    @property
    def has_private_data(self) -> bool:
        return (self.workspace.root / ".duly" / "data").exists()

    def leave_server(self) -> None:
        if self.uses_private_server:
            PrivateServer.of(self.workspace).leave()

    @property
    def uses_private_server(self) -> bool:
        return self.ledger.link.url == PrivateServer.of(self.workspace).url

    @cached_property
    def engine(self) -> Engine:
        from duly.app import load

        engine = load(self.app)
        engine.app.loader.import_default_modules()
        return engine

    @cached_property
    def catalogue(self) -> Catalogue:
        from duly.jobs.catalogue import Catalogue

        return Catalogue.read(self.engine)

    def reread(self) -> Catalogue:
        """Return the catalogue after a change to its files."""
        self.__dict__.pop("catalogue", None)
        return self.catalogue
