"""Every change that duly makes to Celery and kombu where they offer no hook.

tests/adoption/test_patches.py shows each fault on the unpatched library. When one of those tests
fails, upstream has fixed the fault: delete the patch.
"""

import logging
import sys
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

import click
from celery import Celery, canvas, platforms
from celery.worker import heartbeat, state
from kombu import Connection
from kombu.transport import redis

from duly.celery import placeholders

logger = logging.getLogger("duly")


def wrap_send_task(app: Celery, wrapper: Callable[..., object]) -> None:
    """Route an existing app's `send_task` through `wrapper`, which first gets the original.

    `Celery.send_task` always publishes a message, and never calls the named task's `apply_async`,
    which is what records a run. It does read the task's options, since
    https://github.com/celery/celery/pull/10217. One effect of the rest is reported in
    https://github.com/celery/celery/issues/581: it ignores `task_always_eager`.
    """

    def stock(
        *args: Any, **options: Any
    ) -> object:  # looked up now, since Sentry patches the class
        return type(app).send_task(app, *args, **options)

    app.send_task = partial(wrapper, vars(app).get("send_task", stock))  # type: ignore[method-assign, assignment]


def extend_amqp(app: Celery, mixin: type) -> None:
    """Put a class before the bases of an existing app's `amqp`, which builds and sends its messages.

    `amqp_cls` is the hook, but an app that is being adopted may have made its `amqp` already.
    Celery means it so, and there is no upstream issue to cite.
    """
    add_base_class(app.amqp, mixin)
    vars(app.amqp).pop("send_task_message", None)


def wrap_chord_run(wrapper: Callable[..., object]) -> None:
    """Route the sending of every chord through `wrapper`, which first gets the original.

    A result backend is told of a chord's ids, but neither of its tasks nor of when all are sent.
    No upstream issue was found.
    """
    stock = getattr(canvas.chord.run, "__wrapped__", canvas.chord.run)
    canvas.chord.run = wraps(stock)(lambda *args, **options: wrapper(stock, *args, **options))  # type: ignore[method-assign]


def add_base_class(task: object, base: type) -> None:
    """Put a class before the bases of a task that exists already.

    `Task.retry` and `Task.replace` publish messages by themselves. The only way to change that is
    a base class, which Celery takes only as a task is defined. No upstream issue was found.
    """
    if not isinstance(task, base):
        own = type(task)
        task.__class__ = type(own.__name__, (base, own), {"__module__": own.__module__})


def add_to_heartbeats(active: Callable[[], int], processed: Callable[[], int]) -> None:
    """Add to the two counts in a worker's heartbeat, which Celery takes from its own requests.

    No upstream issue was found.
    """

    class Counts:
        def __len__(self) -> int:
            return len(state.active_requests) + active()

        def __getitem__(self, index: int) -> int:
            return int(state.all_total_count[index]) + processed()

    vars(heartbeat).update(active_requests=Counts(), all_total_count=Counts())


def add_to_purge(app: Celery, purge_more: Callable[[str], int]) -> None:
    """Have `celery purge` also call a function for each queue, and add what that counts.

    The command asks a channel of its own, and not `Control.purge`. No upstream issue was found.
    """
    connect = app.connection_for_write

    def connection_for_write(*args: Any, **options: Any) -> Connection:
        connection = connect(*args, **options)
        channel: Any = connection.default_channel
        purge = channel.queue_purge
        channel.queue_purge = lambda queue: purge_more(queue) + (purge(queue) or 0)
        return connection

    app.connection_for_write = connection_for_write  # type: ignore[method-assign]


def was_given_a_pool(options: Mapping[str, object]) -> bool:
    """Whether the user named a pool, for a worker that was made with these options.

    `celery worker` passes "prefork" when it has no `-P`, so only click knows which it was. The
    `worker_pool` setting would be the hook for another default, but it also overrides `-P prefork`,
    since https://github.com/celery/celery/pull/6711. No upstream issue was found for that.
    """
    context = click.get_current_context(silent=True)
    if context and context.command.name == "worker":
        return context.get_parameter_source("pool") is not click.core.ParameterSource.DEFAULT
    return bool(options.get("pool") or options.get("pool_cls"))


def patch_process_initializer() -> None:
    """Turn off two things that `celery.concurrency.prefork.process_initializer` always does."""
    # If cffi is installed, `billiard.util.set_pdeathsig` loads a C parser into every child process.
    # An executor has made the same call already, through ctypes. No upstream issue was found.
    platforms.set_pdeathsig = lambda name: None  # type: ignore[attr-defined]
    # On macOS, setting a forked process's title crashes it. Celery reads its NOSETPS switch only as
    # it is imported, which is before duly is. https://github.com/celery/celery/issues/9894 and
    # https://github.com/dvarrazzo/py-setproctitle/issues/165
    if sys.platform == "darwin":
        platforms._setproctitle = None  # type: ignore[attr-defined]


def patch_redis_transport(app: Celery) -> None:
    """Have an app's consumers use the channels below.

    Only plain tasks use messages, but a worker that exits over one takes its steps down too.
    The `broker_transport` setting would be the hook, but kombu ignores it for a unix socket.
    Each class below names its own fault.
    """
    connect = app.connection_for_read
    channels: dict[type, type] = {
        redis.Transport: Channel,
        redis.SentinelTransport: SentinelChannel,
    }

    def connection_for_read(*args: Any, **options: Any) -> Connection:
        connection = connect(*args, **options)
        if channel := channels.get(connection.get_transport_cls()):
            connection.transport.Channel = channel  # type: ignore[attr-defined]
        return connection

    app.connection_for_read = connection_for_read  # type: ignore[method-assign]


def _is_closed(channel: Any) -> bool:
    return channel.connection is None or channel.connection.client is None


class QoS(redis.QoS):
    """Does nothing on a connection that has been dropped.

    After a lost connection, kombu 5.7's `QoS.restore_unacked` and `QoS.ack` use the client that
    `Connection.collect` has just dropped, and the worker exits with an AttributeError. No upstream
    issue was found for 5.7; https://github.com/celery/kombu/issues/582 is the same error in 3.0.
    """

    def restore_unacked(self, client: object = None) -> None:
        if not _is_closed(self.channel):
            super().restore_unacked(client)

    def ack(self, delivery_tag: Any) -> None:
        if not _is_closed(self.channel):
            super().ack(delivery_tag)


class Channel(placeholders.Channel):
    """Drops a corrupt message, where kombu raises and the worker exits.

    https://github.com/celery/celery/issues/7975
    """

    QoS = QoS

    def _brpop_read(self, **options: object) -> object:
        try:
            return super()._brpop_read(**options)  # type: ignore[misc]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            if _is_closed(self):
                raise
            logger.error("A corrupt message was dropped: %s: %s", type(error).__name__, error)
            return True


class SentinelChannel(Channel, redis.SentinelChannel):
    """Drops all of its idle connections when one is lost, since the primary may have changed.

    kombu's `Channel._on_connection_disconnect` leaves the others on the old primary. It would take
    a message from the new primary, and lose it by marking it unacknowledged on the old one.
    No upstream issue was found.
    """

    def _on_connection_disconnect(self, connection: object) -> None:
        super()._on_connection_disconnect(connection)  # type: ignore[misc]
        if pool := getattr(self, "_pool", None):
            pool.disconnect(inuse_connections=False)
