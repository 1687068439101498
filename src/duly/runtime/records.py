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
from functools import lru_cache
from typing import Any, Generic, TypeVar

from duly import limits
from duly.errors import InvalidValue
from duly.graph.contracts import Contract
from duly.runtime.attempt import Attempt, Pause

T = TypeVar("T")
Plan = Generator[Callable[[], Any] | tuple[Any], Any, None]
NOTHING_SENT = (ConnectionRefusedError, socket.gaierror)


@lru_cache(maxsize=256)
def _contract(returns: Any) -> Contract:
    def result() -> None: ...

    result.__annotations__ = {} if returns is None else {"return": returns}
    return Contract("the function", result)


@dataclass
class Kept(Generic[T]):
    attempt: Attempt
    key: str
    fn: Callable[[], Any]
    returns: Any

    def plan(self) -> Plan:
        raise NotImplementedError

    @property
    def contract(self) -> Contract:
        if self.returns is None:
            with suppress(NameError, TypeError):
                self.returns = typing.get_type_hints(self.fn).get("return")
        return _contract(self.returns)

    def stored(self, text: bytes) -> tuple[Any]:
        """The first attempt gets its value from JSON too, so that it sees what later ones will."""
        return (None if text == b"null" else self.contract.load_one("return", text),)


class Checkpoint(Kept[T]):
    def plan(self) -> Plan:
        desk, claim = self.attempt.shift.desk, self.attempt.claim
        text = desk.recall(claim, self.key)
        if text is None:
            text = self.contract.dump_output((yield self.fn))
            desk.checkpoint(claim, self.key, text)
        yield self.stored(text)


@dataclass
class Effect(Kept[T]):
    lookup: Callable[[], Any] | None
    idempotent: bool
    not_sent: tuple[type[BaseException], ...]

    def __post_init__(self) -> None:
        self._token = uuid.uuid4().hex

    def plan(self) -> Plan:
        if self.attempt.on_guarded:
            self.attempt.on_guarded()
        reply = self._tell("intend", resend=self.idempotent)
        if reply["outcome"] == "unknown" and self.lookup:
            found = yield self.lookup
            reply = self._tell("intend", resend=True) if found is None else self._record(found)
        if reply["outcome"] == "held":
            reason = "held since a restore, until that is approved in the inbox"
            raise Pause(outcome="doubt", reason=reason, delay=5000)
        if reply["outcome"] == "sending":
            reason = f"waiting while another step sends {self.key}"
            raise Pause(outcome="doubt", reason=reason, delay=1000)
        if reply["outcome"] == "unknown":
            reason = f"the effect {self.key} may or may not have been sent"
            raise Pause(outcome="doubt", reason=reason, effect=self.key)
        if reply["outcome"] == "go":
            try:
                result = yield self.fn
            except BaseException as error:
                if self._proves_unsent(error):
                    self._tell("unsent")
                raise
            reply = self._record(result)
        elif reply["entry"] != self.attempt.claim.entry:
            run = reply["entry"].partition(" ")[2]
            self.attempt.log.add("info", f"{self.key} was not sent again: run {run} has sent it")
        yield self.stored(reply["result"].encode())

    def _record(self, result: Any) -> Any:
        try:
            text = self.contract.dump_output(result)
            limits.VALUE_BYTES.check(len(text), "The result")
        except InvalidValue as error:
            # It was sent all the same, and that matters more than what it returned.
            self.attempt.log.add("warning", f"{self.key} is recorded as sent, with None. {error}")
            text = b"null"
        return self._tell("done", result=text.decode())

    def _tell(self, action: str, **more: Any) -> Any:
        desk = self.attempt.shift.desk
        return desk.effect(self.attempt.claim, self.key, self._token, action, **more)

    def _proves_unsent(self, error: BaseException | None) -> bool:
        """HTTP clients wrap a refused connection in errors of their own, so look through them."""
        for _ in range(10):
            if error is None or isinstance(error, self.not_sent):
                break
            wrapped = error.args[0] if error.args else getattr(error, "reason", None)
            error = error.__cause__ or (wrapped if isinstance(wrapped, BaseException) else None)
        return isinstance(error, self.not_sent)
