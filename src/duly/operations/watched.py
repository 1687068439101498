"""A deployment for a process that lasts: its jobs are read again when their files change."""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING

from duly.operations.deployment import Deployment

if TYPE_CHECKING:
    from duly.celery.engine import Engine
    from duly.jobs.catalogue import Catalogue
    from duly.ledger import Ledger

_LOOK_SECONDS = 1


class Watched(Deployment):
    def __init__(self, base: Deployment) -> None:
        """The app and the ledger are those of `base`, since a process loads them only once."""
        self.app, self.workspace, self._base = base.app, base.workspace, base
        self._lock, self._next_look = threading.Lock(), 0.0
        self._stamps: object = None
        self._catalogue: Catalogue | None = None

    @property
    def ledger(self) -> Ledger:
        return self._base.ledger

    @property
    def engine(self) -> Engine:
        return self._base.engine

    @property
    def catalogue(self) -> Catalogue:
        from duly.jobs.catalogue import Catalogue

        with self._lock:
            if not self._catalogue or time.monotonic() >= self._next_look:
                stamps = self.workspace.stamps("beat/**/*.toml", "policies/**/*.toml")
                if not self._catalogue or stamps != self._stamps:
                    self._catalogue = Catalogue.read(self.engine, self._catalogue)
                self._stamps, self._next_look = stamps, time.monotonic() + _LOOK_SECONDS
            return self._catalogue

    def reread(self) -> Catalogue:
        self._next_look = 0
        return self.catalogue
