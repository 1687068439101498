"""Settles what depends on the app: each step's queue, and what adopted tasks ask for."""

from contextlib import suppress
from datetime import datetime
from typing import Any

from celery import Celery

from duly.errors import DefinitionError
from duly.graph import Chain, Node
from duly.graph.nodes import rewrite
from duly.policies.durations import instant
from duly.policies.gates import Admission, Gate

_OF_A_MESSAGE = ("queue", "routing_key", "priority", "expires", "time_limit", "soft_time_limit")


def bind(app: Celery, chain: Chain, queue: str | None, time_limit: float | None = None) -> Chain:
    """Return a copy of a chain for an app. `queue` and `time_limit` are for steps with none."""

    def settle(node: Node) -> Node:
        node.pinned = False
        if node.kind not in ("step", "branch"):
            node.queue = ""  # any worker may do it
            return node
        task = app.tasks.get(node.step)
        route = _route(app, node, task)
        node.queue = node.queue or _queue(app, route) or queue or app.conf.task_default_queue
        if node.priority is None and route.get("priority") is not None:
            node.priority = max(0, min(int(route["priority"]), 9))  # as kombu does on Redis
        if node.adopted:
            _adopt(node, task, route)
        node.time_limit = node.time_limit or time_limit
        return node

    return rewrite(chain, settle)


def _route(app: Celery, node: Node, task: Any) -> dict[str, Any]:
    """Return the options that Celery would send a node's message with: the task's, or its route's."""
    own = {name: getattr(task, name, None) for name in _OF_A_MESSAGE} if node.adopted else {}
    options = {name: value for name, value in own.items() if value is not None}
    return dict(app.amqp.router.route(options, node.step, tuple(node.args), node.kwargs, task))


def _queue(app: Celery, route: dict[str, Any]) -> str | None:
    """Return the queue that a route leads to, unless that is the default one."""
    default = app.conf.task_default_queue
    name: str = route["queue"].name if "queue" in route else default
    if name == default and (key := route.get("routing_key")):
        name = next((q.name for q in app.amqp.queues.values() if q.routing_key == key), default)
    return None if name == default else name


def _adopt(node: Node, task: Any, route: dict[str, Any]) -> None:
    safe = task and (task.acks_late or task.retry_on_worker_lost)
    node.interrupted = node.interrupted or ("rerun" if safe else "ask")
    node.time_limit = node.time_limit or route.get("time_limit")
    node.soft_time_limit = node.soft_time_limit or route.get("soft_time_limit")
    if node.expires is None and node.expires_in is None:
        expires = route.get("expires")
        if isinstance(expires, datetime):
            node.expires = instant(expires)
        else:
            node.expires_in = expires
    if task:
        node.gates = [*node.gates, *_rate(task)]


def _rate(task: Any) -> list[Gate]:
    return Admission.parse({"rate_limit": task.rate_limit or None}, task.name).gates(task.name)


def rate_of(task: Any) -> list[Gate]:
    """A rate that only Celery can read is refused when a flow uses its task, and not before."""
    with suppress(DefinitionError):
        return _rate(task)
    return []
