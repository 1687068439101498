"""`POST /hooks/NAME`: finds the hook, and puts every refusal in the terms that senders expect."""

from __future__ import annotations

import asyncio
import logging
import math
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl

from pydantic_core import to_json
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from duly import limits
from duly.errors import DulyError, InvalidValue
from duly.web.app import Site
from duly.web.endpoints import Endpoint, Endpoints

if TYPE_CHECKING:
    from duly.web.admission import Admission

logger = logging.getLogger("duly")

_BODY_SECONDS = 30


class Refusal(Exception):
    def __init__(self, status: int, message: str, *, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.headers = {"retry-after": str(math.ceil(retry_after))} if retry_after else {}
        self.headers |= {401: {"www-authenticate": "Bearer"}, 405: {"allow": "POST"}}.get(
            status, {}
        )


class Hooks:
    def __init__(self, site: Site) -> None:
        self._deployment, self._endpoints = site.deployment, Endpoints(site.deployment)
        self._unverified = 0  # bytes of the bodies that are coming, and may be anyone's
        if self._endpoints.open:
            self._admission  # noqa: B018  no sender waits for an import

    @cached_property
    def _admission(self) -> Admission:
        from duly.web.admission import Admission

        return Admission(self._deployment.engine.ledger)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            status, (reply, headers) = 200, await self._answer(scope, receive)
        except DulyError as error:
            if isinstance(error, InvalidValue):
                status, headers, text = 400, {}, str(error)
            else:  # its words name the ledger's address, which is not the sender's business
                logger.warning("An event for %s was not stored: %s", scope["path"], error)
                status, headers = 503, {"retry-after": "5"}
                text = "The event could not be stored. Send it again."
            reply = {"ok": False, "error": text}
        except Refusal as refusal:
            status, headers = refusal.status, refusal.headers
            reply = {"ok": False, "error": str(refusal)}
        body = to_json(reply)
        headers |= {"content-type": "application/json", "content-length": str(len(body))}
        lines = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": status, "headers": lines})
        await send({"type": "http.response.body", "body": body})

    async def _answer(
        self, scope: Scope, receive: Receive
    ) -> tuple[dict[str, Any], dict[str, str]]:
        await self._endpoints.refresh()
        endpoint = self._endpoint(scope["path"].removeprefix("/hooks/").removesuffix("/"))
        if scope["method"] != "POST":
            raise Refusal(405, "A hook takes POST.")
        query = dict(parse_qsl(scope["query_string"].decode("latin-1"), keep_blank_values=True))
        if "token" in query:
            raise Refusal(400, "A token in a URL ends up in logs. Send it in a header.")
        headers = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
        announced = int(headers.get("content-length", 0))
        if endpoint.guard.signs_body:
            body = await self._unverified_body(receive, announced)
            _authenticate(endpoint, headers, body)
        else:
            _authenticate(endpoint, headers, b"")  # before a stranger's body takes any memory
            body = await _body(receive, announced)
        return await self._admission.answer(endpoint.wiring, headers, query, body)

    async def _unverified_body(self, receive: Receive, announced: int) -> bytes:
        """Bytes count as they come, so that to announce a large body takes nobody's room."""
        own = 0

        async def counted() -> Message:
            nonlocal own
            size = len((message := await receive()).get("body", b""))
            own, self._unverified = own + size, self._unverified + size
            if self._unverified > max(own, limits.UNVERIFIED_BYTES.value):
                raise Refusal(503, "Too many bodies are coming in. Send it again.", retry_after=5)
            return message

        try:
            return await _body(counted, announced)
        finally:
            self._unverified -= own

    def _endpoint(self, name: str) -> Endpoint:
        if endpoint := self._endpoints.open.get(name):
            return endpoint
        if self._endpoints.declared is None or name in self._endpoints.declared:
            raise Refusal(503, "The hook is off. `duly hooks` says why.", retry_after=60)
        raise Refusal(404, "No hook has that name.")


def _authenticate(endpoint: Endpoint, headers: dict[str, str], body: bytes) -> None:
    """The right secret always passes, or anyone could lock the real sender out."""
    if endpoint.guard.admits(headers, body):
        return
    if left := endpoint.refuse():
        raise Refusal(429, "Too many requests had a wrong secret.", retry_after=left)
    raise Refusal(401, "The secret or signature is missing, wrong or out of date.")


async def _body(receive: Receive, announced: int) -> bytes:
    chunks, size, more = [], 0, True
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            limits.HOOK_BYTES.check(announced, "The body")
            while more:
                if (message := await receive())["type"] == "http.disconnect":
                    raise Refusal(400, "The body was cut short.")
                chunks.append(message["body"])
                size, more = size + len(chunks[-1]), message.get("more_body", False)
                limits.HOOK_BYTES.check(size, "The body")
    except InvalidValue as error:
        raise Refusal(413, str(error)) from None
    except TimeoutError:
        raise Refusal(408, f"The body did not come in {_BODY_SECONDS} seconds.") from None
    return b"".join(chunks)


def build(site: Site) -> ASGIApp:
    return Hooks(site)
