"""What the runtime needs from the code that a worker has loaded."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from celery.canvas import Signature

from duly.graph import Graph
from duly.graph.contracts import Contract
from duly.ledger import Launch
from duly.policies.gates import Gate
from duly.policies.steps import StepPolicy

if TYPE_CHECKING:
    from duly.runtime.attempt import Attempt

# Steps that the runtime does itself, because they look inside a value and scripts do not.
SPLIT, LISTEN = "duly.each", "duly.wait_for"


class Routine(ABC):
    """The code of one step."""

    name: str
    policy: StepPolicy
    contract: Contract
    is_async: bool
    limits: Sequence[Gate] = ()  # its concurrency and rate, as this code has them
    is_built_in = False  # one of duly's own, whose arguments in the graph no caller may replace
    takes_json = False  # whether plain JSON is what it expects of its input, whatever that was
    sends_out = False  # whether it gets its input with secrets' names in their places

    @abstractmethod
    def load(self, attempt: Attempt) -> tuple[list[Any], dict[str, Any]]:
        """Return the arguments to call with."""

    @abstractmethod
    def call(self, attempt: Attempt, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Run the step. An async one returns its coroutine."""


class Program(Protocol):
    routines: dict[str, Routine]
    queues: list[str]
    home: str  # the host, for the runs that must stay on one

    def packages(self) -> set[str]:
        """Return the top-level packages that define steps."""

    def lanes(self, *, shared: bool) -> list[str]:
        """Return the lanes for an event loop, or for an executor that runs one step at a time."""

    def limits(self) -> dict[str, dict[str, Any]]:
        """Return each step's and flow's limits, in the form of lua/limits.lua."""

    def first_steps(self, flow: str) -> list[str]:
        """Return the steps that get a flow's input."""

    def compile(self, canvas: Signature[Any], attempt: Attempt) -> Graph:
        """Return the graph of a canvas that a step has returned."""

    def launch(self, flow: str, args: list[Any], kwargs: dict[str, Any]) -> Launch:
        """Prepare a child run."""

    def on_process_start(self, name: str) -> None: ...

    def on_process_end(self) -> None: ...

    def on_start(self, attempt: Attempt) -> None: ...

    def on_end(self, attempt: Attempt, outcome: str, result: Any) -> None:
        """Hear how a step's code ended. `result` is what it returned or raised."""
