"""Kombu's Redis transport, without two faults that end a worker.

After a lost connection, kombu 5.7 tries to restore a worker's unacknowledged messages through a
client that it has already dropped, and the worker exits. So it does at a message whose envelope
is corrupt. Only plain tasks use messages, but the worker would take its steps down with it.
"""

import logging
from collections.abc import Callable
from typing import Any

from kombu.transport import redis

logger = logging.getLogger("duly")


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


class Message(redis.Channel.Message):  # type: ignore[misc, valid-type]
    def __init__(self, payload: Any, *args: Any, **options: Any) -> None:
        """Fail before the message counts as unacknowledged, or it would come back for ever."""
        if not isinstance(payload, dict) or not isinstance(payload.get("headers") or {}, dict):
            raise TypeError("it, or its headers, is not a JSON object")
        super().__init__(payload, *args, **options)


class Channel(redis.Channel):
    QoS = QoS
    Message = Message

    def _brpop_read(self, **options: Any) -> Any:
        try:
            return super()._brpop_read(**options)  # type: ignore[misc]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            if self.connection is None or self.connection.client is None:
                raise
            logger.error("A corrupt message was dropped: %s: %s", type(error).__name__, error)
            return True


class SentinelChannel(Channel, redis.SentinelChannel):
    def _on_connection_disconnect(self, connection: Any) -> None:
        # Kombu reconnects only the connection that has gone quiet. It would then take a message
        # from the new primary, and lose it trying to note that on the old one.
        super()._on_connection_disconnect(connection)  # type: ignore[misc]
        if pool := getattr(self, "_pool", None):
            pool.disconnect(inuse_connections=False)


_MENDED = {redis.Transport: Channel, redis.SentinelTransport: SentinelChannel}


def mended(connect: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an app's `connection_for_read`. Kombu ignores `broker_transport` for a unix socket."""

    def connect_and_mend(*args: Any, **options: Any) -> Any:
        connection = connect(*args, **options)
        if channel := _MENDED.get(connection.get_transport_cls()):
            connection.transport.Channel = channel
        return connection

    return connect_and_mend
