"""How a plug-in tells `duly simulate` of its steps that pay for a call, such as one to a model.

Its `estimates.py` lists a function in `ESTIMATORS`. That is given a node and the workspace's settings,
and returns None for any node that is not the plug-in's own.
"""

from collections.abc import Callable
from dataclasses import dataclass

from duly.config.snapshot import Snapshot
from duly.graph import Node
from duly.plugins import ExtensionPoint


@dataclass(frozen=True)
class PaidCall:
    """What a node would do. Its cost is reserved first, so a budget can stop it."""

    model: str  # what it is billed under
    # These two serve a job with neither past runs nor an `estimate`.
    seconds: float
    price: Callable[[], float | None]  # gives dollars, or None if the price is unknown
    time_limit: float | None = None  # one that the step enforces by itself
    transient_error: type[Exception] = ConnectionError  # what `--failure-rate` raises in it


_estimators = ExtensionPoint[Callable[[Node, Snapshot], PaidCall | None]]("estimates", "ESTIMATORS")


def paid_call(node: Node, config: Snapshot) -> PaidCall | None:
    return next(filter(None, (estimate(node, config) for estimate in _estimators.items)), None)
