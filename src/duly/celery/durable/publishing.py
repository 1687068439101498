"""Takes the place of the broker for the messages of a durable app."""

import secrets
from functools import cached_property
from typing import Any

from celery import Celery, Task
from celery._state import get_current_task
from celery.backends.redis import RedisBackend
from kombu import Producer

from duly.celery.durable import batches
from duly.celery.durable.batches import Pending
from duly.celery.durable.messages import Message
from duly.celery.interception import InterceptingMixin, StandIn, queue_of
from duly.celery.registry import AnyTask, RegisteredTask

INTAKE_STRATEGY = "duly.celery.durable.intake:strategy"


def durable_task(app: Celery, name: str) -> AnyTask | None:
    """Return the task of that name, unless its messages must go through the broker.

    One that this process does not know may be another service's, and one with a `Strategy` of its
    own, as in celery-batches, wants the broker's messages themselves.
    """
    task = (app.tasks if app.autofinalize else app._tasks).get(name)  # type: ignore[attr-defined]
    plain = task and task.Strategy in (Task.Strategy, INTAKE_STRATEGY)
    return task if plain and not isinstance(task, RegisteredTask) else None


class PublishingMixin(InterceptingMixin):
    @cached_property
    def on_demand_producer(self) -> "OnDemandProducer | None":
        """Other backends may want the producer's channel, as `rpc://` does."""
        return OnDemandProducer(self.app) if isinstance(self.app.backend, RedisBackend) else None

    def producer_for(self, name: str, producer: Producer) -> Any:
        task = batches.may_record() and durable_task(self.app, name)
        return _Router(producer, task) if task else producer

    def _retry_publish(self, *args: object, **options: object) -> object:
        """The tracer sends callbacks, the next link of a chain and a chord's body through this."""
        if task := get_current_task():
            batches.body_has_ended(task.request.id)
        return super()._retry_publish(*args, **options)  # type: ignore[misc]


class OnDemandProducer:
    """Takes a producer from the pool only for a message that does go to the broker.

    Taking one copies its connection, which is a tenth of the cost of a call.
    """

    def __init__(self, app: Celery) -> None:
        self._app, self.connection = app, app.connection_for_write()

    def publish(self, *args: object, **options: object) -> Any:
        with self._app.producer_or_acquire() as producer:
            return producer.publish(*args, **options)

    def revive(self, connection: object) -> None:
        """The pool revives its own."""


class _Router(StandIn):
    def __init__(self, producer: Producer, task: AnyTask) -> None:
        self._producer, self._task = producer, task

    def publish(self, body: Any, **options: Any) -> Any:
        headers, task, pending = options.get("headers") or {}, self._task, batches.current()
        if is_own := bool(pending and pending.is_of(headers.get("id"))):
            pending.is_replaced = True  # type: ignore[union-attr]
        # An event has no such header, and nor has protocol 1, which a worker converts.
        is_ours = "task" in headers and (is_own or batches.is_active() or _is_added_part(headers))
        queue = is_ours and queue_of(task.app, options["exchange"], options["routing_key"])
        if not queue:
            if pending:  # it may be a part, and come back before its chord is committed
                pending.flush(tasks=False)
            return self._producer.publish(body, **options)
        message = _serializer.publish(body, **options | {"retry": False, "declare": None})
        message.queue = queue
        if pending and (is_own or batches.collecting()):
            return pending.add(task, message)
        return record(task, message)


def _is_added_part(headers: dict[str, object]) -> bool:
    """Whether the running task adds it to its own chord, which the ledger may be counting."""
    owner = (pending := batches.current()) and pending.owner
    return bool(owner and headers.get("group") and headers["group"] == owner.headers.get("group"))


class _Serializer(Producer):
    """Does all that a producer does up to the broker, and returns the message."""

    def _publish(  # type: ignore[override]
        self,
        body: str | bytes,
        priority: int | None,
        content_type: str,
        content_encoding: str,
        headers: dict[str, object],
        properties: dict[str, object],
        routing_key: str,
        mandatory: bool,
        immediate: bool,
        exchange: str,
        *_: object,
    ) -> Message:
        properties["priority"], properties["delivery_tag"] = priority, secrets.token_hex(16)
        properties["delivery_info"] = {"exchange": exchange, "routing_key": routing_key}
        return Message(body, content_type, content_encoding, headers, properties, "")


_serializer: Any = _Serializer(None, auto_declare=False)  # type: ignore[arg-type]


def record(task: AnyTask, message: Message) -> None:
    pending = Pending(batches.ledger())
    pending.add(task, message)
    pending.flush()
