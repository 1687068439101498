"""Tells `duly up` when its workers are out of date: new code, new secrets, or a new queue."""

from duly.config.watcher import CODE, JOBS, Watcher
from duly.config.workspace import LAST_GOOD
from duly.errors import DefinitionError
from duly.local.preflight import Preflight, preflight
from duly.local.processes import Say
from duly.operations.deployment import Deployment

_POLL_SECONDS = 0.5


class Reloader:
    def __init__(self, deployment: Deployment, say: Say, running: Preflight) -> None:
        """`running` describes the code that the workers have now."""
        self._deployment, self._say, self._running = deployment, say, running
        self._code = Watcher(deployment.workspace, *CODE, interval=_POLL_SECONDS)
        self._jobs = Watcher(deployment.workspace, JOBS, LAST_GOOD, interval=_POLL_SECONDS)
        self._code.accept()
        self._jobs.accept()

    def check(self) -> list[str] | None:
        """If the workers should be replaced, return the queues for the new ones."""
        new_code, new_jobs = self._code.changed(), self._jobs.changed()
        if not new_code and not (new_jobs and self._jobs_name_a_queue()):
            return None
        new = self._try_loading()
        if not new or (not new_code and set(new.queues) <= set(self._running.queues)):
            return None
        self._running = new
        return new.queues

    def _jobs_name_a_queue(self) -> bool:
        files = self._deployment.workspace.files("beat", "*.toml")
        return any(path.is_file() and b"queue" in path.read_bytes() for path in files)

    def _try_loading(self) -> Preflight | None:
        """Return None, and say why, if workers on the new code would be worse than the old ones."""
        try:
            new = preflight(self._deployment)
        except DefinitionError as error:
            self._say(f"not reloading: {error}")
            return None
        if new.ledger_url != self._running.ledger_url:  # open runs would be left with no worker
            self._say(
                f"not reloading: the ledger would change to {new.ledger_url}. Start `duly up` again "
                "for that. To bring the runs along, first `duly backup` under the old setting, and "
                "`duly restore` under the new."
            )
            return None
        if broken := sorted(new.broken_modules.keys() - self._running.broken_modules.keys()):
            self._say(f"not reloading: {broken[0]} did not load: {new.broken_modules[broken[0]]}")
            return None
        return new
