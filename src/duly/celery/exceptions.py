"""Turns a recorded error back into an exception, for `get()` and for errbacks."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import Any

from kombu.utils import json
from pydantic_core import PydanticCustomError, ValidationError

from duly.errors import StepExited, format_error
from duly.ledger.records import ErrorRecord


def rebuild(error: ErrorRecord) -> Exception:
    """Return an exception of the same class, with the same message, arguments and attributes.

    A class that this process has not imported is replaced by a subclass of its nearest base.
    The class's own __init__ is not called, since its arguments need not be those in `args`.
    """
    if "faults" in error:  # pydantic's, which can be neither subclassed nor made in the usual way
        faults: list[Any] = [
            x | {"type": PydanticCustomError(x["type"], x["msg"])} for x in error["faults"]
        ]
        return ValidationError.from_exception_data(
            error["title"], [x | {"loc": tuple(x["loc"])} for x in faults]
        )
    stored = json.loads(error.get("details", "{}"))
    args = stored.get("args", error.get("args") or [error["message"]])
    if "members" in error:
        args = [args[0], list(map(rebuild, error["members"]))]
    for kind in _classes(error):
        if not issubclass(kind, Exception):  # it would end the caller's program
            return StepExited(f"The step raised {format_error(error)}")
        with suppress(Exception):
            exception = _instantiate(kind, args, stored)
            same = kind.__qualname__ == error["type"] and _has_message(exception, error["message"])
            return exception if same else _instantiate(_subclass(kind, error), args, stored)
    return _instantiate(_subclass(Exception, error), args, stored)


def _classes(error: ErrorRecord) -> Iterator[type[BaseException]]:
    for module, name in [(error["module"], error["type"]), *error.get("bases", ())]:
        with suppress(KeyError, AttributeError):
            found = reduce(getattr, name.split("."), sys.modules[module])
            if isinstance(found, type) and issubclass(found, BaseException):
                yield found


def _instantiate(kind: type[Exception], args: list[object], stored: dict[str, Any]) -> Exception:
    built_in: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    exception: Exception = built_in.__new__(kind, *args)
    built_in.__init__(exception, *args)
    vars(exception).update(stored.get("attributes", {}))
    return exception


def _has_message(exception: Exception, message: str) -> bool:
    with suppress(Exception):
        return str(exception) == message
    return False


def _subclass(base: type[Exception], error: ErrorRecord) -> type[Exception]:
    members = {"__module__": error["module"], "__str__": lambda _: error["message"]}
    return type(error["type"].rpartition(".")[2], (base,), members)
