"""Calls inside a step whose results the ledger keeps: checkpoints and effects.

Each has a plan that serves sync and async steps alike. It yields the user's functions for its
caller to run, and at last the result, in a tuple.
"""

import socket
import typing
import uuid
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Generic, TypeVar

from duly import limits
from duly.errors import InvalidValue
from duly.graph.contracts import Contract
from duly.runtime import traffic
from duly.runtime.attempt import Attempt, Pause
from duly.secrets import redact, references

T = TypeVar("T")
Plan = Generator[Callable[[], Any] | tuple[Any], Any, None]
NOTHING_SENT = (ConnectionRefusedError, socket.gaierror)
_KEY_LENGTH = 10_000
_UNRECORDED = "unrecorded"  # in place of a result; it is not JSON


class _Unrecorded:
    """Stands for a result that could not be stored. Code that ignores it goes on; any use fails."""

    def __init__(self, key: str) -> None:
        self._key = key

    def _refuse(self, *_: object) -> Any:
        raise InvalidValue(
            f"The effect {redact(self._key)} was sent earlier, but its result could not be stored. "
            "Have its function return plain data, or name its type with `returns=`."
        )

    __getattr__ = __getitem__ = __iter__ = __bool__ = __eq__ = __str__ = __len__ = _refuse


@lru_cache(maxsize=256)
def _contract(returns: Any) -> Contract:
    def result() -> None: ...

    result.__annotations__ = {} if returns is None else {"return": returns}
    return Contract("the function (see `returns=`)", result)


@dataclass
class Kept(Generic[T]):
    attempt: Attempt
    key: str
    fn: Callable[[], Any]
    returns: Any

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

    def stored(self, text: bytes) -> tuple[Any]:
        """The first attempt gets its value from JSON too, so that it sees what later ones will."""
        return (None if text == b"null" else self.contract.load_one("return", text),)


class Checkpoint(Kept[T]):
    def plan(self) -> Plan:
        client, claim = self.attempt.context.client, self.attempt.claim
        text = client.recall(claim, self.key)
        if text is None:
            text = self.contract.dump_output((yield self.fn))
            client.checkpoint(claim, self.key, self.attempt.as_stored(text))
        yield self.stored(text)


@dataclass
class Effect(Kept[T]):
    lookup: Callable[[], Any] | None
    idempotent: bool
    not_sent: tuple[type[BaseException], ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._token = uuid.uuid4().hex
        traffic.count_sends()

    def plan(self) -> Plan:
        if self.attempt.on_guarded:
            self.attempt.on_guarded()
        reply = self._tell("intend", resend=self.idempotent)
        if reply["outcome"] == "unknown" and self.lookup:
            found = yield self.lookup
            reply = self._tell("intend", resend=True) if found is None else self._record(found)
        if reply["outcome"] == "held":
            reason = "held since a restore, until that is approved in the inbox"
            raise Pause(outcome="doubt", reason=reason, delay=250, awaits=self.key)
        if reply["outcome"] == "sending":
            reason = f"waiting while another step sends {redact(self.key)}"
            raise Pause(outcome="doubt", reason=reason, delay=250, awaits=self.key)
        if reply["outcome"] == "unknown":
            reason = f"the effect {redact(self.key)} may or may not have been sent"
            raise Pause(outcome="doubt", reason=reason, effect=self.key)
        if reply["outcome"] == "go":
            sends = self.attempt.sends
            try:
                result = yield self.fn
            except BaseException as error:
                if self._proves_unsent(error, silent=self.attempt.sends == sends):
                    self._tell("unsent")
                raise
            if (reply := self._record(result))["result"] == _UNRECORDED:
                yield (result,)
        elif reply["entry"] != self.attempt.claim.entry:
            run = reply["entry"].partition(" ")[2]
            self.attempt.log.add("info", f"{self.key} was not sent again: run {run} has sent it")
        if reply["result"] == _UNRECORDED:
            yield (_Unrecorded(self.key),)
        yield self.stored(references.reveal(reply["result"].encode()))

    def _record(self, result: Any) -> Any:
        try:
            text = self.contract.dump_output(result)
            limits.VALUE_BYTES.check(len(text), "The result")
        except InvalidValue as error:
            # It was sent all the same, and that matters more than what it returned.
            self.attempt.log.add(
                "warning", f"{self.key} is recorded as sent, with no result. {error}"
            )
            return self._tell("done", result=_UNRECORDED)
        return self._tell("done", result=self.attempt.as_stored(text).decode())

    def _tell(self, action: str, **more: Any) -> Any:
        client = self.attempt.context.client
        return client.effect(
            self.attempt.claim,
            self.key,
            self._token,
            action,
            tidying=self.attempt.is_stopping,
            **more,
        )

    def _proves_unsent(self, error: BaseException, *, silent: bool) -> bool:
        """A connection that was never made is proof only if the call was `silent` until then."""
        causes = [error]
        while len(causes) < 10:  # HTTP clients wrap a refused connection in errors of their own
            wrapped = error.args[0] if error.args else getattr(error, "reason", None)
            if not isinstance(cause := error.__cause__ or wrapped, BaseException):
                break
            causes.append(error := cause)
        if not silent and any(isinstance(cause, NOTHING_SENT) for cause in causes):
            return False
        return any(isinstance(cause, self.not_sent) for cause in causes)
