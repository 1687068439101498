"""`remember`: a job keeps its last outputs in its state, and its prompt is given them."""

from datetime import datetime
from typing import TypedDict

from pydantic_core import to_json

from duly.celery.steps import step
from duly.jobs.run_info import slot_time
from duly.jobs.silence import is_silent
from duly.secrets import redact
from duly.worker.context import current_run

_KEY = "duly.outputs"
_BYTES = 56_000  # of all the texts as JSON, since a value of the state has at most 64 KiB
_TIME = "%Y-%m-%d %H:%M"
_CUT = "\n[the rest is left out]"


class Output(TypedDict):
    run: str
    time: str
    text: str


def earlier_outputs(count: int, before: datetime | None = None) -> list[Output]:
    """Return what the job's last successful runs put out, oldest first."""
    run = current_run()
    outputs = [x for x in run.state.get(_KEY, []) if x["run"] != run.id]
    return [x for x in outputs if not before or x["time"] < before.strftime(_TIME)][-count:]


@step(name="duly.remember")
def remember(count: int) -> None:
    run = current_run()
    if is_silent(output := run.value, from_model=True):
        return
    text = redact(output if isinstance(output, str) else to_json(output).decode())
    latest = Output(run=run.id, time=slot_time().strftime(_TIME), text=text)
    outputs = [*earlier_outputs(count), latest][-count:]
    run.state[_KEY] = [x | {"text": _within(x["text"], _BYTES // count)} for x in outputs]


def _within(text: str, limit: int) -> str:
    while (size := len(to_json(text))) > limit:
        text = text[: len(text) * limit // size - 2 * len(_CUT)] + _CUT
    return text
