"""The one point at which duly takes a message: once Celery has built it and sent `before_task_publish`."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from celery import Celery
from kombu import Producer

from duly.celery import patches
from duly.worker.context import refuse_in_function


@dataclass
class Intercepted:
    """A call of a flow's task, whose message goes nowhere. Without a `body`, none was sent."""

    name: str
    answer: object = None  # what `apply_async` has returned
    body: Any = None
    headers: dict[str, Any] = field(default_factory=dict)
    queue: str | None = None
    priority: int | None = None


_current: ContextVar[Intercepted | None] = ContextVar("duly_intercepted", default=None)


def intercept(app: Celery, name: str, send: Callable[[], object]) -> Intercepted:
    """Call `send`, and keep back the first message that it publishes for the task of that name."""
    watch_messages(app)
    token = _current.set(call := Intercepted(name))
    try:
        call.answer = send()
    finally:
        _current.reset(token)
    return call


def watch_messages(app: Celery) -> None:
    if not isinstance(app.amqp, InterceptingMixin):  # a workspace's app gets it only now
        patches.extend_amqp(app, InterceptingMixin)


def queue_of(app: Celery, exchange: object, routing_key: str) -> str | None:
    """Return the one queue that a message is for, unless only the broker can tell."""
    if not (name := getattr(exchange, "name", exchange)):
        return routing_key
    bound = [x for x in app.amqp.queues.values() if x.exchange and x.exchange.name == name]
    found = [x.name for x in bound if x.exchange.type == "direct" and x.routing_key == routing_key]
    return found[0] if len(found) == 1 else None


class InterceptingMixin:
    """Mixed into an app's `amqp`."""

    app: Celery

    def producer_for(self, name: str, producer: Producer) -> Any:
        """Return what is to publish a message for the task of that name."""
        return producer

    def _create_task_sender(self) -> Callable[..., object]:
        send = super()._create_task_sender()  # type: ignore[misc]

        def send_task_message(
            producer: Producer, name: str, *args: object, **options: object
        ) -> object:
            refuse_in_function(f"sending the task {name}")
            if (call := _current.get()) and call.name == name and call.body is None:
                return send(_Interceptor(producer, self.app, call), name, *args, **options)
            return send(self.producer_for(name, producer), name, *args, **options)

        return send_task_message


class StandIn:
    """Stands in for the producer of one task's message. Its `task-sent` event goes to the broker."""

    _producer: Producer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._producer, name)


class _Interceptor(StandIn):
    def __init__(self, producer: Producer, app: Celery, call: Intercepted) -> None:
        self._producer, self._app, self._call = producer, app, call

    def publish(self, body: Any, **options: Any) -> None:
        if (call := self._call).body is not None:
            self._producer.publish(body, **options)
            return
        call.body, call.headers, call.priority = body, options["headers"], options.get("priority")
        call.queue = queue_of(self._app, options["exchange"], options["routing_key"])
