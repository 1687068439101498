"""The workspace or app that an operation works on. It loads the user's code only if it must."""

from __future__ import annotations

import ast
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from duly.config.workspace import Workspace
from duly.ledger import Ledger
from duly.server.private import PrivateServer

if TYPE_CHECKING:
    from duly.celery.engine import Engine


class HasEngine(Protocol):
    """A `Deployment`, or a part of a process that has loaded the app already."""

    @property
    def engine(self) -> Engine: ...

    @property
    def ledger(self) -> Ledger: ...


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
        """The flows are not imported for it, and the app only if it may be an adopted one."""
        return Ledger.of(self.workspace) if self._has_standard_app() else self._bare_engine.ledger

    def _has_standard_app(self) -> bool:
        """Whether the app is known, without running it, to be an `App` of this workspace."""
        if self.app:
            return False
        own = self.workspace.root / "workers" / "__init__.py"
        return not own.exists() or _makes_standard_app(own.read_bytes())

    @property
    def has_history(self) -> bool:
        """False where reading the ledger would only start a private server with nothing in it."""
        return not self.uses_private_server or self.has_private_data

    @property
    def has_private_data(self) -> bool:
        return (self.workspace.root / ".duly" / "data").exists()

    def leave_server(self) -> None:
        """Stop using the private server, which stops once no process uses it."""
        if self.uses_private_server:
            PrivateServer.of(self.workspace).leave()

    @property
    def uses_private_server(self) -> bool:
        return self.ledger.connection.url == PrivateServer.of(self.workspace).url

    @property
    def has_loaded_code(self) -> bool:
        return "_bare_engine" in vars(self)

    @cached_property
    def engine(self) -> Engine:
        """The app's engine, with every flow imported."""
        self._bare_engine.app.loader.import_default_modules()
        return self._bare_engine

    @cached_property
    def _bare_engine(self) -> Engine:
        from duly.celery.app import load

        return load(self.app)


def _makes_standard_app(source: bytes) -> bool:
    """Whether a module only makes the app as `duly init` does, and perhaps sets its `conf`.

    Any other statement could import or adopt another app, so such a module has to be run.
    """
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):
        return False
    code = [
        ast.unparse(x)
        for x in statements
        if not (isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant))  # a docstring
    ]
    made = code[:2] == ["from duly import App", "app = App(__file__)"]
    return made and all(line.startswith("app.conf.") for line in code[2:])
