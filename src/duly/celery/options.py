"""The options of a signature's `.set()`, and how they apply to its nodes."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Self

from pydantic import field_validator

from duly.celery import kombu_json
from duly.celery.binding import clamp
from duly.config.durations import Duration, TimeLimit, instant
from duly.errors import DefinitionError
from duly.graph import Chain, Node
from duly.graph.nodes import all_nodes, first_nodes
from duly.graph.semaphores import StartPolicy

# Options about how a message travels or is kept. A run has no message, so they change nothing.
_IGNORED = frozenset(
    {"producer", "connection", "publisher", "retry", "retry_policy", "compression", "exchange"}
    | {"ignore_result", "add_to_parent", "result_cls", "task_type", "router", "route_name"}
    | {"delivery_mode", "mandatory", "immediate", "reply_to", "root_id", "parent_id"}
    | {"exchange_type", "serializer"}
)
_HEADERS = ("shadow", "argsrepr", "kwargsrepr", "stamped_headers")


def headers_in(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the headers that these options would give a message."""
    found = {name: options[name] for name in _HEADERS if options.get(name)}
    if stamped := options.get("stamped_headers"):
        found["stamped_headers"] = sorted(stamped)  # Celery's order varies, and so would the graph
        found["stamps"] = {name: options.get(name) for name in sorted(stamped)}
    return found | dict(options.get("headers") or {})


def effective_options(options: Mapping[str, object], where: str) -> dict[str, Any]:
    """Drop the options that change nothing, and gather those that are headers as `headers`."""
    if options.get("serializer") == "pickle":
        raise DefinitionError(f"{where} asks for pickle, but a flow's values travel as JSON.")
    headers = headers_in(options)
    dropped = {*_IGNORED, *_HEADERS, *headers.get("stamps", ())}
    return {
        name: value
        for name, value in (dict(options) | {"headers": headers}).items()
        if name not in dropped and value not in (None, [], {})
    }


class Options(StartPolicy):
    time_limit: TimeLimit | None = None
    soft_time_limit: TimeLimit | None = None
    countdown: Duration | None = None
    eta: datetime | None = None
    expires: Duration | datetime | None = None
    rerun: bool | None = None
    routing_key: str = ""
    headers: dict[str, Any] | None = None

    @classmethod
    def of(cls, options: Mapping[str, object], where: str) -> Self:
        given = effective_options(options, where)
        if "task_id" in given:
            raise DefinitionError(
                f"{where} has task_id={given['task_id']!r}, which every run of the flow would "
                "share. Give task_id to the flow's apply_async()."
            )
        if "headers" in given:
            given["headers"] = json.loads(kombu_json.dump(given["headers"], f"{where}: a header"))
        return cls.parse(given, where)

    @field_validator("priority", mode="before")
    @classmethod
    def _in_range(cls, value: object) -> object:
        return clamp(value) if isinstance(value, int) else value

    @field_validator("countdown", mode="before")
    @classmethod
    def _not_negative(cls, value: object) -> object:
        return max(value, 0) if isinstance(value, int | float) else value

    @field_validator("queue", mode="before")
    @classmethod
    def _by_name(cls, value: object) -> object:
        return getattr(value, "name", value)

    def apply(self, chain: Chain) -> None:
        """Headers and times apply to a chain's first nodes, and the other options to all."""
        for node in first_nodes(chain):
            self._apply_timing(node)
            node.headers = (self.headers or {}) | node.headers
        if semaphores := self.semaphores(chain[0].step):
            for semaphore in semaphores:  # its limit does not follow edits to its step's
                semaphore.pop("owner", None)
            if len(chain) > 1 or chain[0].kind != "step":
                raise DefinitionError(
                    "A lock or a limit goes on one step, or on the flow as a whole."
                )
            chain[0].semaphores = [*chain[0].semaphores, *semaphores]
        for node in all_nodes(chain):
            if self.queue and not node.pinned:
                node.queue, node.pinned = self.queue, True
            node.routing_key = node.routing_key or self.routing_key
            node.priority = node.priority if self.priority is None else self.priority
            node.time_limit = node.time_limit or self.time_limit
            node.soft_time_limit = node.soft_time_limit or self.soft_time_limit
            if self.rerun is not None:
                node.interrupted = "rerun" if self.rerun else "ask"

    def _apply_timing(self, node: Node) -> None:
        if node.kind in ("sleep", "approval"):
            if self.countdown or self.eta:
                raise DefinitionError(
                    f"{node.name}() takes no start time. Put a sleep() before it."
                )
        elif self.countdown:
            node.delay, node.at = self.countdown, None
        elif self.eta:
            node.delay, node.at = None, instant(self.eta)
        if isinstance(self.expires, datetime):
            node.expires = instant(self.expires)
        elif self.expires is not None:
            node.expires_in = self.expires - (self.countdown or 0)
