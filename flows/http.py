"""Requests to outside services, whose failures are sorted into those that pass and the rest."""

from __future__ import annotations

import re
import time
from functools import cache
from html import unescape
from typing import TYPE_CHECKING, Any

from duly import oauth_token

if TYPE_CHECKING:
    from httpx2 import Client, Response

PASSING = (ConnectionError, TimeoutError)  # the faults that are worth another try
# How Google says that a quota is used up, with the seconds after which there is surely more.
QUOTAS = {
    "Exhausted property tokens": 3600,  # Analytics, with 429
    '"quotaExceeded"': 86_400,  # YouTube, with 403
    '"uploadLimitExceeded"': 86_400,  # YouTube, with 400
}


class Busy(ConnectionError):
    retry_after = 0.0  # duly waits at least this long


class Refused(Exception):
    """Asking again would not help."""


class Gone(Refused):
    """What was asked for is not there."""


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
    raise (Gone if status in (404, 410) else Refused)(message)


@cache
def _client() -> Client:
    import httpx2

    return httpx2.Client(headers={"User-Agent": "duly"}, timeout=30)


def _wait(reply: Response) -> float:
    """Return how long a service wants to be left alone. GitHub and Google may ask with a 403."""
    headers, status = reply.headers, reply.status_code
    if (seconds := headers.get("Retry-After", "")).isdecimal():
        return float(seconds)
    if wait := next((wait for words, wait in QUOTAS.items() if words in reply.text), 0):
        return wait
    if status == 429 or (status == 403 and re.search("(?i)rate ?limit", reply.text)):
        # GitHub names the moment, and asks for a minute otherwise. A minute suits Reddit too.
        spent = headers.get("X-RateLimit-Remaining") == "0"
        reset = headers.get("X-RateLimit-Reset", "")
        return max(60, int(reset) - time.time()) if spent and reset.isdecimal() else 60
    return 0


def as_text(markup: str, most: int) -> str:
    """Return the first words of some HTML."""
    import nh3

    return " ".join(unescape(nh3.clean(markup.replace("<", " <"), tags=set())).split())[:most]
