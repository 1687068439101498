"""Which part of the web process answers a path.

Each part is an ASGI app of its own, and checks its own callers: a hook's secret opens nothing but
that hook, and the dashboard's sign-in means nothing to a hook. A part is imported on its first
request, so an idle process stays small.
"""

from dataclasses import dataclass
from pkgutil import resolve_name

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from duly.operations.deployment import Deployment

# Each names a function that takes a `Site` and returns an ASGI app.
_HOOKS = "duly.web.hooks:build"
_PATHS = {"/healthz": "duly.web.health:build", "/metrics": "duly.web.metrics:build"}
_DASHBOARD = "duly.web.dashboard:build"  # every other path

_EXPOSED = ("/healthz",)  # what a port that serves only hooks answers besides


@dataclass(frozen=True)
class Site:
    deployment: Deployment
    host: str  # as it was bound, such as 127.0.0.1 or 0.0.0.0
    port: int
    hooks_only: bool = False


class App:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._parts: dict[str, ASGIApp] = {}
        self._part(_HOOKS)  # no sender waits for an import

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name = self._route(scope["path"])
        part = self._part(name) if name else PlainTextResponse("Not found.\n", 404)
        await part(scope, receive, send)

    def _route(self, path: str) -> str | None:
        if path.startswith("/hooks/"):
            return _HOOKS
        if self._site.hooks_only and path not in _EXPOSED:
            return None
        return _PATHS.get(path, _DASHBOARD)

    def _part(self, name: str) -> ASGIApp:
        if name not in self._parts:
            self._parts[name] = resolve_name(name)(self._site)
        return self._parts[name]
