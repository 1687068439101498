"""Finds, when a flow is defined, outputs that the next step could never accept.

Values travel as JSON, so two annotations fit if some JSON satisfies both of their schemas.
Only a definite mismatch is refused; anything doubtful is left to validation at run time.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from pydantic import PydanticUserError

from duly.errors import DefinitionError, InvalidValue
from duly.graph.contracts import Contract, dump
from duly.graph.nodes import Chain, Node

Schema = dict[str, Any]
Lookup = Callable[[str], Contract | None]
_MAX_DEPTH = 6  # recursive models would have no end


@dataclass(frozen=True)
class ValueType:
    """What is known of a value: its schema, the step that made it, and its type in words."""

    schema: Schema = field(default_factory=dict)
    source: str = ""
    label: str = "Any"


def check(chain: Chain, contract_of: Lookup) -> None:
    """Raise DefinitionError if a step in `chain` cannot take what comes to it."""
    _check_chain(chain, None, contract_of)


def _check_chain(chain: Chain, value: ValueType | None, contract_of: Lookup) -> ValueType:
    """Pass a value along a chain. None stands for the run's arguments, which are not known yet."""
    for node in chain:
        output = _output(node, value, contract_of)
        for undo in node.undo:
            _check_chain(undo, output or ValueType(), contract_of)
        value = output
    return value or ValueType()


def _output(node: Node, value: ValueType | None, contract_of: Lookup) -> ValueType | None:
    if node.kind in ("sleep", "approval"):
        return value
    if node.kind == "each":
        part = _check_chain(node.branches[0], _item(node, value or ValueType()), contract_of)
        if node.keeps_errors:
            part = ValueType({}, part.source, f"{part.label} | ItemError")
        listed = ValueType(
            {"type": "array", "items": part.schema}, part.source, f"list[{part.label}]"
        )
        return part if node.batch else listed
    if contract := contract_of(node.step):
        _check_call(node, value, contract)
    if node.kind not in ("group", "branch", "first"):
        return _type_of(contract, "return") if contract else ValueType(source=node.name)
    parts = [_check_chain(branch, value, contract_of) for branch in node.branches]
    schemas = [part.schema for part in parts]
    sources = ", ".join(dict.fromkeys(part.source for part in parts))
    label = " | ".join(dict.fromkeys(part.label for part in parts))
    if node.kind == "first":
        pair = {"type": "array", "prefixItems": [{"type": "string"}, {"anyOf": schemas}]}
        return ValueType(pair, sources, f"tuple[str, {label}]")
    if node.kind == "branch":
        passes_on = node.cases == [True] and len(parts) == 1
        return ValueType({} if passes_on else {"anyOf": schemas}, sources, label)
    listed = ValueType({"type": "array", "prefixItems": schemas}, sources, f"list[{label}]")
    return value if node.through else listed


def _item(node: Node, value: ValueType) -> ValueType:
    if node.immutable:
        return ValueType()
    if not _fits(value.schema, {"type": "array"}):
        raise DefinitionError(
            f"{value.source} returns {value.label}, but {node.name} needs a list."
        )
    if node.batch:
        return value
    items = [item for option in _options(value.schema) for item in _items(option)]
    return ValueType({"anyOf": items} if items else {}, value.source, f"the items of {value.label}")


def _check_call(node: Node, value: ValueType | None, contract: Contract) -> None:
    if node.spread:
        return
    piped = value is not None and not node.immutable
    whole = value is not None or node.immutable
    try:
        parameters = contract.match(piped + len(node.args), list(node.kwargs), whole=whole)
        # The run's arguments go first, so the places of a first step's own are not known yet.
        skip = 0 if whole else len(node.args)
        given = [*node.args, *node.kwargs.values()]
        for parameter, argument in zip(parameters[piped + skip :], given[skip:], strict=True):
            contract.load_one(parameter, dump(argument, parameter))
    except InvalidValue as error:
        message = f"{str(error).rstrip('.')}."
        if value and piped:
            message += (
                f" Its first argument is the output of {value.source}; .si() leaves that out."
            )
        raise DefinitionError(message) from None
    if not (value and piped):
        return
    if not _fits(value.schema, (wanted := _type_of(contract, parameters[0])).schema):
        raise DefinitionError(
            f"{value.source} gives {value.label}, which cannot fit {parameters[0]}: {wanted.label} "
            f"of {contract.name}. Change one annotation, or use .si() to leave the value out."
        )


