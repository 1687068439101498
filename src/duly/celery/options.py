"""What `.set()` may say of a signature, and what that does to its nodes."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, Self

from pydantic import field_validator

from duly.errors import DefinitionError
from duly.graph import Chain, Node
from duly.graph.nodes import first_nodes
from duly.policies.durations import Duration, TimeLimit, instant
from duly.policies.gates import Admission

# Options about how a message is sent, or what is kept of it. Without one they change nothing.
_MOOT = frozenset(
    {"producer", "connection", "publisher", "retry", "retry_policy", "compression", "shadow"}
    | {"ignore_result", "add_to_parent", "result_cls", "task_type", "router", "route_name"}
    | {"delivery_mode", "mandatory", "immediate", "reply_to", "root_id", "parent_id"}
    | {"argsrepr", "kwargsrepr"}
)
_ALREADY_SO = {"serializer": "json", "headers": {"celery_beat_task": True}}
_INSTEAD = {
    "task_id": "A step's id comes from its run's: give task_id to the flow's apply_async().",
    "serializer": "Values travel as JSON.",
    **dict.fromkeys(("exchange", "routing_key"), "Name the queue instead, with queue=."),
    **dict.fromkeys(("headers", "stamped_headers"), "A step has no message: pass an argument."),
}


def that_matter(options: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Return the options that ask for something. Refuse Celery's that only a message can honour."""
    asked = {
        name: value
        for name, value in options.items()
        if name not in _MOOT and value not in (None, [], {}, _ALREADY_SO.get(name))
    }
    for name in filter(_INSTEAD.__contains__, asked):
        raise DefinitionError(f"{where} cannot honour {name}={asked[name]!r}. {_INSTEAD[name]}")
    return asked


class Options(Admission):
    time_limit: TimeLimit | None = None
    soft_time_limit: TimeLimit | None = None
    countdown: Duration | None = None
    eta: datetime | None = None
    expires: Duration | datetime | None = None
    rerun: bool | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any], where: str) -> Self:
        return cls.parse(that_matter(options, where), where)

    @field_validator("countdown", mode="before")
    @classmethod
    def _the_past_is_now(cls, value: Any) -> Any:
        return max(value, 0) if isinstance(value, int | float) else value

    @field_validator("queue", mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        return getattr(value, "name", value)

    def apply(self, chain: Chain) -> None:
        """The options of time go to the start of a chain, and the rest to all of it."""
        for node in first_nodes(chain):
            self._time(node)
        # They are this signature's own, and do not follow a change to its step's limits.
        if gates := [x if x.get("lock") else x | {"own": True} for x in self.gates(chain[0].step)]:
            if len(chain) > 1 or chain[0].kind != "step":
                raise DefinitionError(
                    "A lock or a limit goes on one step, or on the flow as a whole."
                )
            chain[0].gates = [*chain[0].gates, *gates]
        for node in _everything(chain):
            if self.queue and not node.pinned:
                node.queue, node.pinned = self.queue, True
            node.priority = node.priority if self.priority is None else self.priority
            node.time_limit = node.time_limit or self.time_limit
            node.soft_time_limit = node.soft_time_limit or self.soft_time_limit
            if self.rerun is not None:
                node.interrupted = "rerun" if self.rerun else "ask"

    def _time(self, node: Node) -> None:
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


def _everything(chain: Chain) -> Iterator[Node]:
    for node in chain:
        yield node
        for branch in node.branches:
            yield from _everything(branch)
