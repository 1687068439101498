"""What a job or a flow takes as its input, from the annotations of its first steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from inspect import Parameter as Declared
from typing import Any, Literal

from pydantic import PydanticUserError

from duly.celery import registry
from duly.celery.flows import find_flow
from duly.celery.registry import contract_of
from duly.graph import Chain
from duly.graph.contracts import Contract
from duly.jobs.registry import JobRegistry
from duly.web.dashboard import forms

Kind = Literal["string", "integer", "number", "date", "choice", "json"]
WHOLE = ""  # the name of a parameter that stands for the whole input


@dataclass
class Parameter:
    name: str
    kind: Kind = "json"
    required: bool = False
    default: Any = None
    choices: list[Any] = field(default_factory=list)
    description: str | None = None


def parameters(jobs: JobRegistry, name: str) -> list[Parameter]:
    job = jobs.find(name)
    policy, given = (job.policy, job.policy.input) if job else (None, None)
    flow = policy.flow if policy else name
    if policy and policy.trigger:
        return [
            Parameter(
                WHOLE,
                description="In place of the event that starts it.",
            )
        ]
    if policy and policy.hydrate:
        return []
    if policy and policy.after:
        return [Parameter(WHOLE, description=f"In place of the output of {policy.after}.")]
    if not flow:
        return [] if policy and policy.command else [Parameter(WHOLE, default=given)]
    found = _of_chain(find_flow(jobs.engine, flow).chain)
    if WHOLE in found or not isinstance(given, dict | None):
        return [Parameter(WHOLE, default=given)]
    for key in found.keys() & (given or {}).keys():
        found[key].default, found[key].required = (given or {})[key], False
    return list(found.values())


def _of_chain(chain: Chain) -> dict[str, Parameter]:
    node = next((node for node in chain if node.kind != "sleep"), None)
    if node and (node.immutable or node.kind == "wait"):
        return {}
    if node and node.kind in ("group", "first"):
        return {name: x for branch in node.branches for name, x in _of_chain(branch).items()}
    if node and node.kind == "child" and not node.args:
        inner = _of_chain(registry.tasks[node.step].chain)
        return {name: x for name, x in inner.items() if name not in node.kwargs}
    contract = contract_of(node.step) if node and node.kind in ("step", "function") else None
    declared = list(contract.signature.parameters.values()) if contract else []
    named = (Declared.POSITIONAL_OR_KEYWORD, Declared.KEYWORD_ONLY)
    if not node or not contract or any(x.kind not in named for x in declared):
        return {WHOLE: Parameter(WHOLE)}
    return {
        x.name: _parameter(contract, x)
        for x in declared[len(node.args) :]
        if x.name not in node.kwargs
    }


def _parameter(contract: Contract, declared: Declared) -> Parameter:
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


def read_form(parameters: Sequence[Parameter], form: Mapping[str, str]) -> Any:
    """Return a run's input from a form. A field that is left blank keeps its default."""
    values = {}
    for parameter in parameters:
        if text := forms.lines(form.get(f"input.{parameter.name}", "")):
            read = forms.as_number if parameter.kind in ("integer", "number") else forms.as_json
            is_text = parameter.kind in ("string", "date")
            values[parameter.name] = text if is_text else read(text, parameter.name or "The input")
    return values.get(WHOLE, values or None)
