"""`/api/v1/`: checks the token, finds the operation, reads its arguments, and sends its result."""

import asyncio
import logging
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, suppress
from functools import cache, cached_property
from typing import Any, get_origin
from urllib.parse import parse_qsl, quote, unquote

from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from duly import extras, limits
from duly.api import tokens
from duly.api.caller import Caller, Service
from duly.api.limiter import Limiter
from duly.api.openapi import document
from duly.api.operation import IN_TEXT, Operation, validate
from duly.api.operations import OPERATIONS
from duly.api.routes import PREFIX
from duly.errors import DulyError, Forbidden, InvalidValue, Unavailable
from duly.ledger.updates import Update
from duly.operations.audit import acting_as
from duly.operations.deployment import Deployment
from duly.operations.problem_details import ProblemDetails, problem, problem_of
from duly.operations.views import RunView
from duly.web.app import Site

logger = logging.getLogger("duly")

_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
_BODY_SECONDS, _LEDGER_SECONDS, _RECHECK_SECONDS = 30, 3, 1


def build(site: Site) -> ASGIApp:
    return Api(site.deployment)


class _Route:
    def __init__(self, operation: Operation) -> None:
        self.operation = operation
        # It is matched before percent signs are decoded, since a run's id may have a slash.
        self.pattern = re.compile(PREFIX + re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", operation.path))
        places = operation.places
        self._headers = {x.replace("_", "-"): x for x in places if places[x] == "header"}
        in_query = operation.model("query").model_fields
        self._lists = {name for name, x in in_query.items() if get_origin(x.annotation) is list}

    def arguments(
        self, path: Mapping[str, str], query: bytes, headers: Mapping[str, str], body: bytes
    ) -> dict[str, Any]:
        texts: dict[str, Any] = {name: unquote(text) for name, text in path.items()}
        texts |= {name: headers[x] for x, name in self._headers.items() if x in headers}
        for name, text in parse_qsl(query.decode("latin-1"), keep_blank_values=True):
            if name in self._lists:
                texts.setdefault(name, []).append(text)
            elif name in texts or self.operation.places.get(name, "query") != "query":
                raise InvalidValue(f"{name!r:.80} is given twice, or out of place.", field=name)
            else:
                texts[name] = text
        for name, given in texts.items():
            if "\0" in ("".join(given) if name in self._lists else given):  # Postgres takes none
                raise InvalidValue(f"{name!r:.80} has a NUL character.", field=name)
        model = self.operation.model
        return validate(model(*IN_TEXT), texts) | validate(model("body"), body or b"{}")


class Api:
    def __init__(self, deployment: Deployment) -> None:
        self._service = Service(deployment)
        self._routes = [_Route(operation) for operation in OPERATIONS.values()]
        self._limiter = cache(Limiter)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            return await self._serve(scope, receive, send)
        except HTTPException as error:
            response = _refusal(problem(error.status_code, error.detail), error.headers or {})
        except Unavailable as error:  # its message has the ledger's address, so it is only logged
            logger.warning("The API could not serve %s: %s", scope["path"], error)
            text = "The ledger cannot be reached, or is full. Send the request again."
            response = _refusal(problem(503, text), {"retry-after": "5"})
        except DulyError as error:
            response = _refusal(problem_of(error), {})
        except ClientDisconnect:
            return None
        except Exception:
            logger.exception("The API failed to serve %s.", scope["path"])
            response = _refusal(problem(500, "That failed. The web process's log says why."), {})
        return await response(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["raw_path"].decode("latin-1")
        if path == f"{PREFIX}/openapi.json" and scope["method"] == "GET":  # it has no one's data
            return await Response(self._document, 200, _HEADERS, "application/json")(
                scope, receive, send
            )
        headers = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
        token = await self._authenticate(headers)
        with self._limiter(token).admitted():
            if path == f"{PREFIX}/mcp":
                return await self._mcp(token)(scope, receive, send)
            if token.agent:
                raise Forbidden(f"This token is an agent's, and works only at {PREFIX}/mcp.")
            route, in_path = self._route(scope["method"], path)
            if refusal := route.operation.refusal(token):  # before its body takes any memory
                raise refusal
            body = await _body(Request(scope, receive), headers)
            arguments = route.arguments(in_path, scope["query_string"], headers, body)
            with acting_as(token.name, "api"):
                result = await route.operation.call(Caller(self._service, token), arguments)
            if isinstance(result, AsyncGenerator):
                async with aclosing(result):
                    return await (await self._stream(result, headers))(scope, receive, send)
            return await _answer(result, route.operation.status)(scope, receive, send)

    @cached_property
    def _document(self) -> bytes:

        return to_json(document(), indent=2)

    async def _authenticate(self, headers: Mapping[str, str]) -> tokens.Token:
        """The ledger is asked each time, so that a revoked token stops at once."""
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        why = "Send a token from `duly token create` in the header `Authorization: Bearer TOKEN`."
        if scheme.lower() == "bearer":
            ledger, deadline = self._service.deployment.ledger, time.monotonic() + _LEDGER_SECONDS
            why = "The token is wrong. `duly token create` makes one."
            if stored := await ledger.async_runs.call(tokens.lookup(secret.strip()), deadline):
                token = tokens.parse(stored)
                if (state := token.state((ledger.connection.clock or time.time)())) == "active":
                    return token
                why = f"The token is {state}. `duly token create` makes another."
        raise HTTPException(401, why, {"www-authenticate": "Bearer"})

    def _route(self, method: str, path: str) -> tuple[_Route, dict[str, str]]:
        allowed = []
        for route in self._routes:
            if match := route.pattern.fullmatch(path):
                if route.operation.method == method:
                    return route, match.groupdict()
                allowed.append(route.operation.method)
        if listed := ", ".join(allowed):
            raise HTTPException(405, f"This path takes {listed}.", {"allow": listed})
        raise HTTPException(404, f"The API has no such path. {PREFIX}/openapi.json lists them.")

    def _mcp(self, token: tokens.Token) -> ASGIApp:
        if not extras.is_installed("mcp"):
            raise HTTPException(501, "MCP needs the extra duly[mcp]. Install it, and restart.")
        from duly.api import mcp_server

        return mcp_server.over_http(Caller(self._service, token, is_agent=True))

    async def _stream(
        self, updates: AsyncIterator[Update | None], headers: Mapping[str, str]
    ) -> Response:
        first = await anext(updates, None)  # now, while an error can still be a status

        async def events() -> AsyncIterator[bytes]:
            yield _event(first)
            checked = time.monotonic()
            # The status has gone out. A client that reconnects is told what is wrong.
            with suppress(HTTPException, DulyError):
                async for update in updates:
                    if time.monotonic() > checked + _RECHECK_SECONDS:
                        await self._authenticate(headers)
                        checked = time.monotonic()
                    yield _event(update)

        unbuffered = _HEADERS | {"x-accel-buffering": "no"}  # for nginx
        return StreamingResponse(events(), 200, unbuffered, "text/event-stream")


def _event(update: Update | None) -> bytes:
    if not update:
        return b":\n\n"  # a comment, which keeps a proxy from closing the connection
    data = to_json(update, inf_nan_mode="strings")
    return b"id: %b\nevent: %b\ndata: %b\n\n" % (update.id.encode(), update.kind.encode(), data)


async def _body(request: Request, headers: Mapping[str, str]) -> bytes:
    """Whatever its Content-Type, it is read as JSON: `curl -d` calls it a form."""
    body = bytearray()
    try:
        limits.API_BYTES.check(int(headers.get("content-length", 0)), "The body")
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                limits.API_BYTES.check(len(body), "The body")
    except InvalidValue as error:
        raise HTTPException(413, str(error)) from None
    except TimeoutError:
        raise HTTPException(408, f"The body did not come in {_BODY_SECONDS} seconds.") from None
    return bytes(body)


def _answer(result: object, status: int) -> Response:
    headers = _HEADERS
    if status == 201 and isinstance(result, RunView):
        headers = headers | {"location": f"{PREFIX}/runs/{quote(result.id, safe='')}"}
    return Response(to_json(result, inf_nan_mode="strings"), status, headers, "application/json")


def _refusal(details: ProblemDetails, headers: Mapping[str, str]) -> Response:
    kind = "application/problem+json"
    return Response(to_json(details), details.status, {**_HEADERS, **headers}, kind)
