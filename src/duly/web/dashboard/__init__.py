"""The dashboard's pages and panels, and the request that they are given.

A plug-in lists them in its `pages.py`. Its Jinja templates go in its `templates/` folder, under names
that no other plug-in uses. A page's template extends `base.html`, and `parts.html` has shared macros.
"""

import hashlib
import logging
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal
from urllib.parse import quote, unquote, urlencode, urlsplit
from zoneinfo import ZoneInfo

from markupsafe import Markup
from starlette.datastructures import ImmutableMultiDict
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from duly.errors import DulyError, UsageError
from duly.history import Cursor
from duly.ledger import Ledger, RunRecord
from duly.operations.deployment import Deployment
from duly.operations.views import StepView
from duly.plugins import ExtensionPoint
from duly.secrets import redact
from duly.web.dashboard.clock import Clock
from duly.web.dashboard.rendering import TEMPLATES

Handler = Callable[["PageRequest"], Response]
logger = logging.getLogger("duly")

Place = Literal["home", "job", "run", "run stats", "step"]
_NEWEST = 10**17  # later than any run's score


@dataclass(frozen=True)
class Page:
    """A page for people who are signed in. A POST has passed the CSRF check before `post` sees it.

        Page("/weather", lambda request: request.page("weather", sky="clear"), nav="Weather")

    Handlers run in a thread. A `DulyError` that one raises becomes an error page.
    """

    path: str
    """As for Starlette: "/things/{name}" sets `request.http.path_params["name"]`."""
    get: Handler
    post: Handler | None = None
    nav: str | None = None
    """Its title in the navigation bar. Its template marks that with `{% set section = TITLE %}`."""
    order: int = 100
    """Lower comes first in the bar. duly's own are from 10 to 70."""


@dataclass(frozen=True)
class Panel:
    """A titled block on one of duly's own pages.

        PANELS = [Panel("run", "Owner", lambda request: owner_of(request.run["name"]))]

    | `place`     | Where                                 | `render` can read              |
    | "home"      | Home                                  |                                |
    | "job"       | The side of a job's or a flow's page  | `request.job`, its name        |
    | "run"       | A run's page, below the steps         | `request.run`, its record      |
    | "run stats" | The row of figures at its top         | `request.run`                  |
    | "step"      | The details of its selected step      | `request.run`, `request.step`  |
    """

    place: Place
    title: str
    """At "home", "job" and "run" it may be empty: `render` then returns the whole `<section>`."""
    render: Callable[["PageRequest"], str | None]
    """Returns text, which is escaped, or HTML from `request.render`. None leaves the panel out."""
    order: int = 100
    """Lower comes first. duly's own are from 10 to 90."""


PAGES = ExtensionPoint[Page]("pages", "PAGES", Page)
PANELS = ExtensionPoint[Panel]("pages", "PANELS", Panel)


