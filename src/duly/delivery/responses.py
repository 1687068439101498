"""Watches the wire while Apprise sends.

Apprise answers True or False, and False stands alike for a refused connection, a 429 and a reply
that never came. Only the first two are safe to try again, and its plugins have no hook that tells.
So for the length of a send, the two calls that they all end in are wrapped. A worker's process runs
no other step meanwhile, and the wrappers pass any other thread's call straight on.
"""

import smtplib
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any
from unittest.mock import patch

import requests
from requests.adapters import HTTPAdapter

from duly.delivery import answers
from duly.delivery.sender import Refused, Unsure


class ResponseRecorder:
    def __init__(self) -> None:
        self._accepted = 0
        self._failures: list[Refused | Unsure] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        send, sendmail = HTTPAdapter.send, smtplib.SMTP.sendmail
        sender = threading.get_ident()

        def http(adapter: HTTPAdapter, request: Any, *args: Any, **options: Any) -> Any:
            if threading.get_ident() != sender:
                return send(adapter, request, *args, **options)
            try:
                began = time.monotonic()
                response = send(adapter, request, *args, **options)
                response.elapsed = timedelta(seconds=time.monotonic() - began)
                _ = response.content  # a connection can break within the body too
            except Exception as error:
                self._saw(answers.of_http_error(error), request.method)
                raise
            if response.is_redirect:
                # Whatever fails next, this has arrived.
                if response.status_code not in answers.MOVED:
                    self._saw(None, request.method)
            else:
                self._saw(answers.of_response(response) or _in_the_body(response), request.method)
            if response.status_code == 429:  # some plugins would sleep on it, and hold a worker
                raise requests.RequestException
            return response

        def mail(*args: Any, **options: Any) -> Any:
            if threading.get_ident() != sender:
                return sendmail(*args, **options)
            try:
                refused = sendmail(*args, **options)
            except Exception as error:
                self._saw(answers.of_smtp_error(error))
                raise
            self._saw(None)
            return refused

        with (
            patch.object(HTTPAdapter, "send", http),
            patch.object(smtplib.SMTP, "sendmail", mail),
            answers.unlogged(),
        ):
            yield

    def outcome(self, *, saw_all: bool) -> Refused | Unsure:
        """Explain a failure. `saw_all`: the service speaks nothing but HTTP or SMTP."""
        if doubts := [failure for failure in self._failures if isinstance(failure, Unsure)]:
            return doubts[0]
        if self._accepted:
            return Unsure("it failed after some of it had been accepted")
        if self._failures:
            return self._failures[-1]
        if saw_all:
            return Refused("it could not connect or sign in")
        return Unsure("Apprise says only that it failed")

    def _saw(self, failure: Refused | Unsure | None, method: str = "POST") -> None:
        if failure is None:
            self._accepted += method != "GET"
        else:
            harmless = method == "GET" and isinstance(failure, Unsure)
            self._failures.append(Refused(str(failure)) if harmless else failure)


def _in_the_body(response: requests.Response) -> Refused | Unsure | None:
    """Slack's API refuses with 200 and `ok: false`. Two of its errors allow for partial success."""
    with suppress(ValueError, AttributeError):
        if (body := response.json()).get("ok") is False:
            why = f"it answered {str(error := body.get('error'))[:80]}"
            if error in ("internal_error", "fatal_error"):
                return Unsure(why)
            return Refused(why, final=error not in ("ratelimited", "service_unavailable"))
    return None
