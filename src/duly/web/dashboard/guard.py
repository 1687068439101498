"""What every request passes: the checks of its host, its session and its origin."""

import hmac
import ipaddress
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar
from urllib.parse import parse_qsl, urlsplit

import anyio
from starlette.datastructures import Headers, ImmutableMultiDict, MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from duly.errors import DulyError, NotFound, Unavailable, UsageError
from duly.operations.deployment import Deployment
from duly.operations.processes.sign_in import SESSION_SECONDS
from duly.web.dashboard.visits import Page, Visit

T = TypeVar("T")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_FORM_BYTES = 4 * 2**20
_THREADS = 4  # of its own, so that no number of open tabs keeps a webhook waiting for one


class Guard:
    def __init__(self, deployment: Deployment, bound: str, declared: str | None) -> None:
        self._deployment, self._declared = deployment, declared or ""
        self._exposed = not ipaddress.ip_address(bound).is_loopback
        self._threads = anyio.CapacityLimiter(_THREADS)

    def around(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            async def stamped(message: Message) -> None:
                if message["type"] == "http.response.start":
                    headers = MutableHeaders(scope=message)
                    headers.update(_HEADERS)
                    static = scope["path"].startswith("/static/")
                    headers["Cache-Control"] = "no-cache" if static else "no-store"
                await send(message)

            known = self._is_own(Headers(scope=scope).get("host", ""))
            refusal = (
                "The dashboard does not answer to this host name. Declare it in DULY_WEB_URL.\n"
            )
            await (app if known else PlainTextResponse(refusal, 400))(scope, receive, stamped)

        return guarded

    def _is_own(self, host: str) -> bool:
        """Another site can point a name of its own at this port, but it cannot be an address."""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            if name in ("localhost", urlsplit(self._declared).hostname):
                return True
            return ipaddress.ip_address(name).is_loopback or self._exposed
        return False

    def to(self, page: Page, *, public: bool = False) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            visit = Visit(request, self._deployment, self._declared)
            if request.method == "POST":
                # The session comes first, so that a stranger cannot make it read anything.
                if refusal := await self._in_thread(_admit, visit):
                    return refusal
                if refusal := await self._read_form(visit):
                    return refusal
                return await self._in_thread(page, visit)
            return await self._in_thread(page if public else lambda x: _admit(x) or page(x), visit)

        return endpoint

    async def _in_thread(self, page: Callable[[Visit], T], visit: Visit) -> T | Response:
        try:
            return await anyio.to_thread.run_sync(page, visit, limiter=self._threads)
        except NotFound as error:
            return visit.problem(404, "Not found", str(error))
        except Unavailable as error:
            why = str(error) if visit.person else "`duly status` says why."
            return visit.problem(503, "The ledger is unavailable", why)
        except DulyError as error:
            return visit.problem(
                400 if isinstance(error, UsageError) else 409, "That did not work", str(error)
            )

    async def _read_form(self, visit: Visit) -> Response | None:
        headers, body = visit.request.headers, bytearray()
        origin = headers.get("origin")
        if origin and origin != self._declared and origin.partition("://")[2] != headers["host"]:
            return visit.problem(403, "Refused", "The form was sent from another site.")
        async for chunk in visit.request.stream():
            body += chunk
            if len(body) > _FORM_BYTES:
                return visit.problem(
                    413, "Refused", "The form is over 4 MiB. Use the command line."
                )
        visit.form = ImmutableMultiDict(
            parse_qsl(body.decode(errors="replace"), keep_blank_values=True)
        )
        if not hmac.compare_digest(visit.form.get("csrf", "").encode(), visit.csrf.encode()):
            return visit.problem(403, "Refused", "The form is out of date. Load the page again.")
        return None


def _admit(visit: Visit) -> Response | None:
    visit.person = visit.secret and visit.ledger.sessions.person(visit.secret)
    return None if visit.person else visit.page("sign_in", status=401)


def sign_in(visit: Visit) -> Response:
    if not _admit(visit) and not visit.query.get("ticket"):
        return visit.redirect("/")
    if visit.request.method == "HEAD":  # a link checker must not use the ticket up
        return Response()
    secret = visit.ledger.sessions.open(visit.query.get("ticket", ""), SESSION_SECONDS)
    if not secret and not visit.person:
        return visit.page("sign_in", status=401, spent="ticket" in visit.query)
    response = visit.redirect("/")
    if secret:
        visit.set_cookie(response, "session", secret, SESSION_SECONDS)
    return response


def sign_out(visit: Visit) -> Response:
    visit.ledger.sessions.close(visit.secret)
    response = visit.redirect("/sign-in")
    visit.set_cookie(response, "session", "", 0)
    return response
