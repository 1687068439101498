"""A delivery in a run's outline: the stages that a person knows, without the nodes that join them."""

from dataclasses import replace

from duly.graph import Node
from duly.operations.history.views import StepView


def channels_of(node: Node) -> list[str]:
    """Return where a node delivers to, if it is the group that `deliver()` makes."""
    last = node.branches[0][-1] if node.kind == "group" and node.through else node
    return last.args[0] if last is not node and last.step == "duly.deliver" else []


def as_stages(
    rows: list[StepView], channels: list[str], depth: int, opens: str | None
) -> list[StepView]:
    """The step that decides on approval is shown only if the run stands still at it."""
    draft, approval, send = rows
    asked = approval.state not in ("pending", "skipped")
    stages = [
        (draft, "draft", not asked and draft.state in ("queued", "waiting", "failed")),
        (approval, "approve", asked),
        (send, f"deliver {', '.join(channels)}", True),
    ]
    shown = [replace(row, label=x, depth=depth, opens=None) for row, x, show in stages if show]
    return [replace(shown[0], opens=opens), *shown[1:]]
