"""Checks a run's arguments against its first steps, so that bad input is refused at the call."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from celery import Celery
from pydantic_core import from_json, to_json

from duly.celery import kombu_json, registry
from duly.errors import InvalidValue
from duly.graph import Chain, Node
from duly.worker.attempt import Arguments
from duly.worker.control_flow import items_of, only_argument

Call = tuple[Sequence[Any], Mapping[str, Any]]
_contract = lru_cache(maxsize=1024)(kombu_json.Contract)


def check(
    app: Celery, chain: Chain, given: Call, as_json: bytes, *, adopts: bool, by_name: bool
) -> dict[str, Any]:
    """Check a call. With `by_name`, return its arguments by the names of their parameters."""
    args, kwargs = from_json(as_json)
    is_changed = list(given[0]) != args or given[1] != kwargs
    named = dict(kwargs)
    for node, call in receivers(chain, args, kwargs):
        if node.kind == "each":
            items_of(node.name, only_argument(*call))
        elif contract := registry.contract_of(node.step):
            write = _write_plain if adopts else to_json
            texts = {name: write(value) for name, value in call[1].items()}
            loaded = contract.load(list(map(write, call[0])), texts)
            named |= contract.named(*loaded) if by_name else {}
        else:
            named |= _check_plain_task(app, node, *call)
        if is_changed:
            _check_restored(node, *given)
    return named


def receivers(
    chain: Chain, args: list[object], kwargs: dict[str, object]
) -> Iterator[tuple[Node, Arguments]]:
    """Yield each step or `each` that gets a chain's input, with all of its arguments."""
    node = next((node for node in chain if node.kind not in ("sleep", "approval")), None)
    if node is None or node.immutable or node.kind == "wait":
        return
    args, kwargs = [*args, *node.args], {**node.kwargs, **kwargs}
    if node.kind in ("group", "first"):
        for branch in node.branches:
            yield from receivers(branch, args, kwargs)
    elif node.kind == "child":
        yield from receivers(registry.tasks[node.step].chain, args, kwargs)
    else:
        yield node, (args, kwargs)


def _write_plain(value: object) -> bytes:
    return kombu_json.to_plain(to_json(value))


def _check_plain_task(
    app: Celery, node: Node, args: list[object], kwargs: dict[str, object]
) -> dict[str, object]:
    """Only the number and names of the arguments are checked, as Celery does."""
    task = app.tasks.get(node.step)
    if task is None or not task.typing:
        return {}
    contract = _contract(task.name, task.run)
    try:
        contract.signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InvalidValue(f"Bad input for {task.name}: {error}") from None
    return contract.named(args, kwargs)


def _check_restored(node: Node, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    """Refuse arguments that JSON has changed, unless the step's annotations change them back."""
    task = registry.tasks.get(node.step)
    if node.kind == "each":
        items = list(only_argument(list(args), dict(kwargs)))
        for inner, _ in receivers(node.branches[0], [], {}):
            for item in [items] if node.batch else items:
                _check_restored(inner, [item], {})
    elif task and not task.is_built_in and (contract := registry.contract_of(node.step)):
        contract.check_arguments(args, kwargs)
