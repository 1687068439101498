"""A recorded error, as far as an outside service may see it."""

import re
from typing import NamedTuple

from duly.ledger import Ledger
from duly.secrets import storable

_FRAME = re.compile(r'(?m)^[ |]*File "(.+)", line (\d+), in (.+)$')
_CHAINED = re.compile(r"(?m)^[ +]*(?:Exception Group )?Traceback \(most recent call last\):$")
# These quote a step's arguments, a prompt or a model's answer.
_QUOTING = (
    "InvalidValue",
    "ValidationError",
    "AgentFailed",
    "ModelRefused",
    "ContextOverflow",
    "CheckFailed",
    "MaxRetriesExceededError",
)
_WITHHELD = "The message may quote arguments or a prompt. `duly show` has it."


class Error(NamedTuple):
    module: str
    type: str
    message: str
    frames: list[tuple[str, int, str]]  # file, line and function; outermost first


def read_error(ledger: Ledger, run: str, stored: str | None) -> Error:
    try:
        record = ledger.values.read(run, stored) or {}
    except LookupError:  # the run has been deleted
        record = {}
    kind = record.get("type", "Error")
    own = _CHAINED.split(record.get("traceback", ""))[-1]  # its causes come before it
    frames = [(file, int(line), function) for file, line, function in _FRAME.findall(own)]
    message = _WITHHELD if kind in _QUOTING else storable(record.get("message", ""), 2000)
    return Error(record.get("module", "builtins"), kind, message, frames)
