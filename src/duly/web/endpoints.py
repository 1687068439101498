"""The hooks that are open now. Edits to policies/, beat/ and .env count from the next request."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from duly.errors import DulyError
from duly.operations import hooks
from duly.operations.deployment import Deployment

if TYPE_CHECKING:
    from duly.events.auth import Guard
    from duly.jobs.hooks import Wiring

logger = logging.getLogger("duly")

_FILES = ("policies/**/*.toml", "policies/**/*.json", "beat/**/*.toml", ".env")
_LOOK_SECONDS, _SETTLE_SECONDS = 0.5, 0.1
_FAILURES, _FAILURE_SECONDS = 20, 60


@dataclass
class Endpoint:
    wiring: Wiring
    guard: Guard
    _failures: deque[float] = field(default_factory=lambda: deque(maxlen=_FAILURES))

    def refuse(self) -> float:
        """Count a wrong secret. Return for how many seconds there have been too many, if so."""
        now, failures = time.monotonic(), self._failures
        if len(failures) == _FAILURES and (left := failures[0] + _FAILURE_SECONDS - now) > 0:
            return left
        failures.append(now)
        return 0


class Endpoints:
    def __init__(self, deployment: Deployment) -> None:
        self.open: dict[str, Endpoint] = {}
        self.declared: set[str] | None = None  # not known while policies/ cannot be read
        self._deployment, self._said = deployment, set[str]()
        self._stamps, self._next_look = self._look(), 0.0
        self._reading: asyncio.Future[None] | None = None
        self._read()

    async def refresh(self) -> None:
        if (now := time.monotonic()) >= self._next_look and not self._reading:
            self._next_look = now + _LOOK_SECONDS
            if self._look() != self._stamps:
                self._reading = asyncio.ensure_future(asyncio.to_thread(self._settle))
                self._reading.add_done_callback(lambda _: setattr(self, "_reading", None))
        if self._reading:
            await asyncio.shield(self._reading)

    def _look(self) -> object:
        return self._deployment.workspace.stamps(*_FILES)

    def _settle(self) -> None:
        """An editor or a checkout may be halfway through, with a file empty for a moment."""
        for _ in range(10):
            self._stamps, before = self._look(), self._stamps
            if self._stamps == before:
                break
            time.sleep(_SETTLE_SECONDS)
        self._read()

    def _read(self) -> None:
        faults = []
        try:
            self._deployment.workspace.reload_env()
            wirings = hooks.wirings(self._deployment)
            self.declared = set(wirings)
        except DulyError as error:
            faults.append(f"{error} Until that is fixed, the hooks go on as they were.")
            wirings = {name: endpoint.wiring for name, endpoint in self.open.items()}
        endpoints = {name: self._endpoint(wiring, faults) for name, wiring in wirings.items()}
        self.open = {name: endpoint for name, endpoint in endpoints.items() if endpoint}
        for fault in set(faults) - self._said:
            logger.warning("%s", fault)
        self._said = set(faults)

    def _endpoint(self, wiring: Wiring, faults: list[str]) -> Endpoint | None:
        from duly.events.auth import Guard

        guard, before = None, self.open.get(wiring.name)
        try:
            guard = Guard(wiring.hook)
            wiring.check()
        except DulyError as error:
            # Some senders never try again, so a slip in a job's file does not shut its hook.
            if guard and before and wiring.catalogue.faults_naming(wiring.name):
                faults.append(f"The hook {wiring.name} goes on with its jobs as they were: {error}")
                return Endpoint(before.wiring, guard)
            faults.append(f"The hook {wiring.name} is off: {error}")
            return None
        return Endpoint(wiring, guard)
