"""Messages on their way out, and alerts that have yet to be sent.

duly:outbox:CHANNEL   zset   the entries that have a message for a channel, in order
duly:outboxes         set    the channels that have any
duly:alerts           list   Notices that have yet to be sent (the latest 1,000)
duly:alerts:batch     string those of them whose run is being recorded
duly:meta             hash   awake: until when quiet hours are suspended
"""

from collections.abc import Iterator
from typing import TypedDict, Unpack

from pydantic_core import from_json

from duly.ledger.connection import Connection, Request
from duly.ledger.records import Claim, Notice
from duly.ledger.replies import FencedReply, Reply
from duly.ledger.scripts import Script
from duly.ledger.work import ClaimLost

ALERT = "duly.alert"  # the name of the runs that send alerts; lua/lib/alerts.lua knows it
UNSENT = "duly.unsent"  # the checkpoint of each step whose output a shadow run would have sent


class OutboxChange(TypedDict, total=False):
    join: str  # the outbox that the step enters
    gather: bool  # list the held messages behind it there
    leave: str
    digested: list[str]  # the entries in that outbox whose messages it has sent
    report: dict[str, str]  # its progress on a channel, as JSON


class OutboxReply(FencedReply, total=False):
    now: int
    first: bool  # it is at the front of the outbox that it has joined
    held: list[str]  # the entries that it has gathered
    in_digest: bool  # its message has gone with another
    awake: int
    trial: bool  # its run is a sample or a shadow run
    progress: dict[str, str]  # by channel, as JSON


class AwakeReply(Reply):
    ends: int
    waiting: int  # how many messages the outboxes hold


class AlertsReply(Reply, total=False):
    id: str
    alerts: list[str]


_OUTBOX, _AWAKE = Script("outbox", OutboxReply), Script("awake", AwakeReply)
_ALERTS = Script("alerts", AlertsReply)


class Outbox:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def update(self, executor: str, claim: Claim, **change: Unpack[OutboxChange]) -> OutboxReply:
        fence: Request = {"executor": executor, "entry": claim.entry, "attempt": claim.attempt}
        if (reply := self._connection.run(_OUTBOX, fence | dict(change))).get("stale"):
            raise ClaimLost
        return reply

    def awake(self, seconds: float) -> tuple[float, int]:
        """Suspend quiet hours. Return until when, and how many messages were waiting."""
        reply = self._connection.run(_AWAKE, {"length": round(seconds * 1000)})
        return reply["ends"] / 1000, reply["waiting"]

    def drop_alerts(self, run: str) -> None:
        """Drop the alerts about a run that no scheduler has taken yet."""
        for text in self._connection.call("LRANGE", "duly:alerts", 0, -1):
            if from_json(text).get("run") == run:
                self._connection.call("LREM", "duly:alerts", 0, text)

    def alerts(self) -> Iterator[tuple[str, list[Notice]]]:
        """Yield batches of alerts with their ids. Each is forgotten once the next is asked for."""
        pending = self._connection.call("EXISTS", "duly:alerts", "duly:alerts:batch")
        batch: AlertsReply = self._connection.run(_ALERTS, {}) if pending else {}
        while batch:
            yield batch["id"], list(map(from_json, batch["alerts"]))
            batch = self._connection.run(_ALERTS, {"done": batch["id"]})
