"""Finds the steps and canvases that a function flow's code names, without running it.

A job's `needs`, and a simulation of a flow that has yet to run, go by these.
"""

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType

from celery.canvas import Signature

from duly.celery.canvas import compile_canvas
from duly.celery.registry import RegisteredFunction, RegisteredTask
from duly.errors import DefinitionError
from duly.graph import Chain


@lru_cache(maxsize=1024)
def mentions(flow: RegisteredFunction) -> list[Chain]:
    """Return them in the order of its code. Its helpers in the same package are read too."""
    package, chains = flow.function.__module__.partition(".")[0], list[Chain]()
    seen = set[int]()

    def read(value: object) -> None:
        if id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, RegisteredTask | Signature):
            with suppress(DefinitionError):  # the run says so, if it gets that far
                canvas = value if isinstance(value, Signature) else value.s()
                chains.append(compile_canvas(canvas, flow.name))
        elif isinstance(value, FunctionType) and value.__module__.partition(".")[0] == package:
            function = inspect.unwrap(value)
            names = dict(function.__globals__)
            with suppress(ValueError):  # a variable of the enclosing function is not yet set
                names |= inspect.getclosurevars(function).nonlocals
            for named in _values(function.__code__, names):
                read(named)

    read(flow.function)
    return chains


def _values(code: CodeType, names: dict[str, object]) -> Iterator[object]:
    value = None
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            yield (value := names.get(instruction.argval))
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(value, ModuleType):
            yield (value := vars(value).get(instruction.argval))
        elif isinstance(instruction.argval, CodeType):
            yield from _values(instruction.argval, names)
        else:
            value = None
