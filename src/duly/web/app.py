"""The web process's ASGI app, which passes each request to the plug-in that serves its path."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name

from starlette.types import ASGIApp, Receive, Scope, Send

from duly.config.workspace import Workspace
from duly.operations.deployment import Deployment
from duly.plugins import ExtensionPoint


@dataclass(frozen=True)
class Site:
    deployment: Deployment
    host: str  # as it was bound, such as 127.0.0.1 or 0.0.0.0
    port: int
    hooks_only: bool = False  # serve only the routes that are `exposed`


@dataclass(frozen=True)
class Route:
    """An ASGI app on a path. It must check its own callers: the dashboard's sign-in does not apply."""

    path: str
    """If it ends in "/", every path below it matches too. The longest match wins."""
    factory: str
    """`module:function` of a function that takes a `Site` and returns the app.

    It is imported on the first request, so that an idle process stays small.
    """
    eager: bool = False
    """Import it at start-up instead, so that no caller has to wait."""
    exposed: bool = False
    """Serve it with `duly web --hooks-only` too, whose port may be open to the internet."""
    needs_fixed_port: Callable[[Workspace], bool] = lambda workspace: False
    """Whether outside callers rely on the port. If none does, a busy default port is not an error."""

    def matches(self, path: str) -> bool:
        return path.startswith(self.path) if self.path.endswith("/") else path == self.path


ROUTES = ExtensionPoint[Route]("routes", "ROUTES", Route)
"""For example, `ROUTES = [Route("/ping", "my_plugin.ping:build")]`. For a page, see `PAGES`."""


class App:
    def __init__(self, site: Site) -> None:
        self._site = site
        routes = [route for route in ROUTES.items if route.exposed or not site.hooks_only]
        self._routes = sorted(routes, key=lambda route: -len(route.path))
        self._apps: dict[str, ASGIApp] = {}
        for route in routes:
            if route.eager:
                self._app(route)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for route in self._routes:
            if route.matches(scope["path"]):
                return await self._app(route)(scope, receive, send)
        from starlette.responses import PlainTextResponse  # `duly up` imports this module too

        return await PlainTextResponse("Not found.\n", 404)(scope, receive, send)

    def _app(self, route: Route) -> ASGIApp:
        if route.path not in self._apps:
            self._apps[route.path] = resolve_name(route.factory)(self._site)
        return self._apps[route.path]
