"""Messages on their way out: each channel's line, `duly awake`, and alerts that are yet to be sent."""

from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

from duly.ledger import keys
from duly.ledger.link import Link
from duly.ledger.runs import Record
from duly.ledger.work import Claim, ClaimLost

ALERT = "duly.alert"  # the name of the runs that send alerts; lua/lib/waits.lua knows it
UNSENT = "duly.unsent"  # the checkpoint of each step whose output a shadow run would have sent


class Outbox:
    def __init__(self, link: Link) -> None:
        self._link = link

    def visit(self, executor: str, claim: Claim, **request: Any) -> Record:
        """Join or leave a line, or report progress; lua/outbox.lua has the fields."""
        fence = {"executor": executor, "entry": claim.entry, "attempt": claim.attempt}
        reply: Record = self._link.run("outbox", fence | request)
        if reply.get("stale"):
            raise ClaimLost
        return reply

    def awake(self, seconds: float) -> tuple[float, int]:
        """Suspend quiet hours. Return until when, and how many messages were waiting."""
        reply = self._link.run("awake", {"length": round(seconds * 1000)})
        return reply["ends"] / 1000, reply["waiting"]

    def alerts(self) -> Iterator[tuple[str, list[Record]]]:
        """Yield batches of alerts with their ids. Each is forgotten once the next is asked for."""
        pending = self._link.call("EXISTS", keys.ALERTS, keys.ALERT_BATCH)
        batch = self._link.run("alerts", {}) if pending else {}
        while batch:
            yield batch["id"], list(map(from_json, batch["alerts"]))
            batch = self._link.run("alerts", {"done": batch["id"]})
