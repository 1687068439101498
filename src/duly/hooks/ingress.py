"""`POST /hooks/NAME`: finds the hook, authenticates the request, and turns errors into statuses."""

from __future__ import annotations

import asyncio
import logging
import math
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl

from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from duly import limits
from duly.errors import DulyError, InvalidValue
from duly.hooks.endpoints import Endpoint, Endpoints
from duly.web.app import Site

if TYPE_CHECKING:
    from duly.hooks.handler import EventHandler, Reply

logger = logging.getLogger("duly")

_BODY_SECONDS = 30


class HooksApp:
    def __init__(self, site: Site) -> None:
        self._deployment, self._endpoints = site.deployment, Endpoints(site.deployment)
        self._unverified = 0  # bytes held of bodies whose signatures cannot be checked yet
        if self._endpoints.open:
            self._handler  # noqa: B018  now, so that no request waits for the import

    @cached_property
    def _handler(self) -> EventHandler:
        """It imports Celery, which a web process with no open hook does not need."""
        from duly.hooks.handler import EventHandler

        return EventHandler(self._deployment.engine.ledger)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            status, (reply, headers) = 200, await self._handle(scope, receive)
        except DulyError as error:
            if isinstance(error, InvalidValue):
                status, headers, text = 400, {}, str(error)
            else:  # its message may have the ledger's address, so it is only logged
                logger.warning("An event for %s was not stored: %s", scope["path"], error)
                status, headers = 503, {"retry-after": "5"}
                text = "The event could not be stored. Send it again."
            reply = {"ok": False, "error": text}
        except HTTPException as error:
            status, headers = error.status_code, dict(error.headers or {})
            reply = {"ok": False, "error": error.detail}
        body, kind = (b"", None) if reply is None else (to_json(reply), "application/json")
        await Response(body, status, headers, kind)(scope, receive, send)

    async def _handle(self, scope: Scope, receive: Receive) -> Reply:
        await self._endpoints.refresh()
        endpoint = self._endpoint(scope["path"].removeprefix("/hooks/").removesuffix("/"))
        if scope["method"] != "POST":
            raise HTTPException(405, "A hook takes POST.", {"allow": "POST"})
        query = dict(parse_qsl(scope["query_string"].decode("latin-1"), keep_blank_values=True))
        if "token" in query:
            raise HTTPException(400, "A token in a URL ends up in logs. Send it in a header.")
        headers = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
        if not endpoint.auth.signs_body:
            _authenticate(endpoint, headers, b"")  # before a stranger's body takes any memory
        body = await self._body(Request(scope, receive), verified=not endpoint.auth.signs_body)
        if endpoint.auth.signs_body:
            _authenticate(endpoint, headers, body)
        return await self._handler.handle(endpoint.router, headers, query, body)

    async def _body(self, request: Request, *, verified: bool) -> bytes:
        """Count bytes as they arrive, so that a false Content-Length cannot use up the limit."""
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                limits.HOOK_BYTES.check(int(request.headers.get("content-length", 0)), "The body")
                async for chunk in request.stream():
                    body += chunk
                    if chunk and not verified:
                        self._unverified += len(chunk)
                        if self._unverified > max(len(body), limits.UNVERIFIED_BYTES.value):
                            raise _retry_later(
                                503, "Too many bodies are coming in. Send it again.", 5
                            )
                    limits.HOOK_BYTES.check(len(body), "The body")
        except ClientDisconnect:
            raise HTTPException(400, "The body was cut short.") from None
        except InvalidValue as error:
            raise HTTPException(413, str(error)) from None
        except TimeoutError:
            raise HTTPException(408, f"The body did not come in {_BODY_SECONDS} seconds.") from None
        finally:
            self._unverified -= 0 if verified else len(body)
        return bytes(body)

    def _endpoint(self, name: str) -> Endpoint:
        if endpoint := self._endpoints.open.get(name):
            return endpoint
        if self._endpoints.declared is None or name in self._endpoints.declared:
            raise _retry_later(503, "The hook is off. `duly hooks` says why.", 60)
        raise HTTPException(404, "No hook has that name.")


def _authenticate(endpoint: Endpoint, headers: dict[str, str], body: bytes) -> None:
    """The right secret always passes, or anyone could lock the real sender out."""
    if endpoint.auth.accepts(headers, body):
        return
    if left := endpoint.count_failure():
        raise _retry_later(429, "Too many requests had a wrong secret.", left)
    text = "The secret or signature is missing, wrong or out of date."
    raise HTTPException(401, text, {"www-authenticate": "Bearer"})


def _retry_later(status: int, text: str, seconds: float) -> HTTPException:
    return HTTPException(status, text, {"retry-after": str(math.ceil(seconds))})
