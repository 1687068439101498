"""Claims and commits for an executor that runs many steps at once, on a loop or in threads.

One thread commits and claims, and another waits for the ledger's wake-ups.
"""

import queue
import threading
from abc import ABC, abstractmethod
from typing import Generic, Protocol, TypeVar

from duly.ledger.work import Commit
from duly.worker.attempt import Attempt
from duly.worker.registration import Registration

_BATCH, _UPDATE_SECONDS = 250, 0.2


class _HasAttempt(Protocol):
    attempt: Attempt


Step = TypeVar("Step", bound=_HasAttempt)


class MultiExecutor(ABC, Generic[Step]):
    def __init__(self, registration: Registration) -> None:
        self._registration, self._context = registration, registration.context
        self._steps: set[Step] = set()  # claimed, and not yet committed
        # A step that has ended, or None to wake the thread that commits and claims.
        self._ended: queue.SimpleQueue[tuple[Step, Commit] | None] = queue.SimpleQueue()
        self._wants_work = threading.Event()
        self._started = threading.Event()  # set once the last claimed steps have been started
        self._started.set()
        self._draining = self._has_unsent = False

    @abstractmethod
    def _room(self) -> int:
        """Return how many more steps it can run."""

    @abstractmethod
    def _begin(self, attempts: list[Attempt]) -> None:
        """Add steps to `_steps` and start them. Each must end up in `_ended`."""

    @abstractmethod
    def _cancel(self, step: Step) -> None: ...

    @abstractmethod
    def _is_worn_out(self) -> bool:
        """Whether its process should be replaced. It is asked when no step is running."""

    def drain(self) -> None:
        self._draining = True
        self._ended.put(None)

    def _wait_for_wakeups(self) -> None:
        while self._wants_work.wait() and not self._draining:
            self._context.client.await_wakeup()
            self._wants_work.clear()
            self._ended.put(None)
        threading.Event().wait()  # the other thread decides when the executor ends

    def _commit_and_claim(self) -> None:
        """Each round trip sends the ended steps and the others' log lines, and claims new steps."""
        # `more`: whether to ask again at once. `unreadable`: failures of steps with unreadable input.
        client, more, unreadable = self._context.client, True, list[Commit]()
        while self._steps or unreadable or not self._draining:
            messages = self._take_ended(0 if more else _UPDATE_SECONDS if self._steps else None)
            ended = [message for message in messages if message]
            self._has_unsent = bool(ended)
            for step, _ in ended:
                self._steps.remove(step)
            if ended and not self._steps and self._is_worn_out():
                self._draining = True  # the supervisor starts a new process
            updates = [
                *unreadable,
                *filter(None, (step.attempt.take_updates() for step in self._steps)),
            ]
            # A blocked loop starts nothing, and must not go on collecting claims.
            wanted = self._started.is_set() and not self._draining
            capacity = max(0, min(_BATCH, self._room())) if wanted else 0
            if not (ended or updates or self._steps or capacity):
                more = not self._draining and self._started.wait(_UPDATE_SECONDS)
                continue
            self._registration.refresh()
            claims = client.exchange(
                [*updates, *(commit for _, commit in ended)],
                capacity=capacity,
                batchable="all",
                woken=None in messages,
                known_claims=lambda: [step.attempt.claim.entry for step in self._steps],
            )
            self._has_unsent = False
            attempts = [Attempt.of(self._context, claim) for claim in claims]
            unreadable = [x for x in attempts if not isinstance(x, Attempt)]
            if claimed := [x for x in attempts if isinstance(x, Attempt)]:
                self._started.clear()
                self._begin(claimed)
                self._started.wait(_UPDATE_SECONDS)
            self._stop_cancelled(set(client.cancelling))
            more = bool(unreadable) or (bool(claims) and len(claims) == capacity)
            if capacity and not more:
                self._wants_work.set()

    def _take_ended(self, timeout: float | None) -> list[tuple[Step, Commit] | None]:
        messages = []
        try:
            messages.append(self._ended.get(timeout=timeout))
            while len(messages) < _BATCH:
                messages.append(self._ended.get_nowait())
        except queue.Empty:
            pass
        return messages

    def _stop_cancelled(self, runs: set[str]) -> None:
        for step in self._steps if runs else ():
            if step.attempt.claim.is_stopped_by(runs):
                self._cancel(step)
