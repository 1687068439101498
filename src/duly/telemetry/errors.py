"""Reads a recorded error, leaving out what must not go to Sentry or to a trace collector."""

import re
from typing import NamedTuple

from duly.ledger import Ledger
from duly.plugins import ExtensionPoint
from duly.secrets import storable

_FRAME = re.compile(r'(?m)^[ |]*File "(.+)", line (\d+), in (.+)$')
_CHAINED = re.compile(r"(?m)^[ +]*(?:Exception Group )?Traceback \(most recent call last\):$")
# The messages of these errors may quote a step's input, so they are not sent out. A plug-in lists
# more such classes in `PRIVATE_ERRORS`, in its `errors.py`.
_PRIVATE = ("InvalidValue", "ValidationError", "CheckFailed", "MaxRetriesExceededError")
_private_errors = ExtensionPoint[type[Exception]]("errors", "PRIVATE_ERRORS", subclass_of=Exception)
"""Exception classes whose text is kept out of Sentry and traces."""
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
    last = _CHAINED.split(record.get("traceback", ""))[-1]  # its causes come before it
    frames = [(file, int(line), function) for file, line, function in _FRAME.findall(last)]
    private = kind in _PRIVATE or any(kind == x.__name__ for x in _private_errors.items)
    message = _WITHHELD if private else storable(record.get("message", ""), 2000)
    return Error(record.get("module", "builtins"), kind, message, frames)
