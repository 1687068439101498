"""The dashboard: pages drawn on the server from the same operations as the command line's."""

from pathlib import Path
from typing import NoReturn

from starlette.routing import Mount, Route, Router
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from duly.errors import NotFound
from duly.operations.deployment import Deployment
from duly.operations.processes.sign_in import declared_url
from duly.operations.watched import Watched
from duly.web.app import Site
from duly.web.dashboard import guard
from duly.web.dashboard.pages import costs, events, home, inbox, job, run, runs, workers
from duly.web.dashboard.visits import Page, Visit

_READ: dict[str, Page] = {
    "/": home.show,
    "/jobs/{name}": job.show,
    "/runs": runs.show,
    "/runs/{id:path}": run.show,
    "/inbox": inbox.show,
    "/costs": costs.show,
    "/events": events.show,
    "/workers": workers.show,
}
_ACT: dict[str, Page] = {
    "/jobs/{name}": job.act,
    "/runs": runs.act,
    "/runs/{id:path}": run.act,
    "/inbox": inbox.act,
    "/events": events.act,
    "/sign-out": guard.sign_out,
}


def build(site: Site) -> ASGIApp:
    return dashboard(Watched(site.deployment), site.host)


def dashboard(deployment: Deployment, bound: str) -> ASGIApp:
    entrance = guard.Guard(deployment, bound, declared_url(deployment.workspace))
    routes = [
        Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
        Route("/sign-in", entrance.to(guard.sign_in, public=True)),
        *(Route(path, entrance.to(page)) for path, page in _READ.items()),
        *(Route(path, entrance.to(page), methods=["POST"]) for path, page in _ACT.items()),
        Route("/{path:path}", entrance.to(_nowhere)),
    ]
    return entrance.around(Router(routes))


def _nowhere(visit: Visit) -> NoReturn:
    raise NotFound("No page has this address.")
