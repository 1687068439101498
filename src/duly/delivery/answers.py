"""What an HTTP or SMTP exchange proves: sent, refused for certain, or neither.

No reason quotes an exception or a URL, since either may hold the channel's secret.
"""

import logging
import re
import smtplib
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any

import requests
from urllib3 import exceptions as urllib3

from duly.delivery.sender import Refused, Unsure

TIMEOUTS = (10, 30)  # seconds to connect, and to wait for an answer
_MAY_PASS = (408, 425, 429)
_LONG_WAIT = 10  # seconds
# Envoy, Varnish, Heroku.
_PASSED_ON = re.compile(r"upstream|backend (fetch|read)|first byte|herokucdn", re.I)
MOVED = (307, 308)  # unlike other redirects, these say that the request was not acted on


def of_response(response: requests.Response) -> Refused | Unsure | None:
    """A server can fail after it has acted, and a gateway answers 5xx for one that has."""
    status, after = response.status_code, _retry_after(response)
    why = f"it answered {status}"
    if 200 <= status < 300:
        return None
    # 409 is how a receiver says that it has this idempotency key already.
    if status == 409 or not (400 <= status < 500 or status in MOVED or _is_turned_away(response)):
        return Unsure(why, after=after)
    return Refused(why, final=status < 500 and status not in _MAY_PASS and not after, after=after)


def _is_turned_away(response: requests.Response) -> bool:
    """503 says that the request was not handled, but some gateways say it of one they passed on."""
    prompt = response.elapsed.total_seconds() < _LONG_WAIT
    return response.status_code == 503 and prompt and not _PASSED_ON.search(response.text[:10_000])


def of_http_error(error: Exception) -> Refused | Unsure:
    """requests has one ConnectionError for a connection that was never made and one that broke."""
    cause = getattr(error.args[0], "reason", None) if error.args else None
    if isinstance(cause, urllib3.ConnectTimeoutError | urllib3.ProxyError):  # or refused, or no DNS
        return Refused("no connection could be made")
    if cause and cause.args and isinstance(cause.args[0], ssl.SSLCertVerificationError):
        return Refused("its certificate is not trusted")
    if isinstance(error, ValueError):
        return Refused("its URL or a header is not valid", final=True)
    return Unsure(f"no answer came ({type(error).__name__})")


def of_smtp_error(error: Exception) -> Refused | Unsure:
    if isinstance(error, smtplib.SMTPRecipientsRefused):
        code = min(code for code, _ in error.recipients.values())
    elif isinstance(error, smtplib.SMTPResponseException):
        code = error.smtp_code
    else:
        return Unsure("the mail server did not answer")
    return Refused(f"the mail server answered {code}", final=code >= 500)


def request(method: str, url: str, **options: Any) -> requests.Response:
    """Make one request, and raise what a failure to get any answer proves."""
    try:
        with unlogged():
            return requests.request(method, url, timeout=TIMEOUTS, allow_redirects=False, **options)
    except (requests.RequestException, ValueError) as error:
        raise of_http_error(error) from None


@contextmanager
def unlogged() -> Iterator[None]:
    """Apprise and urllib3 log URLs. Threads that a user's steps have left are still heard."""
    sender = threading.get_ident()

    def is_anothers(record: logging.LogRecord) -> bool:
        # Apprise's XMPP client has a thread of its own.
        return record.thread != sender and not record.name.startswith(("apprise", "slixmpp"))

    known = [logging.root, *logging.root.manager.loggerDict.values()]
    with ExitStack() as filters:
        for logger in known:
            if isinstance(logger, logging.Logger):
                logger.addFilter(is_anothers)
                filters.callback(logger.removeFilter, is_anothers)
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