class PageRequest:
    """One request to the dashboard. Templates have it as `request`."""

    # What the page is about. Each is set only for the panels that `Panel` lists it for.
    job: str
    run: RunRecord
    step: StepView

    def __init__(self, request: Request, deployment: Deployment, declared: str) -> None:
        self.http, self.deployment, self.query = request, deployment, request.query_params
        self.form: ImmutableMultiDict[str, str] = ImmutableMultiDict()
        self.person: str | None = None  # who is signed in
        host, public = request.headers["host"], urlsplit(declared)
        # A proxy may have rewritten Host, and then says which scheme it was asked by.
        self._secure = request.headers.get("x-forwarded-proto") == "https" or (
            public.scheme == "https" and public.hostname == urlsplit(f"//{host}").hostname
        )
        # A browser shares cookies among a host's ports, which may be different workspaces.
        port = host.rpartition(":")[2]
        self._prefix = f"{'__Host-' * self._secure}duly{port if port.isdecimal() else ''}-"
        self.secret = request.cookies.get(f"{self._prefix}session", "")
        self.csrf = hashlib.sha256(f"form {self.secret}".encode()).hexdigest()

    @property
    def ledger(self) -> Ledger:
        return self.deployment.ledger

    @cached_property
    def key(self) -> str:
        """In a page, a new id that its forms send. In a POST, the id that came: an idempotency key."""
        return self.form.get("key") or str(uuid.uuid4())

    @cached_property
    def clock(self) -> Clock:
        try:
            zone = ZoneInfo(unquote(self.http.cookies.get("duly-zone", "UTC")))
        except (KeyError, ValueError, OSError):
            zone = ZoneInfo("UTC")
        return Clock(zone, self.ledger.history.now())

    def number(self, name: str, default: int = 0, most: int = 10**9) -> int:
        """Return a query parameter that must be a whole number."""
        text = self.query.get(name) or str(default)
        if not (text.isdecimal() and len(text) < 20 and int(text) <= most):
            raise UsageError(f"{name} is {text[:40]!r}. Give a whole number up to {most:,}.")
        return int(text)

    def cursor(self) -> Cursor:
        """Return the position in a list of runs that the URL asks for."""
        if "before" not in self.query:
            return Cursor()
        return Cursor(self.number("before", most=_NEWEST), self.query.get("run", ""))

    def url_at(self, at: Cursor | None) -> str | None:
        """Return this page's URL for a position in a list of runs."""
        return self.here(before=at.created, run=at.id) if at else None

    def here(self, **changes: object) -> str:
        """Return this page's URL with some parameters changed. None takes one out."""
        pairs = [(k, x) for k, x in self.query.multi_items() if k not in changes and x]
        query = urlencode(pairs + [(k, x) for k, x in changes.items() if x is not None], safe=":/")
        return quote(self.http.scope["path"], safe="/@:") + (f"?{query}" if query else "")

    def render(self, template: str, /, **context: object) -> Markup:
        """Return the HTML of `templates/TEMPLATE.html`. Its values are escaped."""
        return _render(template, {"request": self, "clock": self.clock} | context)

    def page(self, template: str, /, status: int = 200, **context: object) -> Response:
        """Respond with a whole page."""
        flash = unquote(self.http.cookies.get(f"{self._prefix}flash", ""))
        if self.person and status == 200:  # an error page must not need the ledger
            context |= {"clock": self.clock, "waiting": self.ledger.history.counts()["inbox"]}
        context |= {"request": self, "flash": flash, "theme": self.http.cookies.get("duly-theme")}
        context["nav"] = sorted((x for x in PAGES.items if x.nav), key=lambda page: page.order)
        response = HTMLResponse(_render(template, context), status)
        if flash:
            self.set_cookie(response, "flash", "", 0)
        if (
            status == 503 and self.http.method == "GET"
        ):  # so that it recovers, without JavaScript too
            response.headers["Refresh"] = "3"
        return response

    def panels(self, place: Place) -> list[tuple[str, str]]:
        """Return the title and the content of each panel that has something to show."""
        panels = sorted((x for x in PANELS.items if x.place == place), key=lambda x: x.order)
        return [(x.title, content) for x in panels if (content := self._render_panel(x))]

    def _render_panel(self, panel: Panel) -> str | None:
        try:
            return panel.render(self)
        except DulyError:
            raise
        except Exception as error:  # the rest of the page is still of use
            logger.exception("A panel of the dashboard failed.")
            return redact(PANELS.describe_failure(panel, error))

    def problem(self, status: int, title: str, text: str) -> Response:
        return self.page("problem", status, title=title, text=text)

    def redirect(self, url: str, flash: str = "") -> Response:
        """`flash` is a message that the next page shows once."""
        response = RedirectResponse(url, 303)
        if flash:
            self.set_cookie(response, "flash", quote(flash[:300]), 30)
        return response

    def set_cookie(self, response: Response, name: str, value: str, seconds: int) -> None:
        response.set_cookie(
            self._prefix + name, value, seconds, secure=self._secure, httponly=True, samesite="lax"
        )


def _render(template: str, context: dict[str, object]) -> Markup:
    return Markup(TEMPLATES.get_template(f"{template}.html").render(context))
