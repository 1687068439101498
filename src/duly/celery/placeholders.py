"""Keeps a worker from consuming the placeholders that stand for ready steps in a queue's Redis list.

ledger/lua/lib/backlog.lua puts them there, and twice a second moves them behind any real message.
So while a queue has placeholders, a message in it may wait half a second longer.
"""

import json
from functools import cached_property
from typing import Any

from celery import Celery
from kombu.transport import redis

from duly.celery import urls
from duly.errors import UsageError
from duly.ledger import Connection, address, keys

_TAG, _APART = "duly-backlog", "broker_apart"
_LOOK_SECONDS = 0.1  # how soon it looks again at a list whose next item is a placeholder


def is_placeholder(item: bytes | None) -> bool:
    return bool(item and f'"delivery_tag":"{_TAG}"'.encode() in item)


def note_broker(app: Celery, connection: Connection) -> None:
    """Tell the ledger whether its database is the broker's, and so whether the lists are queues."""
    try:
        broker, own = address.parse(urls.of_broker(app.conf)), connection.address
        apart = (broker.hosts, broker.socket, broker.db) != (own.hosts, own.socket, own.db)
    except UsageError:
        apart = True
    if apart != bool(connection.call("HEXISTS", keys.META, _APART)):
        connection.store([("HSET", keys.META, _APART, 1) if apart else ("HDEL", keys.META, _APART)])


class Channel(redis.Channel):
    _skipped: frozenset[str] = frozenset()  # the lists that the BRPOP being sent leaves out

    @cached_property
    def _with_placeholders(self) -> set[str]:
        """The queues in which one was seen, so that the others cost no look."""
        return set()

    def _q_for_pri(self, queue: str, pri: int) -> str:
        key: str = super()._q_for_pri(queue, pri)  # type: ignore[misc]
        return f"{key}{self.sep}skipped" if key in self._skipped else key  # which is always empty

    def _brpop_start(self, timeout: object = None) -> None:
        skipped = frozenset(filter(self._ends_in_placeholder, list(self._with_placeholders)))
        wait: dict[str, object] = {"timeout": timeout} if timeout else {}
        self._skipped = skipped
        try:
            super()._brpop_start(**{"timeout": _LOOK_SECONDS} if skipped else wait)  # type: ignore[misc]
        finally:
            self._skipped = frozenset()

    def _ends_in_placeholder(self, queue: str) -> bool:
        with self.conn_or_acquire() as client:
            if (item := client.lindex(queue, -1)) is None:
                self._with_placeholders.discard(queue)
        return is_placeholder(item)

    def basic_consume(self, queue: str, *args: object, **options: object) -> Any:
        tag = super().basic_consume(queue, *args, **options)
        callbacks: Any = self.connection._callbacks
        deliver = callbacks[queue]

        def deliver_or_put_back(message: dict[str, Any]) -> object:
            if message.get("properties", {}).get("delivery_tag") != _TAG:
                return deliver(message)
            self._with_placeholders.add(queue)
            with self.conn_or_acquire() as client:
                return client.lpush(queue, json.dumps(message, separators=(",", ":")))

        callbacks[queue] = deliver_or_put_back
        return tag
