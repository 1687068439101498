"""One request, as a page sees it."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit
from zoneinfo import ZoneInfo

from starlette.datastructures import ImmutableMultiDict
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from duly.errors import UsageError
from duly.ledger import Ledger
from duly.ledger.browse import Cursor
from duly.operations.deployment import Deployment
from duly.web.dashboard.clock import Clock
from duly.web.dashboard.rendering import TEMPLATES

_NEWEST = 10**17  # later than any score


class Visit:
    def __init__(self, request: Request, deployment: Deployment, declared: str) -> None:
        self.request, self.deployment, self.query = request, deployment, request.query_params
        self.form: ImmutableMultiDict[str, str] = ImmutableMultiDict()
        self.person: str | None = None
        host, public = request.headers["host"], urlsplit(declared)
        # A proxy may have rewritten Host, and then says which scheme it was asked by.
        self._secure = request.headers.get("x-forwarded-proto") == "https" or (
            public.scheme == "https" and public.hostname == urlsplit(f"//{host}").hostname
        )
        # Browsers share cookies among a host's ports, and each port may be another workspace.
        port = host.rpartition(":")[2]
        self._prefix = f"{'__Host-' * self._secure}duly{port if port.isdecimal() else ''}-"
        self.secret = request.cookies.get(f"{self._prefix}session", "")
        self.csrf = hashlib.sha256(f"form {self.secret}".encode()).hexdigest()

    @property
    def ledger(self) -> Ledger:
        return self.deployment.ledger

    @cached_property
    def clock(self) -> Clock:
        try:
            zone = ZoneInfo(unquote(self.request.cookies.get("duly-zone", "UTC")))
        except (KeyError, ValueError, OSError):
            zone = ZoneInfo("UTC")
        return Clock(zone, self.ledger.history.now())

    def number(self, name: str, default: int = 0, most: int = 10**9) -> int:
        text = self.query.get(name) or str(default)
        if not (text.isdecimal() and len(text) < 20 and int(text) <= most):
            raise UsageError(f"{name} is {text[:40]!r}. Give a whole number up to {most:,}.")
        return int(text)

    def cursor(self) -> Cursor:
        """Return the place in a list of runs that the address names."""
        if "before" not in self.query:
            return Cursor()
        passed = self.number("passed") - self.number("row", most=10**15)
        return Cursor(self.number("before", most=_NEWEST), passed)

    def onward(self, at: Cursor | None) -> str | None:
        if at is None:
            return None
        passed, row = max(0, at.passed) or None, max(0, -at.passed) or None
        return self.here(before=int(min(at.score, _NEWEST)), passed=passed, row=row)

    def here(self, **changes: object) -> str:
        """Return this page's address with some parameters changed. None takes one out."""
        pairs = [(k, x) for k, x in self.query.multi_items() if k not in changes and x]
        query = urlencode(pairs + [(k, x) for k, x in changes.items() if x is not None], safe=":/")
        return quote(self.request.scope["path"], safe="/@:") + (f"?{query}" if query else "")

    def page(self, name: str, /, status: int = 200, **context: Any) -> Response:
        cookies, shown = self.request.cookies, self.person and status == 200
        said = unquote(cookies.get(f"{self._prefix}said", ""))
        if shown:
            context |= {"clock": self.clock, "waiting": self.ledger.history.counts()["inbox"]}
        context |= {"visit": self, "said": said, "theme": cookies.get("duly-theme")}
        response = HTMLResponse(TEMPLATES.get_template(f"{name}.html").render(context), status)
        if said:
            self.set_cookie(response, "said", "", 0)
        return response

    def problem(self, status: int, title: str, text: str) -> Response:
        return self.page("problem", status, title=title, text=text)

    def redirect(self, url: str, said: str = "") -> Response:
        """`said` is shown once, on the next page."""
        response = RedirectResponse(url, 303)
        if said:
            self.set_cookie(response, "said", quote(said[:300]), 30)
        return response

    def set_cookie(self, response: Response, name: str, value: str, seconds: int) -> None:
        response.set_cookie(
            self._prefix + name, value, seconds, secure=self._secure, httponly=True, samesite="lax"
        )


Page = Callable[[Visit], Response]
