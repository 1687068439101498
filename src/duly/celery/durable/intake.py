"""Takes the messages of senders without duly from the broker, and records each before it is acknowledged."""

import hashlib
import logging
import time
import uuid
from collections.abc import Callable
from typing import Any

from celery import Celery, Task
from celery.exceptions import InvalidTaskError
from celery.utils.imports import instantiate
from celery.worker.strategy import hybrid_to_proto2, proto1_to_proto2  # type: ignore[attr-defined]
from kombu import serialization
from kombu.common import Broadcast
from kombu.exceptions import OperationalError
from kombu.utils.encoding import ensure_bytes

from duly.celery.durable import batches
from duly.celery.durable.messages import Message
from duly.celery.durable.publishing import INTAKE_STRATEGY, durable_task, record
from duly.celery.interception import queue_of
from duly.celery.registry import AnyTask
from duly.errors import InvalidValue, Unavailable
from duly.ledger.tasks import run_id

logger = logging.getLogger("duly")

Strategy = Callable[..., object]


def install(app: Celery) -> None:
    for name in app.tasks:
        if task := durable_task(app, name):
            task.Strategy = INTAKE_STRATEGY


def strategy(task: AnyTask, app: Celery, consumer: Any, **options: object) -> Strategy:
    """What Celery calls, through `Task.Strategy`, for the handler of a task's messages."""
    stock: Strategy = instantiate(Task.Strategy, task, app, consumer, **options)

    def take(
        received: Any, body: object, ack: Strategy, reject: Strategy, callbacks: object
    ) -> None:
        # The worker may have learnt of a revoke from a stock one. Celery then drops the message.
        is_revoked = received.headers.get("id") in consumer.controller.state.revoked
        if is_revoked or not (queue := _queue(app, received.delivery_info)):
            stock(received, body, ack, reject, callbacks)
            return
        try:
            message = _convert(received, body, queue)
            if not _is_recorded(message):
                record(task, message)
        except (InvalidValue, KeyError, TypeError, ValueError) as error:
            raise InvalidTaskError(repr(error)) from None
        except (OperationalError, Unavailable) as error:
            logger.warning("A message for %s stays with the broker. %s", task.name, error)
            time.sleep(1)  # it comes straight back
            reject(logger, consumer.connection_errors, True)
        else:
            ack(logger, consumer.connection_errors)

    return take


def _queue(app: Celery, info: dict[str, Any]) -> str | None:
    """Return a queue that this worker serves. A broadcast has none: it is for this worker alone."""
    served, exchange = app.amqp.queues.consume_from, info.get("exchange")
    if (queue := queue_of(app, exchange, info.get("routing_key") or "")) in served:
        return queue
    bound = [x for x in served.values() if x.exchange and x.exchange.name == exchange]
    if any(isinstance(x, Broadcast) or x.exchange.type == "fanout" for x in bound):
        return None
    name: str = next(iter(bound or served.values())).name
    return name


def _convert(received: Any, body: Any, queue: str) -> Message:
    payload = received.payload  # which raises if the app does not accept its type
    headers, content = dict(received.headers), (received.content_type, received.content_encoding)
    headers.pop("compression", None)  # kombu has undone it
    if body is None and "args" not in payload:
        _, _, _ = payload
        text = received.body
    else:
        old = hybrid_to_proto2 if "args" in payload else proto1_to_proto2
        payload, headers, *_ = old(received, payload)
        name = serialization.registry.type_to_name[received.content_type]  # type: ignore[attr-defined]
        text = serialization.dumps(payload, name)[2]
    tag = received.delivery_tag
    if not isinstance(tag, str):  # AMQP numbers each delivery anew
        same = ensure_bytes(text) + repr(sorted(headers.items())).encode()
        tag = hashlib.blake2b(same, digest_size=12).hexdigest()
        if not received.delivery_info.get("redelivered"):  # it is new, even if another is alike
            tag += uuid.uuid4().hex
    info = {x: received.delivery_info.get(x) for x in ("exchange", "routing_key", "redelivered")}
    properties = {"priority": None} | received.properties
    properties.pop("application_headers", None)
    properties |= {
        "delivery_tag": tag,
        "delivery_info": info | {"redelivered": bool(info["redelivered"])},
    }
    return Message(text, *content, headers, properties, queue)


def _is_recorded(message: Message) -> bool:
    """Whether it was recorded by a worker that died before its ack. Its run may have left Redis."""
    if not message.delivery_info["redelivered"]:
        return False
    with (ledger := batches.ledger()).store.if_reachable():
        run = ledger.runs.find(run_id(message.headers["id"]))
    return bool(run and run.get("delivery_tag", "").startswith(message.properties["delivery_tag"]))
