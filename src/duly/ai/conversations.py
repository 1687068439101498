"""One run of an agent, as checkpoints of its step.

An attempt starts the agent's loop from its beginning, and the ledger answers the calls that have
finished. The checkpoints' keys are stored data:

    model N            the Nth reply
    tool N.I           the result of the Ith tool call in that reply; an effect, if the tool may act
    approval N.I       a person's answer about that call

A step that runs the user's own agents numbers them. `agent K` says what the Kth was asked, and
stands in front of that one's keys.
"""

import asyncio
import hashlib
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, is_dataclass
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from duly.errors import Final
from duly.ledger import values
from duly.secrets import references, storable
from duly.worker.attempt import Attempt, EndAttempt
from duly.worker.context import current_attempt, current_run

Body = Callable[[], Awaitable[Any]]  # it gives plain JSON
Safety = Literal["harmless", "idempotent", "acts"]
NOT_RUN = "This call has no result: a person chose not to run it, or the run is only a sample."


class AgentChanged(Final):
    """An agent was asked something else than in an earlier attempt, whose tools have acted."""


class Recording(NamedTuple):
    conversation: "Conversation"
    key: str


recording: ContextVar[Recording | None] = ContextVar("duly_recording", default=None)
"""The model call or tool call that the running code is a part of."""


class Decision(NamedTuple):
    approved: bool
    note: str | None = None
    edit: Any = None


@dataclass
class Conversation:
    prefix: str = ""
    turn: int = 0  # how many replies it has had
    model: str = ""  # that gave the latest of them
    metered: int = 0  # the latest turn whose cost has been counted
    _counts: Counter[str] = field(default_factory=Counter)
    _marked: bool = False

    async def reply(self, send: Body) -> Any:
        """A call that fails is not a turn, so a replay need not know how many failed."""

        async def record() -> str:
            response = await send()
            return to_json({"model": self.model, "response": response}).decode()

        answer = from_json(await self._checkpoint(f"{self.prefix}model {self.turn + 1}", record))
        self.turn, self.model = self.turn + 1, answer["model"]
        return answer["response"]

    def answered_by(self, model: str) -> None:
        """Note that the turn under way has its reply, and that its cost is counted."""
        self.model, self.metered = model, self.turn + 1

    async def operation(self, name: str, body: Body) -> Any:
        """Record anything else that is safe to repeat after a crash."""
        with self._next_key(name) as key:
            return await self._checkpoint(key, body)

    async def tool(self, index: int, label: str, safety: Safety, body: Body) -> Any:
        """Return what `body` gave, or None if the call was not made."""
        run, attempt = current_run(), current_attempt()

        async def use() -> Any:
            attempt.log.add("info", label)
            return await body()

        if safety == "harmless":
            return await self.operation(f"tool {self.turn}.{index}", use)
        await self._mark()
        with self._next_key(f"tool {self.turn}.{index}") as key:
            # The label is part of the effect's key. It is stored, since what is redacted from it can
            # change between attempts. A step whose input is made anew has a new conversation, and so
            # needs new keys.
            label = await self.constant(f"{key} call", label)
            effect = f"{label}, {key} of {run.key}/{attempt.claim.input_generation}"
            with self._inside(key):
                return await run.aonce(effect, use, returns=object, idempotent=safety != "acts")

    async def approval(self, index: int, question: str, draft: Any, schema: Any) -> Decision:
        """Return a person's answer. Until there is one, the step waits in the inbox."""
        await self._mark()
        with self._next_key(f"approval {self.turn}.{index}") as key:
            return await asyncio.to_thread(_decision, key, question, draft, schema)

    async def constant(self, key: str, value: Any) -> Any:
        """Return the value that the first attempt gave for this key."""

        async def given() -> Any:
            return value

        return await current_run().acheckpoint(key, given, returns=object)

    async def _mark(self) -> None:
        if self.prefix and not self._marked:
            self._marked = await self.constant(f"{self.prefix}acted", True)

    async def _checkpoint(self, key: str, body: Body) -> Any:
        with self._inside(key):
            return await current_run().acheckpoint(key, body, returns=object)

    @contextmanager
    def _next_key(self, name: str) -> Iterator[str]:
        """Number the calls that have one name. One that fails gives its number back."""
        number = self._counts[name] = self._counts[name] + 1
        try:
            yield self.prefix + name + f" #{number}" * (number > 1)
        except Exception:
            self._counts[name] -= self._counts[name] == number
            raise

    @contextmanager
    def _inside(self, key: str) -> Iterator[None]:
        token = recording.set(Recording(self, key))
        try:
            yield
        finally:
            recording.reset(token)


