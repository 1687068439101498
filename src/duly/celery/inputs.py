"""Checks a run's arguments against its first steps, so that bad input is refused at the call."""

from collections.abc import Mapping, Sequence
from typing import Any

from celery import Celery
from pydantic_core import from_json, to_json

from duly.celery import dialect, registry
from duly.celery.canvas import contract_of
from duly.celery.steps import Step
from duly.errors import InvalidValue
from duly.graph import Chain, Node
from duly.graph.nodes import first_nodes
from duly.runtime.routing import items_of, only_argument

Call = tuple[Sequence[Any], Mapping[str, Any]]


def check(
    app: Celery, chain: Chain, given: Call, arguments: bytes, *, adopts: bool, naming: bool
) -> dict[str, Any]:
    """Check a call, and the JSON of it that is in `arguments`.

    With `naming`, return the arguments by name, for the keys of the run's locks and limits.
    """
    args, kwargs = from_json(arguments)
    named = {**kwargs, **_Checker(app, adopts, naming).chain(chain, args, kwargs)}
    if list(given[0]) != args or given[1] != kwargs:
        _check_arrival(chain, *given)
    return named


def _check_arrival(chain: Chain, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Refuse arguments that JSON has changed, unless the steps' annotations change them back."""
    for node in first_nodes(chain):
        task = None if node.immutable else registry.tasks.get(node.step)
        if node.kind == "each" and not node.immutable:
            items = list(only_argument(list(args), dict(kwargs)))
            for item in [items] if node.batch else items:
                _check_arrival(node.branches[0], [item], {})
        elif isinstance(task, Step) and not task.is_built_in:
            task.contract.check_arguments(args, kwargs)
        elif task and node.kind == "child":
            _check_arrival(task.chain, args, kwargs)


class _Checker:
    def __init__(self, app: Celery, adopts: bool, naming: bool) -> None:
        self._app = app
        self._adopts, self._naming = adopts, naming

    def _write(self, value: Any) -> bytes:
        return dialect.to_plain(to_json(value)) if self._adopts else to_json(value)

    def chain(self, chain: Chain, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        node = next((node for node in chain if node.kind not in ("sleep", "approval")), None)
        if node is None or node.immutable or node.kind == "wait":
            return {}
        if node.kind == "each":
            items_of(node.name, only_argument(list(args), dict(kwargs)))
            return {}
        if node.kind == "group":
            found = [self.chain(branch, args, kwargs) for branch in node.branches]
            return {name: value for named in found for name, value in named.items()}
        args, kwargs = [*args, *node.args], {**node.kwargs, **kwargs}
        if node.kind == "child":
            return self.chain(registry.tasks[node.step].chain, args, kwargs)
        if contract := contract_of(node.step):
            texts = {name: self._write(value) for name, value in kwargs.items()}
            loaded = contract.load(list(map(self._write, args)), texts)
            return contract.named(*loaded) if self._naming else {}
        return self._adopted(node, args, kwargs)

    def _adopted(
        self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Only the number and names of the arguments are checked, as Celery does."""
        task = self._app.tasks.get(node.step)
        if task is None or not task.typing:
            return {}
        contract = dialect.Contract(task.name, task.run)
        try:
            contract.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidValue(f"Bad input for {task.name}: {error}") from None
        return contract.named(args, kwargs)
