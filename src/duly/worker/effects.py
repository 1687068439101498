"""Calls inside a step whose results the ledger stores: `checkpoint()` and `once()`.

The logic of each is a generator, `plan`, so that sync and async steps can share it. It yields each
of the user's functions for its caller to call or await, and last of all the result, in a 1-tuple.
"""

import socket
import typing
import uuid
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Generic, NoReturn, TypeVar

from duly import limits
from duly.errors import InvalidValue
from duly.graph.contracts import Contract
from duly.ledger.records import run_in
from duly.secrets import redact, references
from duly.worker import send_counter
from duly.worker.attempt import Attempt, EndAttempt

T = TypeVar("T")
Plan = Generator[Callable[[], Any] | tuple[Any], Any, None]
NOTHING_SENT = (ConnectionRefusedError, socket.gaierror)
_KEY_LENGTH = 10_000
_UNRECORDED = "unrecorded"  # in place of a result; it is not JSON


class _Unrecorded:
    """Replaces a result that could not be stored. Code that ignores it goes on; any use fails."""

    def __init__(self, key: str) -> None:
        self._key = key

    def _refuse(self, *_: object) -> NoReturn:
        raise InvalidValue(
            f"The effect {redact(self._key)} was sent earlier, but its result could not be stored. "
            "Have its function return plain data, or name its type with `returns=`."
        )

    __getattr__ = __getitem__ = __iter__ = __bool__ = __eq__ = __str__ = __len__ = _refuse


@lru_cache(maxsize=256)
def _contract(returns: object) -> Contract:
    def result() -> None: ...

    result.__annotations__ = {} if returns is None else {"return": returns}
    return Contract("the function (see `returns=`)", result)


@dataclass
class RecordedCall(Generic[T]):
    attempt: Attempt
    key: str
    fn: Callable[[], Any]
    returns: Any  # the type of the result

    def __post_init__(self) -> None:
        if len(self.key) > _KEY_LENGTH or self.key != self.key.encode(errors="ignore").decode():
            raise InvalidValue(
                f"{self.key[:40]!a} cannot be a key. Use valid Unicode of up to {_KEY_LENGTH:,} "
                "characters, such as a digest."
            )

    def plan(self) -> Plan:
        raise NotImplementedError

    @property
    def contract(self) -> Contract:
        if self.returns is None:
            function = self.fn.func if isinstance(self.fn, partial) else self.fn
            with suppress(NameError, TypeError):
                self.returns = typing.get_type_hints(function).get("return")
        return _contract(self.returns)

    def load(self, text: bytes) -> tuple[Any]:
        """The first attempt reads its value back from JSON too, so it gets what later ones will."""
        return (None if text == b"null" else self.contract.load_one("return", text),)


class Checkpoint(RecordedCall[T]):
    def plan(self) -> Plan:
        client, claim = self.attempt.context.client, self.attempt.claim
        text = client.read_checkpoint(claim, self.key)
        if text is None:
            text = self.contract.dump_output((yield self.fn))
            client.checkpoint(claim, self.key, self.attempt.as_stored(text))
        yield self.load(text)


@dataclass
class Effect(RecordedCall[T]):
    lookup: Callable[[], Any] | None
    idempotent: bool
    not_sent: tuple[type[BaseException], ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._token = uuid.uuid4().hex
        send_counter.count_sends()

    def plan(self) -> Plan:
        if self.attempt.on_exclusive:
            self.attempt.on_exclusive()
        reply = self._transition("intend", resend=self.idempotent)
        if reply["outcome"] == "unknown" and self.lookup:
            found = yield self.lookup
            reply = (
                self._transition("intend", resend=True) if found is None else self._record(found)
            )
        if reply["outcome"] == "held":
            reason = "held since a restore, until that is approved in the inbox"
            raise EndAttempt(outcome="snooze", reason=reason, delay=250, awaits=self.key)
        if reply["outcome"] == "sending":
            reason = f"waiting while another step sends {redact(self.key)}"
            raise EndAttempt(outcome="snooze", reason=reason, delay=250, awaits=self.key)
        if reply["outcome"] == "unknown":
            reason = f"the effect {redact(self.key)} may or may not have been sent"
            raise EndAttempt(outcome="unknown_effect", reason=reason, effect=self.key)
        if reply["outcome"] == "go":
            sends = self.attempt.sends
            try:
                result = yield self.fn
            except BaseException as error:
                if self._proves_unsent(error, sent_nothing=self.attempt.sends == sends):
                    self._transition("unsent")
                raise
            if (reply := self._record(result))["result"] == _UNRECORDED:
                yield (result,)
        elif reply["entry"] != self.attempt.claim.entry:
            run = run_in(reply["entry"])
            self.attempt.log.add("info", f"{self.key} was not sent again: run {run} has sent it")
        if reply["result"] == _UNRECORDED:
            yield (_Unrecorded(self.key),)
        yield self.load(references.reveal(reply["result"].encode()))

    def _record(self, result: object) -> Any:
        try:
            text = self.contract.dump_output(result)
            limits.VALUE_BYTES.check(len(text), "The result")
        except InvalidValue as error:
            # It was sent all the same, and that matters more than what it returned.
            self.attempt.log.add(
                "warning", f"{self.key} is recorded as sent, with no result. {error}"
            )
            return self._transition("done", result=_UNRECORDED)
        return self._transition("done", result=self.attempt.as_stored(text).decode())

    def _transition(self, action: str, **more: object) -> Any:
        client = self.attempt.context.client
        return client.effect(
            self.attempt.claim,
            self.key,
            self._token,
            action,
            stopping=self.attempt.is_stopping,
            **more,
        )

    def _proves_unsent(self, error: BaseException, *, sent_nothing: bool) -> bool:
        """A failed connection is proof only if the call had sent nothing before it."""
        causes = [error]
        while len(causes) < 10:  # HTTP clients wrap a refused connection in errors of their own
            wrapped = error.args[0] if error.args else getattr(error, "reason", None)
            if not isinstance(cause := error.__cause__ or wrapped, BaseException):
                break
            causes.append(error := cause)
        if not sent_nothing and any(isinstance(cause, NOTHING_SENT) for cause in causes):
            return False
        return any(isinstance(cause, self.not_sent) for cause in causes)
