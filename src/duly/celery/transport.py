"""Kombu's Redis transport, without the fault that ends a busy worker when Redis restarts.

After a lost connection, kombu 5.7 tries to restore a worker's unacknowledged messages through a
client that it has already dropped, and the worker exits. Only plain tasks use messages, but the
worker would take its steps down with it.
"""

from collections.abc import Callable
from typing import Any

from kombu.transport import redis


class QoS(redis.QoS):
    def _disconnected(self) -> bool:
        connection: Any = self.channel.connection
        return connection is None or connection.client is None

    def restore_unacked(self, client: Any = None) -> None:
        if not self._disconnected():
            super().restore_unacked(client)

    def ack(self, delivery_tag: Any) -> None:
        if not self._disconnected():
            super().ack(delivery_tag)


class Channel(redis.Channel):
    QoS = QoS


def mended(connect: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an app's `connection_for_read`. Kombu ignores `broker_transport` for a unix socket."""

    def connect_and_mend(*args: Any, **options: Any) -> Any:
        connection = connect(*args, **options)
        if connection.get_transport_cls() is redis.Transport:
            connection.transport.Channel = Channel
        return connection

    return connect_and_mend
