"""Classifies the result of an HTTP or SMTP exchange: None if it was sent, NotSent or MaybeSent.

No reason quotes an exception or a URL, since either may hold the channel's secret. What a service
says is quoted, less any credential of the request that it repeats.
"""

import logging
import re
import smtplib
import ssl
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
from urllib3 import exceptions as urllib3

from duly.delivery.extensions import MaybeSent, NotSent
from duly.operations.formatting import one_line
from duly.secrets import redact

TIMEOUTS = (10, 30)  # seconds to connect, and to wait for an answer
_TEMPORARY = (408, 425, 429)
_LONG_WAIT = 10  # seconds
# How Envoy, Varnish and Heroku say that the server behind them got the request.
_FORWARDED = re.compile(r"upstream|backend (fetch|read)|first byte|herokucdn", re.I)
_MAX_QUOTE, _MIN_SECRET = 200, 8  # characters
_EXPLAINS = re.compile(r"^(err|message|msg|description|detail|reason|title)", re.I)
_SECRET_FIELD = re.compile(r'(?:token|key|secret|password|pass)"?\s*[:=]\s*"?([^"&\s]+)', re.I)
MOVED = (307, 308)  # unlike other redirects, these say that the request was not acted on


def of_response(response: requests.Response) -> NotSent | MaybeSent | None:
    """A server can fail after it has acted, and a gateway answers 5xx for one that has."""
    status, after = response.status_code, _retry_after(response)
    if 200 <= status < 300:
        return None
    why = f"it answered {status}{quoted(_explanation(response), _credentials(response.request))}"
    # 409 is how a receiver says that it has this idempotency key already.
    if status == 409 or not (400 <= status < 500 or status in MOVED or _is_unhandled_503(response)):
        return MaybeSent(why, retry_after=after)
    return NotSent(
        why, final=status < 500 and status not in _TEMPORARY and not after, retry_after=after
    )


def quoted(said: str, credentials: Iterable[str]) -> str:
    """Return a service's own words, as the end of a reason."""
    for secret in sorted(filter(None, credentials), key=len, reverse=True):
        said = said.replace(secret, "...")
    said = one_line(redact(said), _MAX_QUOTE)
    return f": {said}" if said else ""


def _explanation(response: requests.Response) -> str:
    """Services give it as plain text, as a page's title, or under one of a few names in JSON."""
    try:
        return ", ".join(dict.fromkeys(_texts(response.json())))
    except (ValueError, RecursionError):
        text = response.text[:10_000]
    if not text.lstrip().startswith("<"):
        return text
    found = re.search(r"<(title|message)>([^<]*)", text, re.I)
    return found[2] if found else ""


def _texts(body: object) -> Iterator[str]:
    if isinstance(body, str):
        yield body
    elif isinstance(body, list):
        yield from (text for item in body[:3] for text in _texts(item))
    elif isinstance(body, dict):
        yield from _texts([value for name, value in body.items() if _EXPLAINS.search(name)])


def _credentials(request: requests.PreparedRequest) -> Iterator[str]:
    """Yield what may be a secret in a request: its URL's parts, its headers, and fields named so."""
    url = urlsplit(request.url or "")
    for text in (f"{url.path}?{url.query}", *map(str, request.headers.values())):
        pieces = re.split(r"[/?&=\s]", text)
        yield from (x for piece in pieces for x in (piece, unquote(piece)) if len(x) >= _MIN_SECRET)
    if isinstance(body := request.body, bytes):
        body = body.decode(errors="replace")
    yield from map(unquote, _SECRET_FIELD.findall(body) if isinstance(body, str) else ())


def _is_unhandled_503(response: requests.Response) -> bool:
    """503 says that the request was not handled, but some gateways say it of one they passed on."""
    quick = response.elapsed.total_seconds() < _LONG_WAIT
    return response.status_code == 503 and quick and not _FORWARDED.search(response.text[:10_000])


def of_http_error(error: Exception) -> NotSent | MaybeSent:
    """requests has one ConnectionError for a connection that was never made and one that broke."""
    cause = getattr(error.args[0], "reason", None) if error.args else None
    if isinstance(cause, urllib3.ConnectTimeoutError | urllib3.ProxyError):  # or refused, or no DNS
        return NotSent("no connection could be made")
    if cause and cause.args and isinstance(cause.args[0], ssl.SSLCertVerificationError):
        return NotSent("its certificate is not trusted")
    if isinstance(error, ValueError):
        return NotSent("its URL or a header is not valid", final=True)
    return MaybeSent(f"no answer came ({type(error).__name__})")


def of_smtp_error(error: Exception, credentials: Iterable[str] = ()) -> NotSent | MaybeSent:
    if isinstance(error, smtplib.SMTPRecipientsRefused):
        code, said = min(error.recipients.values())
    elif isinstance(error, smtplib.SMTPResponseException):
        code, said = error.smtp_code, error.smtp_error  # type: ignore[assignment]
    elif isinstance(error, smtplib.SMTPNotSupportedError):
        return NotSent(f"the mail server cannot be used so{quoted(str(error), ())}", final=True)
    elif isinstance(error, ssl.SSLCertVerificationError):
        return NotSent("its certificate is not trusted")
    else:
        return MaybeSent("the mail server did not answer")
    words = said.decode(errors="replace") if isinstance(said, bytes) else said
    return NotSent(
        f"the mail server answered {code}{quoted(words, credentials)}", final=code >= 500
    )


def request(method: str, url: str, **options: Any) -> requests.Response:
    """Make one request. Raise NotSent or MaybeSent if no response comes."""
    try:
        with no_library_logs():
            return requests.request(method, url, timeout=TIMEOUTS, allow_redirects=False, **options)
    except (requests.RequestException, ValueError) as error:
        raise of_http_error(error) from None


@contextmanager
def no_library_logs() -> Iterator[None]:
    """Drop what this thread logs meanwhile: Apprise and its clients log URLs and credentials.

    Apprise's `quiet_logs` is not enough, as it leaves out urllib3, oauthlib and the XMPP thread.
    A filter goes on every logger, because a logger's filters do not see its children's records.
    """
    sender = threading.get_ident()

    def keep(record: logging.LogRecord) -> bool:
        # Apprise's XMPP client logs from a thread of its own.
        return record.thread != sender and not record.name.startswith(("apprise", "slixmpp"))

    known = [logging.root, *logging.root.manager.loggerDict.values()]
    with ExitStack() as filters:
        for logger in known:
            if isinstance(logger, logging.Logger):
                logger.addFilter(keep)
                filters.callback(logger.removeFilter, keep)
        yield


def _retry_after(response: requests.Response) -> float:
    headers = response.headers
    if (text := headers.get("Retry-After", "").strip()).replace(".", "", 1).isdecimal():
        return float(text)
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(text).timestamp() - time.time())
    with suppress(ValueError, LookupError):
        if response.status_code in (403, 429) and headers["X-RateLimit-Remaining"] == "0":
            return max(1, float(headers["X-RateLimit-Reset"]) - time.time())
    with suppress(ValueError, LookupError, TypeError):  # Telegram's
        return float(response.json()["parameters"]["retry_after"])
    return 0
