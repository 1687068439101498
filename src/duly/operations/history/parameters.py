"""What a job or a flow takes as its input, from the annotations of its first steps."""

from dataclasses import dataclass, field
from inspect import Parameter as Declared
from typing import Any, Literal

from pydantic import PydanticUserError

from duly.celery import registry
from duly.celery.canvas import contract_of
from duly.graph import Chain
from duly.graph.contracts import Contract
from duly.jobs.catalogue import Catalogue
from duly.jobs.job import find_flow

Kind = Literal["string", "integer", "number", "date", "choice", "json"]
WHOLE = ""  # the name of the one parameter of work that takes any value


@dataclass
class Parameter:
    name: str
    kind: Kind = "json"
    required: bool = False
    default: Any = None  # what it is if it is left out
    choices: list[Any] = field(default_factory=list)
    description: str | None = None


def parameters(catalogue: Catalogue, name: str) -> list[Parameter]:
    job = catalogue.find(name)
    policy, given = (job.policy, job.policy.input) if job else (None, None)
    flow = policy.flow if policy else name
    if policy and policy.on:
        return [Parameter(WHOLE, description=f"In place of an event of {policy.on}.")]
    if policy and policy.hydrate:
        return []
    if policy and policy.after:
        return [Parameter(WHOLE, description=f"In place of the output of {policy.after}.")]
    if not flow:
        return [] if policy and policy.command else [Parameter(WHOLE, default=given)]
    found = _of_chain(find_flow(catalogue.engine, flow).chain)
    if WHOLE in found or not isinstance(given, dict | None):
        return [Parameter(WHOLE, default=given)]
    for key in found.keys() & (given or {}).keys():
        found[key].default, found[key].required = (given or {})[key], False
    return list(found.values())


def _of_chain(chain: Chain) -> dict[str, Parameter]:
    node = next((node for node in chain if node.kind != "sleep"), None)
    if node and (node.immutable or node.kind == "wait"):
        return {}
    if node and node.kind == "group":
        return {name: x for branch in node.branches for name, x in _of_chain(branch).items()}
    if node and node.kind == "child" and not node.args:
        inner = _of_chain(registry.tasks[node.step].chain)
        return {name: x for name, x in inner.items() if name not in node.kwargs}
    contract = contract_of(node.step) if node and node.kind == "step" else None
    declared = list(contract.signature.parameters.values()) if contract else []
    named = (Declared.POSITIONAL_OR_KEYWORD, Declared.KEYWORD_ONLY)
    if not node or not contract or any(x.kind not in named for x in declared):
        return {WHOLE: Parameter(WHOLE)}
    return {
        x.name: _one(contract, x) for x in declared[len(node.args) :] if x.name not in node.kwargs
    }


def _one(contract: Contract, declared: Declared) -> Parameter:
    required = declared.default is declared.empty
    found = Parameter(declared.name, "json", required, None if required else declared.default)
    try:
        whole = contract.adapters[declared.name].json_schema()
    except (KeyError, PydanticUserError):  # it has no annotation, or one with no schema
        return found
    options = [x for x in whole.get("anyOf", [whole]) if x.get("type") != "null"]
    schema = options[0] if len(options) == 1 else {}
    schema = whole.get("$defs", {}).get(schema.get("$ref", "").rpartition("/")[2], schema)
    found.description = whole.get("description")
    found.choices = [True, False] if schema.get("type") == "boolean" else schema.get("enum", [])
    if found.choices:
        found.kind = "choice"
    elif schema.get("format") == "date":
        found.kind = "date"
    elif schema.get("type") in ("string", "integer", "number"):
        found.kind = schema["type"]
    return found
