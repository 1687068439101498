"""Names the step of an `ask` after what cannot travel in a graph: its type, functions and options."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, get_args


class Shape(NamedTuple):
    words: str  # the same in every process
    bindings: list[Any]  # what tells apart the functions that have the same words


def shape_of(
    returns: Any, functions: list[Callable[..., Any]], options: Mapping[str, Any]
) -> Shape:
    names = [f"{x.__module__}.{x.__name__}" for x in functions]
    words = re.sub(r" at 0x[0-9a-f]+", "", repr([returns, names, sorted(options.items())]))
    return Shape(words, [_binding(x) for x in (*functions, *_validators(returns))])


def _validators(hint: Any) -> Iterator[Callable[..., Any]]:
    for part in get_args(hint):
        if inspect.isfunction(function := getattr(part, "func", None)):
            yield function
        yield from _validators(part)


def _binding(function: Callable[..., Any]) -> Any:
    if inspect.ismethod(function):
        return function.__self__
    if not inspect.isfunction(function) or "<" not in function.__qualname__:
        return None
    code, captured = function.__code__, inspect.getclosurevars(function).nonlocals
    return code.co_code, code.co_consts, code.co_names, function.__defaults__, captured
