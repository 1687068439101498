"""Tells `duly up` when its workers are out of date: new code, new secrets, or a new queue."""

import time
from collections.abc import Callable

from duly.errors import DefinitionError
from duly.operations.deployment import Deployment
from duly.operations.processes.discovery import Discovery, discover

_CODE = ("flows/**/*.py", "workers/**/*.py", ".env")
_JOBS = ("beat/**/*.toml",)
_LOOK_SECONDS = 0.5


class Reloader:
    def __init__(
        self, deployment: Deployment, say: Callable[[str], None], found: Discovery
    ) -> None:
        self._deployment, self._say = deployment, say
        self._queues, self._broken, self._ledger = found.queues, found.broken, found.ledger
        self._loaded = self._seen = self._look()
        self._next_look = 0.0

    def check(self) -> list[str] | None:
        """Return the queues for new workers, if it is time for new workers."""
        if time.monotonic() < self._next_look:
            return None
        self._next_look = time.monotonic() + _LOOK_SECONDS
        before, self._seen = self._seen, self._look()
        if self._seen == self._loaded or self._seen != before:  # a checkout may be halfway
            return None
        new_code, self._loaded = self._seen[0] != self._loaded[0], self._seen
        if not new_code and not self._names_a_queue():
            return None
        queues = self._try_loading()
        if queues is None or (not new_code and set(queues) <= set(self._queues)):
            return None
        self._queues = queues
        return queues

    def _look(self) -> tuple[object, object]:
        return self._deployment.workspace.stamps(*_CODE), self._deployment.workspace.stamps(*_JOBS)

    def _names_a_queue(self) -> bool:
        files = self._deployment.workspace.files("beat", "*.toml")
        return any(path.is_file() and b"queue" in path.read_bytes() for path in files)

    def _try_loading(self) -> list[str] | None:
        """Load the new code elsewhere first: workers that work are not given up for ones that do not."""
        try:
            found = discover(self._deployment)
        except DefinitionError as error:
            self._say(f"not reloading: {error}")
            return None
        if found.ledger != self._ledger:  # its open runs would be left with no worker
            self._say(
                f"not reloading: the ledger would change to {found.ledger}. Start `duly up` again "
                "for that. To bring the runs along, first `duly backup` under the old setting, and "
                "`duly restore` under the new."
            )
            return None
        if new := sorted(found.broken.keys() - self._broken.keys()):
            self._say(f"not reloading: {new[0]} did not load: {found.broken[new[0]]}")
            return None
        self._broken = found.broken
        return found.queues