@lru_cache(maxsize=1024)
def _type_of(contract: Contract, name: str) -> ValueType:
    if name not in contract.adapters:
        return ValueType(source=contract.name)
    try:
        schema = contract.adapters[name].json_schema(
            mode="serialization" if name == "return" else "validation"
        )
    except PydanticUserError:
        schema = {}
    _resolve_refs(schema, schema.get("$defs", {}), contract.name)
    hint = contract.annotations[name]
    label = hint.__name__ if inspect.isclass(hint) else str(hint).replace("typing.", "")
    return ValueType(schema, contract.name, label.replace("NoneType", "None"))


def _resolve_refs(part: object, definitions: Schema, step: str) -> None:
    """Point each reference at the schema that it names, so that parts stand on their own."""
    if isinstance(part, dict):
        if part.get("writeOnly") is True:
            raise DefinitionError(
                f"Step {step!r} passes a secret, which the ledger would store as asterisks. "
                "Read it from the environment inside the step instead."
            )
        for inner in list(part.values()):
            _resolve_refs(inner, definitions, step)
        if isinstance(part.get("$ref"), str):
            part["anyOf"] = [definitions[part.pop("$ref").rpartition("/")[2]]]
    elif isinstance(part, list):
        for inner in part:
            _resolve_refs(inner, definitions, step)


def _options(schema: Schema) -> Iterator[Schema]:
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        for choice in choices:
            yield from _options(choice)
    else:
        yield schema


def _items(array: Schema) -> list[Schema]:
    return array.get("prefixItems") or ([array["items"]] if "items" in array else [])


def _fits(given: Schema, wanted: Schema, depth: int = 0) -> bool:
    return depth > _MAX_DEPTH or any(
        _fits_one(one, other, depth + 1) for one in _options(given) for other in _options(wanted)
    )


def _fits_one(given: Schema, wanted: Schema, depth: int) -> bool:
    kinds = {given.get("type"), wanted.get("type")}
    if None in kinds or kinds <= {"integer", "number"}:
        return True
    if len(kinds) > 1:
        # A timestamp is a valid datetime, and a number a valid timedelta.
        return given["type"] in ("integer", "number") and wanted.get("format") in (
            "date-time",
            "duration",
        )
    if kinds == {"string"}:  # bytes travel as Base64, which is not their text
        formats = {given.get("format"), wanted.get("format")}
        return "base64url" not in formats or len(formats) == 1
    if kinds == {"array"}:
        if "prefixItems" in given and "prefixItems" in wanted:
            pairs = zip(given["prefixItems"], wanted["prefixItems"], strict=False)
            return all(_fits(one, other, depth) for one, other in pairs)
        return all(_fits(item, {"anyOf": _items(wanted)}, depth) for item in _items(given))
    if kinds == {"object"}:
        return _fields_fit(given, wanted, depth)
    return True


def _fields_fit(given: Schema, wanted: Schema, depth: int) -> bool:
    known, rest = given.get("properties", {}), given.get("additionalProperties")
    if not all(rest or name in known for name in wanted.get("required", ())):
        return False
    values = wanted.get("additionalProperties")
    if isinstance(rest, dict) and isinstance(values, dict) and not _fits(rest, values, depth):
        return False
    fields = wanted.get("properties", {})
    return all(_fits(known[name], fields[name], depth) for name in known.keys() & fields.keys())