def _decision(key: str, question: str, draft: Any, schema: Any) -> Decision:
    attempt = current_attempt()
    client, claim, ledger = attempt.context.client, attempt.claim, attempt.context.ledger
    if text := client.read_checkpoint(claim, key):
        answer = from_json(text)
        edit = ledger.values.read(claim.run, answer.get("edit"))
        return Decision(answer["approved"], answer.get("note"), edit)
    if (run := ledger.runs.get(claim.run)).get("sample") or run.get("shadow"):
        return Decision(False, "This run is only a sample or a trial.")
    fields: values.Fields = {}
    name = f"{claim.address}:{claim.attempt}:draft"
    value = values.pack(references.conceal(to_json(draft)), name, fields, "The tool's arguments")
    asked = storable(question, 1000), value, to_json(schema).decode()
    raise EndAttempt(fields, **client.approval_request(claim, key, *asked))


class _Agents:
    """The agents that a step, or one tool call in it, has run in all its attempts."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._count = prefix, 0
        self._unclaimed: dict[int, list[str]] = {}  # number -> its agent's name, and a digest
        while text := _read(f"{prefix}agent {self._count + 1}"):
            self._count += 1
            self._unclaimed[self._count] = from_json(text)

    def claim(self, name: str, digest: str) -> Conversation:
        """Go by what was asked and not by order, which agents that run side by side do not keep."""
        number = next((n for n, x in self._unclaimed.items() if x == [name, digest]), None)
        if number:
            del self._unclaimed[number]
            return Conversation(f"{self._prefix}agent {number} ")
        earlier = (n for n, (other, _) in self._unclaimed.items() if other == name)
        if any(_read(f"{self._prefix}agent {n} acted") for n in earlier):
            raise AgentChanged(
                f"The agent {name!r} has another prompt, history or deps than in an earlier attempt "
                "of this step, in which it called tools. Make whatever varies, such as the time, "
                "inside current_run().checkpoint(). `duly retry --from` starts the step anew."
            )
        self._count += 1
        attempt, key = current_attempt(), f"{self._prefix}agent {self._count}"
        attempt.context.client.checkpoint(attempt.claim, key, to_json([name, digest]))
        return Conversation(f"{key} ")


@dataclass
class _Running:
    lock: threading.Lock = field(default_factory=threading.Lock)
    agents: dict[str, _Agents] = field(default_factory=dict)  # by their prefixes
    conversations: dict[str, Conversation] = field(default_factory=dict)  # by pydantic-ai's run ids


_running = WeakKeyDictionary[Attempt, _Running]()


async def conversation_of(run_id: str, name: str, asked: Callable[[], object]) -> Conversation:
    """Return the conversation of an agent's run: the recorded one, if it was asked the same before."""
    running = _running.setdefault(current_attempt(), _Running())
    prefix = f"{outer.key} " if (outer := recording.get()) else ""

    def claim(digest: str) -> None:
        with running.lock:
            if prefix not in running.agents:
                running.agents[prefix] = _Agents(prefix)
            if run_id not in running.conversations:
                running.conversations[run_id] = running.agents[prefix].claim(name, digest)

    if run_id not in running.conversations:
        text = _outline(asked()).encode(errors="replace")
        await asyncio.to_thread(claim, hashlib.sha256(text).hexdigest()[:32])
    return running.conversations[run_id]


def _outline(value: object, within: tuple[int, ...] = ()) -> str:
    """Describe plain data the same way in every process, and anything else by its type alone."""
    if id(value) in within:
        return "..."
    within = (*within, id(value))
    if isinstance(value, BaseModel):
        value = dict(value)
    elif is_dataclass(value):
        value = {x: getattr(value, x, None) for x in value.__dataclass_fields__}
    if isinstance(value, Mapping | set | frozenset):
        members = value.items() if isinstance(value, Mapping) else value
        return f"[{','.join(sorted(_outline(member, within) for member in members))}]"
    if isinstance(value, list | tuple):
        return f"({','.join(_outline(member, within) for member in value)})"
    if isinstance(value, str | bytes):
        return repr(value)
    if isinstance(value, Iterator):  # looking at it would use it up
        return "iterator"
    return to_json(value, fallback=lambda other: type(other).__name__).decode()


def _read(key: str) -> bytes | None:
    attempt = current_attempt()
    return attempt.context.client.read_checkpoint(attempt.claim, key)
