"""A simulation's deliveries, and the messages that quiet hours would hold."""

from dataclasses import dataclass
from typing import Any

from duly.delivery.dry_run import STAGES, DryRunDelivery
from duly.delivery.sending import Progress
from duly.runtime.attempt import Attempt


@dataclass
class Held:
    name: str
    channel: str
    since: float
    until: float


class _Delivery(DryRunDelivery):
    def __init__(self, value: Any, held: dict[tuple[str, str], Held]) -> None:
        super().__init__(value, [])
        self._held = held

    def report(self, name: str, progress: Progress, **line: str) -> None:
        super().report(name, progress, **line)
        if progress.state == "held" and progress.until:
            held = Held(self._run.name, name, self._now, progress.until)
            self._held.setdefault((self._run.key, name), held)


def deliver(attempt: Attempt, silent: bool, held: dict[tuple[str, str], Held]) -> Any:
    """Do one of the two steps of a delivery, and add to `held` what quiet hours keep back."""
    (value, *options), named = attempt.routine.load(attempt)
    return STAGES[attempt.node.step](_Delivery("" if silent else value, held), *options, **named)
