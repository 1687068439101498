"""Keeps the published jobs in step with the files, from a thread of its own.

Reading thousands of jobs takes seconds, and no slot should wait for that.
"""

import logging
import threading
import time
from contextlib import suppress

from duly.agents.rules import current_rules
from duly.celery.engine import Engine
from duly.errors import Unavailable, UsageError
from duly.jobs.catalogue import Catalogue
from duly.jobs.clock import Clock
from duly.ledger import ownership
from duly.policies.settings import Settings
from duly.workspace import host_name

logger = logging.getLogger("duly")

_LOOK_SECONDS, _SETTLE_SECONDS = 0.3, 0.1


def check_owner(engine: Engine, catalogue: Catalogue) -> None:
    """Refuse to publish over the jobs of another workspace."""
    if not catalogue.faulty_files:
        jobs = {*catalogue.jobs, *catalogue.faulty_jobs}
        ownership.check(engine.ledger.link, _scheduler_name(engine), jobs)


def _scheduler_name(engine: Engine) -> str:
    return host_name(engine.workspace) if engine.workspace else f"the app {engine.app.main}"


class Publisher:
    def __init__(self, engine: Engine, clock: Clock) -> None:
        self._engine, self._clock = engine, clock
        self._stamps: object = None
        self._owns = False
        self._reported: set[str] = set()
        self._catalogue: Catalogue | None = None
        self.forgotten = threading.Event()  # set it when the server has lost what was published

    @property
    def settings(self) -> Settings:
        return self._catalogue.settings if self._catalogue else Settings(tz="UTC")

    def start(self) -> None:
        """Publish now, since this is a deploy, and from then on whenever a file changes."""
        self._publish_changes()
        threading.Thread(target=self._watch, name="publisher", daemon=True).start()

    def _watch(self) -> None:
        while True:
            self.forgotten.wait(_LOOK_SECONDS)
            try:
                self._publish_changes()
            except Unavailable:
                time.sleep(_LOOK_SECONDS)
            except Exception:
                logger.exception("The jobs could not be published, and go on as they were.")

    def _publish_changes(self) -> None:
        stamps, afresh = self._look(), self.forgotten.is_set()
        if stamps == self._stamps and not afresh:
            return
        # An editor or a checkout may be halfway through, with a file empty or gone for a moment.
        while self._stamps is not None:
            time.sleep(_SETTLE_SECONDS)
            if stamps == (stamps := self._look()):
                break
        self._stamps = stamps
        self.forgotten.clear()
        try:
            self._publish(afresh)
        except Unavailable:
            self.forgotten.set()
            raise

    def _publish(self, afresh: bool) -> None:
        try:
            self._catalogue = Catalogue.read(self._engine, self._catalogue)
            problems = self._catalogue.problems
        except UsageError as error:
            problems = [f"{error} Until that is fixed, the jobs go on as they were."]
        for problem in problems:
            if problem not in self._reported:
                logger.error("%s", problem)
        self._reported = set(problems)
        if self._catalogue and (afresh or not self._owns):
            self._take_over(self._catalogue)
        self._clock.publish(self._catalogue, afresh=afresh)
        with suppress(UsageError):
            current_rules()  # keeps what is good now, for a worker that next looks after a typo

    def _take_over(self, catalogue: Catalogue) -> None:
        link = self._engine.ledger.link
        try:
            if self._engine.workspace or any(
                x.policy.is_scheduled for x in catalogue.jobs.values()
            ):
                link.check_for_work()
            if self._engine.workspace is None or self._engine.workspace.outside_url():
                check_owner(self._engine, catalogue)
        except UsageError:
            self._stamps = None  # so that another start() tries again
            raise
        ownership.record(link, _scheduler_name(self._engine))
        self._owns = True

    def _look(self) -> object:
        workspace = self._engine.workspace
        return workspace.stamps("beat/**/*.toml", "policies/**/*.toml") if workspace else []
