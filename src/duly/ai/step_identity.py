"""What tells the step of one `ask` from another: its return type, tool functions and step options.

These cannot be stored in a graph, so each combination of them is a registered step of its own.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, get_args


class StepIdentity(NamedTuple):
    text: str  # the same in every process, so the step's name is made from it
    bindings: list[object]  # what tells apart methods, closures and lambdas of the same name


def identity_of(
    returns: object, functions: list[Callable[..., Any]], options: Mapping[str, object]
) -> StepIdentity:
    names = [f"{x.__module__}.{x.__name__}" for x in functions]
    text = re.sub(r" at 0x[0-9a-f]+", "", repr([returns, names, sorted(options.items())]))
    return StepIdentity(text, [_binding(x) for x in (*functions, *_validators(returns))])


def _validators(hint: object) -> Iterator[Callable[..., object]]:
    for part in get_args(hint):
        if inspect.isfunction(function := getattr(part, "func", None)):
            yield function
        yield from _validators(part)


def _binding(function: Callable[..., object]) -> object:
    if inspect.ismethod(function):
        return function.__self__
    if not inspect.isfunction(function) or "<" not in function.__qualname__:
        return None
    code, captured = function.__code__, inspect.getclosurevars(function).nonlocals
    return code.co_code, code.co_consts, code.co_names, function.__defaults__, captured
