"""Requests to outside services, whose failures are sorted into those that pass and the rest."""

from __future__ import annotations

import time
from functools import cache
from html import unescape
from typing import TYPE_CHECKING, Any

from duly import oauth_token

if TYPE_CHECKING:
    from httpx2 import Client, Response

PASSING = (ConnectionError, TimeoutError)  # the faults that are worth another try


class Busy(ConnectionError):
    retry_after = 0.0  # duly waits at least this long


class Refused(Exception):
    """Asking again would not help."""


def request(method: str, url: str, *, login: str = "", **options: Any) -> Response:
    """`login` names a table of [oauth]. Errors name only the host, as a URL may be a secret."""
    import httpx2

    headers = dict(options.pop("headers", {}))
    headers |= {"Authorization": f"Bearer {oauth_token(login)}"} if login else {}
    host, follow = httpx2.URL(url).host, method == "GET"
    try:
        reply = _client().request(method, url, headers=headers, follow_redirects=follow, **options)
    except httpx2.TransportError as error:
        raise Busy(f"{host} does not answer: {error!r}") from None
    if (status := reply.status_code) < 400:
        return reply
    message, wait = f"{host} answers {status}: {reply.text[:300]}", _wait(reply)
    if status in (408, 429) or status >= 500 or wait:
        busy = Busy(message)
        busy.retry_after = wait
        raise busy
    raise Refused(message)


@cache
def _client() -> Client:
    import httpx2

    return httpx2.Client(headers={"User-Agent": "duly"}, timeout=30)


def _wait(reply: Response) -> float:
    """GitHub tells of its limits in these two ways, with a 403 as well as a 429."""
    if (seconds := reply.headers.get("Retry-After", "")).isdecimal():
        return float(seconds)
    if reply.status_code in (403, 429) and reply.headers.get("X-RateLimit-Remaining") == "0":
        return max(1, float(reply.headers.get("X-RateLimit-Reset", 0)) - time.time())
    return 0


def as_text(markup: str, most: int) -> str:
    """Return the first words of some HTML."""
    import nh3

    return " ".join(unescape(nh3.clean(markup.replace("<", " <"), tags=set())).split())[:most]
