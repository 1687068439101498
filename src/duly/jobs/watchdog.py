"""Marks jobs whose runs do not start, and tells an outside service for as long as all is well."""

import logging
import threading
import urllib.request

from duly.ledger import Ledger
from duly.ledger.work import lease
from duly.policies.durations import in_words
from duly.policies.settings import Watchdog as Options

logger = logging.getLogger("duly")

_LOOK_SECONDS = 5


class Watchdog:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._looked_until = self._next_look = self._next_ping = 0.0
        self._late: dict[str, str] = {}  # job -> its oldest run that has not started

    def tick(self, options: Options, now: float) -> None:
        if now >= self._next_look:
            self._next_look = now + min(_LOOK_SECONDS, options.late_after)
            self._look(options.late_after, now)
        if options.ping and now >= self._next_ping:
            self._next_ping = now + options.every
            # Silence is the signal: it must also fall silent when only the workers are gone.
            if not self._late and self._ledger.history.executors(silent_for=lease()):
                threading.Thread(target=_ping, args=(options.ping,), daemon=True).start()

    def _look(self, late_after: float, now: float) -> None:
        history, notices = self._ledger.history, self._ledger.notices
        if not self._looked_until:  # take over from the last scheduler
            posted = (notices.get(key) for key, _ in history.inbox() if key.startswith("late:"))
            self._late = {notice["name"]: notice["run"] for notice in posted if notice}
        for run in history.records(list(self._late.values())):
            if run["state"] != "queued":
                del self._late[run["name"]]
                notices.clear(f"late:{run['name']}")
        for run in history.opened(self._looked_until, now - late_after):
            if "slot" in run and run["state"] == "queued":
                self._late[run["name"]] = run["id"]
                text = f"late: no worker had started it {in_words(late_after)} after its slot"
                notices.post(f"late:{run['name']}", run["name"], text, run["id"])
        self._looked_until = now - late_after


def _ping(url: str) -> None:
    try:
        urllib.request.urlopen(url, timeout=10).close()
    except Exception as error:  # its text may hold the URL, which is a secret
        logger.warning(
            "The watchdog's ping failed: %s.", getattr(error, "code", type(error).__name__)
        )
