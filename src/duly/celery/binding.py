"""Fills in the parts of a graph that depend on the app: queues, and plain tasks' options."""

from contextlib import suppress
from datetime import datetime
from typing import Any

from celery import Celery
from celery.app.routes import MapRoute

from duly.celery.registry import AnyTask
from duly.config.durations import instant
from duly.errors import DefinitionError
from duly.graph import Chain, Node
from duly.graph.nodes import rewrite
from duly.graph.semaphores import Semaphore, StartPolicy, spaced

_ROUTE_OPTIONS = ("queue", "routing_key", "priority", "expires", "time_limit", "soft_time_limit")


def bind(app: Celery, chain: Chain, queue: str | None, time_limit: float | None = None) -> Chain:
    """Return a copy of a chain for an app. `queue` and `time_limit` are for steps with none."""

    default = queue or app.conf.task_default_queue
    # Celery's routing is slow, and a chord may have thousands of one task. Only a router that is a
    # function can go by their arguments.
    by_name = all(isinstance(x, MapRoute) for x in app.amqp.routes)
    known: dict[tuple[str, str, bool], tuple[dict[str, Any], str | None]] = {}

    def bind_node(node: Node) -> Node:
        node.pinned, key, node.routing_key = False, node.routing_key, ""
        if node.kind not in ("step", "branch", "function"):
            node.queue = ""  # any worker may do it
            return node
        task = app.tasks.get(node.step)
        if not by_name or (node.step, key, node.adopted) not in known:
            route = _route(app, node, task)
            routed = queue_of(app, {"routing_key": key}) or queue_of(app, route)
            known[node.step, key, node.adopted] = route, routed
        route, routed = known[node.step, key, node.adopted]
        node.queue = node.queue or routed or default
        if node.priority is None:
            node.priority = clamp(route.get("priority"))
        if node.adopted:
            _apply_task_options(node, task, route)
        node.time_limit = node.time_limit or time_limit
        return node

    return rewrite(chain, bind_node)


def _route(app: Celery, node: Node, task: Any) -> dict[str, Any]:
    """Return the options that Celery would send a node's message with: the task's, or its route's."""
    own = {name: getattr(task, name, None) for name in _ROUTE_OPTIONS} if node.adopted else {}
    options = {name: value for name, value in own.items() if value is not None}
    return dict(app.amqp.router.route(options, node.step, tuple(node.args), node.kwargs, task))


def clamp(priority: int | None) -> int | None:
    """Bring a priority within 0 to 9, as kombu does on Redis."""
    return None if priority is None else max(0, min(int(priority), 9))


def queue_of(app: Celery, route: dict[str, Any]) -> str | None:
    """Return the queue that a route leads to, unless that is the default one."""
    default = app.conf.task_default_queue
    queue = route.get("queue") or default
    name: str = getattr(queue, "name", queue)
    if name == default and (key := route.get("routing_key")):
        name = next((q.name for q in app.amqp.queues.values() if q.routing_key == key), default)
    return None if name == default else name


def _apply_task_options(node: Node, task: Any, route: dict[str, Any]) -> None:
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
        node.semaphores = [*node.semaphores, *_rate(task)]


def _rate(task: AnyTask) -> list[Semaphore]:
    limit = StartPolicy.parse({"rate_limit": task.rate_limit or None}, task.name)
    return list(map(spaced, limit.semaphores(task.name)))


def rate_of(task: AnyTask) -> list[Semaphore]:
    """Return a task's rate limit. One that duly cannot parse is refused only if a flow uses it."""
    with suppress(DefinitionError):
        return _rate(task)
    return []
