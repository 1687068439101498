"""The hooks that are open now. Edits to policies/, beat/ and .env count from the next request."""

import asyncio
import logging
import time
from collections import deque
from dataclasses import dataclass, field

from duly.config.watcher import DOTENV, JOBS, POLICIES, Watcher
from duly.config.workspace import LAST_GOOD
from duly.errors import DulyError
from duly.hooks import overview
from duly.hooks.auth import Authenticator
from duly.hooks.router import Router
from duly.operations.deployment import Deployment

logger = logging.getLogger("duly")

_FILES = (POLICIES, "policies/**/*.json", JOBS, DOTENV, LAST_GOOD)
_POLL_SECONDS = 0.5
_FAILURES, _FAILURE_SECONDS = 20, 60


@dataclass
class Endpoint:
    router: Router
    auth: Authenticator
    _failures: deque[float] = field(default_factory=lambda: deque(maxlen=_FAILURES))

    def count_failure(self) -> float:
        """Count a wrong secret. If there have been too many, return the seconds to wait.

        The count is kept in this process, and not by the ledger's rate limits, so that a request
        without the secret never costs a write to the ledger.
        """
        now, failures = time.monotonic(), self._failures
        if len(failures) == _FAILURES and (left := failures[0] + _FAILURE_SECONDS - now) > 0:
            return left
        failures.append(now)
        return 0


class Endpoints:
    def __init__(self, deployment: Deployment) -> None:
        self.open: dict[str, Endpoint] = {}
        self.declared: set[str] | None = None  # not known while policies/ cannot be read
        self._deployment, self._logged = deployment, set[str]()
        self._watcher = Watcher(deployment.workspace, *_FILES, interval=_POLL_SECONDS)
        self._reading: asyncio.Future[None] | None = None
        self._read()

    async def refresh(self) -> None:
        if not self._reading and self._watcher.is_stale():
            self._reading = asyncio.ensure_future(asyncio.to_thread(self._read))
            self._reading.add_done_callback(lambda _: setattr(self, "_reading", None))
        if self._reading:
            await asyncio.shield(self._reading)

    def _read(self) -> None:
        self._watcher.accept()
        faults = []
        try:
            self._deployment.workspace.reload_env()
            routers = overview.routers(self._deployment)
            self.declared = set(routers)
        except DulyError as error:
            faults.append(f"{error} Until that is fixed, the hooks go on as they were.")
            routers = {name: endpoint.router for name, endpoint in self.open.items()}
        endpoints = {name: self._endpoint(router, faults) for name, router in routers.items()}
        self.open = {name: endpoint for name, endpoint in endpoints.items() if endpoint}
        for fault in set(faults) - self._logged:
            logger.warning("%s", fault)
        self._logged = set(faults)

    def _endpoint(self, router: Router, faults: list[str]) -> Endpoint | None:
        auth, before = None, self.open.get(router.name)
        try:
            auth = Authenticator(router.hook)
            router.check()
        except DulyError as error:
            # Some senders never try again, so a mistake in a job's file does not shut its hook.
            if auth and before and router.registry.faults_with("on", router.name):
                faults.append(f"The hook {router.name} goes on with its jobs as they were: {error}")
                return Endpoint(before.router, auth)
            faults.append(f"The hook {router.name} is off: {error}")
            return None
        return Endpoint(router, auth)
