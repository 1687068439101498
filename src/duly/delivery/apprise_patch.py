"""Records the responses that Apprise gets, to tell "not sent" from "may have been sent".

Apprise reports a refused connection, a 429 and a reply that never came as the same failure, and
only the first two are safe to retry. It has no hook for this. Its plug-ins call `requests.post`
themselves, with no session to replace, and its results and log records carry neither the response's
headers nor the exception. So importing this module wraps the library calls that they all end
in. Outside `ResponseRecorder.recording`, and in other threads, the wrappers only pass the call on.

A test in tests/delivery/test_channels.py fails once Apprise has a place for such a hook.
"""

import smtplib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from functools import wraps
from typing import Any

import requests
from requests.adapters import HTTPAdapter

from duly.delivery import outcomes
from duly.delivery.extensions import MaybeSent, NotSent


class ResponseRecorder:
    def __init__(self) -> None:
        self._accepted = False
        self._failures: list[NotSent | MaybeSent] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _recorder.set(self)
        try:
            yield
        finally:
            _recorder.reset(token)

    def record(self, failure: NotSent | MaybeSent | None, method: str | None = "POST") -> None:
        """A GET is a look-up before the message, so it has sent nothing, however it ends."""
        if failure is None:
            self._accepted |= method != "GET"
        elif method == "GET" and isinstance(failure, MaybeSent):
            self._failures.append(NotSent(str(failure)))
        else:
            self._failures.append(failure)

    def failure(self, *, complete: bool) -> NotSent | MaybeSent:
        """Explain a failed send. `complete` says that the service uses only HTTP or SMTP."""
        if unknown := [failure for failure in self._failures if isinstance(failure, MaybeSent)]:
            return unknown[0]
        if self._accepted:
            return MaybeSent("it failed after some of it had been accepted")
        if self._failures:
            return self._failures[-1]
        if complete:
            return NotSent("it could not connect or sign in")
        return MaybeSent("Apprise says only that it failed")


_recorder = ContextVar[ResponseRecorder | None]("recorder", default=None)
_send, _sendmail = HTTPAdapter.send, smtplib.SMTP.sendmail


@wraps(_send)
def _recorded_send(
    adapter: HTTPAdapter, request: requests.PreparedRequest, *args: Any, **kwargs: Any
) -> requests.Response:
    if not (recorder := _recorder.get()):
        return _send(adapter, request, *args, **kwargs)
    try:
        began = time.monotonic()
        response = _send(adapter, request, *args, **kwargs)
        response.elapsed = timedelta(seconds=time.monotonic() - began)
        _ = response.content  # a connection can break within the body too
    except Exception as error:
        recorder.record(outcomes.of_http_error(error), request.method)
        raise
    if not response.is_redirect:
        recorder.record(outcomes.of_response(response) or _slack_error(response), request.method)
    elif response.status_code not in outcomes.MOVED:
        recorder.record(None, request.method)  # it has arrived, even if the next request fails
    if response.status_code == 429:  # some plug-ins would sleep on it, and hold a worker
        raise requests.RequestException
    return response


@wraps(_sendmail)
def _recorded_sendmail(*args: Any, **kwargs: Any) -> dict[str, tuple[int, bytes]]:
    if not (recorder := _recorder.get()):
        return _sendmail(*args, **kwargs)
    try:
        refused = _sendmail(*args, **kwargs)
    except Exception as error:
        recorder.record(outcomes.of_smtp_error(error))
        raise
    recorder.record(None)
    return refused


def _recorded_preamble(method: Callable[..., object]) -> Callable[..., object]:
    """Wrap a step that comes before the mail, and so has sent nothing, however it fails."""

    @wraps(method)
    def recorded(*args: object, **kwargs: object) -> object:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            if recorder := _recorder.get():
                given = [
                    x for x in (*args[2:], *kwargs.values()) if isinstance(x, str)
                ]  # a password
                if isinstance(failure := outcomes.of_smtp_error(error, given), NotSent):
                    recorder.record(failure)
            raise

    return recorded


for _name in ("__init__", "starttls", "login"):  # the first connects, and reads the greeting
    setattr(smtplib.SMTP, _name, _recorded_preamble(getattr(smtplib.SMTP, _name)))
HTTPAdapter.send = _recorded_send  # type: ignore[method-assign, assignment]
smtplib.SMTP.sendmail = _recorded_sendmail  # type: ignore[method-assign]


def _slack_error(response: requests.Response) -> NotSent | MaybeSent | None:
    """Slack's API refuses with 200 and `ok: false`. Two of its errors allow for partial success."""
    with suppress(ValueError, AttributeError):
        if (body := response.json()).get("ok") is False:
            why = f"it answered {str(error := body.get('error'))[:80]}"
            if error in ("internal_error", "fatal_error"):
                return MaybeSent(why)
            return NotSent(why, final=error not in ("ratelimited", "service_unavailable"))
    return None
