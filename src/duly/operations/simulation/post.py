"""The real delivery, with its approvals, quiet hours and lines, to channels that send nothing."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from duly.delivery import steps
from duly.delivery.courier import Courier, Progress
from duly.delivery.sender import Sender
from duly.errors import UsageError
from duly.runtime.attempt import Attempt

STAGES: dict[str, Callable[..., Any]] = {
    steps.draft.name: steps.needs_approval,
    steps.send.name: steps.carry,
}


@dataclass
class Held:
    name: str
    channel: str
    since: float
    until: float


class _Nobody(Sender):
    public = False

    @property
    def is_public(self) -> bool:
        return self.public

    def send(self, parts: list[str], index: int, key: str) -> None:
        return None


class _Courier(Courier):
    def __init__(self, value: Any, held: dict[tuple[str, str], Held]) -> None:
        super().__init__(value)
        self._held = held

    def sender(self, name: str) -> Sender:
        nobody = _Nobody(name, channel := self.settings.channel(name), self._message)
        nobody.public = channel.public
        if channel.url and not (channel.own or channel.public):
            with suppress(UsageError):  # only its URL, if that is set, says whether it is mail
                nobody.public = super().sender(name).is_public
        return nobody

    def report(self, name: str, progress: Progress, **line: str) -> None:
        super().report(name, progress, **line)
        if progress.state == "held" and progress.until:
            held = Held(self._run.name, name, self._now, progress.until)
            self._held.setdefault((self._run.key, name), held)


def deliver(attempt: Attempt, silent: bool, held: dict[tuple[str, str], Held]) -> Any:
    """Do one of the two steps of a delivery, and add to `held` what quiet hours keep back."""
    (value, *options), named = attempt.routine.load(attempt)
    return STAGES[attempt.node.step](_Courier("" if silent else value, held), *options, **named)
