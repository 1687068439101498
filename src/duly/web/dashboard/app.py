"""The dashboard's ASGI app: its routes, and the checks of each request's host, session and origin."""

import hmac
import ipaddress
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, TypeVar
from urllib.parse import parse_qsl, urlsplit

import anyio
from starlette.datastructures import Headers, ImmutableMultiDict, MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route, Router
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from duly.errors import DulyError, NotFound, Unavailable, UsageError
from duly.operations.audit import acting_as
from duly.operations.deployment import Deployment
from duly.web.app import Site
from duly.web.dashboard import PAGES, Handler, PageRequest
from duly.web.sessions import Sessions
from duly.web.sign_in import SESSION_SECONDS, declared_url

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
_THREADS = 4  # separate from the other routes', so that open tabs cannot use theirs up


def build(site: Site) -> ASGIApp:
    return dashboard(site.deployment, site.host)


def dashboard(deployment: Deployment, bound: str) -> ASGIApp:
    """`bound` is the address that the server listens on."""
    checks = _Checks(deployment, bound, declared_url(deployment.workspace))
    routes = [
        Mount("/static", StaticFiles(directory=Path(__file__).parents[1] / "static")),
        Route("/sign-in", checks.endpoint(_sign_in, public=True)),
        Route("/sign-out", checks.endpoint(_sign_out), methods=["POST"]),
        *(Route(x.path, checks.endpoint(x.get)) for x in PAGES.items),
        *(Route(x.path, checks.endpoint(x.post), methods=["POST"]) for x in PAGES.items if x.post),
        Route("/{path:path}", checks.endpoint(_not_found)),
    ]
    return checks.middleware(Router(routes))


class _Checks:
    def __init__(self, deployment: Deployment, bound: str, declared: str | None) -> None:
        self._deployment, self._declared = deployment, declared or ""
        self._exposed = not ipaddress.ip_address(bound).is_loopback
        self._threads = anyio.CapacityLimiter(_THREADS)

    def middleware(self, app: ASGIApp) -> ASGIApp:
        """Refuse unknown host names, and add the security headers to every response."""

        async def checked(scope: Scope, receive: Receive, send: Send) -> None:
            async def with_headers(message: Message) -> None:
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
            await (app if known else PlainTextResponse(refusal, 400))(scope, receive, with_headers)

        return checked

    def _is_own(self, host: str) -> bool:
        """Against DNS rebinding: another site can point its name here, but an IP address is safe."""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            if name in ("localhost", urlsplit(self._declared).hostname):
                return True
            return ipaddress.ip_address(name).is_loopback or self._exposed
        return False

    def endpoint(
        self, page: Handler, *, public: bool = False
    ) -> Callable[[Request], Awaitable[Response]]:
        async def respond(http: Request) -> Response:
            request = PageRequest(http, self._deployment, self._declared)
            if http.method == "POST":
                # Check the session first, so that no body is read from someone who is not signed in.
                if refusal := await self._in_thread(_authenticate, request):
                    return refusal
                if refusal := await self._read_form(request):
                    return refusal
                with acting_as(request.person, "dashboard"):
                    return await self._in_thread(page, request)
            return await self._in_thread(
                page if public else lambda x: _authenticate(x) or page(x), request
            )

        return respond

    async def _in_thread(
        self, page: Callable[[PageRequest], T], request: PageRequest
    ) -> T | Response:
        try:
            return await anyio.to_thread.run_sync(page, request, limiter=self._threads)
        except NotFound as error:
            return request.problem(404, "Not found", str(error))
        except Unavailable as error:
            why = str(error) if request.person else "`duly status` says why."
            return request.problem(503, "The ledger is unavailable", why)
        except DulyError as error:
            return request.problem(
                400 if isinstance(error, UsageError) else 409, "That did not work", str(error)
            )

    async def _read_form(self, request: PageRequest) -> Response | None:
        headers, body = request.http.headers, bytearray()
        origin = headers.get("origin")
        if origin and origin != self._declared and origin.partition("://")[2] != headers["host"]:
            return request.problem(403, "Refused", "The form was sent from another site.")
        async for chunk in request.http.stream():
            body += chunk
            if len(body) > _FORM_BYTES:
                return request.problem(
                    413, "Refused", "The form is over 4 MiB. Use the command line."
                )
        request.form = ImmutableMultiDict(
            parse_qsl(body.decode(errors="replace"), keep_blank_values=True)
        )
        if not hmac.compare_digest(request.form.get("csrf", "").encode(), request.csrf.encode()):
            return request.problem(403, "Refused", "The form is out of date. Load the page again.")
        return None


def _authenticate(request: PageRequest) -> Response | None:
    """Set `request.person` from the session, or return the page that asks to sign in."""
    request.person = request.secret and Sessions(request.ledger.connection).person(request.secret)
    return None if request.person else request.page("sign_in", status=401)


def _sign_in(request: PageRequest) -> Response:
    if not _authenticate(request) and not request.query.get("ticket"):
        return request.redirect("/")
    if request.http.method == "HEAD":  # a link checker must not use the ticket up
        return Response()
    secret = Sessions(request.ledger.connection).open(
        request.query.get("ticket", ""), SESSION_SECONDS
    )
    if not secret and not request.person:
        return request.page("sign_in", status=401, spent="ticket" in request.query)
    response = request.redirect("/")
    if secret:
        request.set_cookie(response, "session", secret, SESSION_SECONDS)
    return response


def _sign_out(request: PageRequest) -> Response:
    Sessions(request.ledger.connection).close(request.secret)
    response = request.redirect("/sign-in")
    request.set_cookie(response, "session", "", 0)
    return response


def _not_found(request: PageRequest) -> NoReturn:
    raise NotFound("No page has this address.")
