"""Checks a payload against a pydantic model or a JSON Schema, and keeps what that declares."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json

from duly import extras
from duly.config.base import explain
from duly.config.files import read_text
from duly.config.imports import import_object
from duly.errors import DefinitionError, InvalidValue

# Returns the payload, and the same without defaults. Repeats are recognised by the second, since a
# default may differ each time.
Schema = Callable[[Any], tuple[Any, Any]]


def load(given: str | dict[str, Any], root: Path) -> Schema:
    if isinstance(given, dict):
        return _json_schema(given)
    if not given.endswith(".json"):
        return _model(given)
    try:
        return _json_schema(json.loads(read_text(root / given, given)))
    except json.JSONDecodeError as error:
        raise DefinitionError(f"{given} is not JSON: {error}.") from None


def _model(name: str) -> Schema:
    model = import_object(name, "schema")
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise DefinitionError(f"schema = {name!r} is neither a pydantic model nor a .json file.")

    def check(body: object) -> tuple[object, object]:
        try:
            value = model.model_validate_json(to_json(body))
        except ValidationError as error:
            raise InvalidValue(f"The payload does not fit its schema: {explain(error)}.") from None
        options: dict[str, Any] = {"mode": "json", "by_alias": True, "round_trip": True}
        given = value.model_dump(exclude_unset=True, **options)
        return value.model_dump(**options), given

    return check


def _json_schema(schema: Any) -> Schema:
    if not extras.is_installed("jsonschema"):
        raise DefinitionError(f"A JSON Schema needs `{extras.install_command('jsonschema')}`.")
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry

    kind = validators.validator_for(schema, Draft202012Validator)
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        raise DefinitionError(f"`schema` is not a JSON Schema: {error.message}.") from None
    validator = kind(schema, registry=Registry())  # an empty one, or it would fetch a $ref

    def parts(inner: object, seen: tuple[int, ...] = ()) -> Iterator[dict[str, Any]]:
        """Yield a schema, and those that it includes by $ref, allOf and the like."""
        if isinstance(inner, dict) and id(inner) not in seen:
            yield inner
            others = [x for word in ("allOf", "anyOf", "oneOf") for x in inner.get(word, ())]
            others += [inner.get("then"), inner.get("else"), _referred(schema, inner.get("$ref"))]
            for other in others:
                yield from parts(other, (*seen, id(inner)))

    def declared(value: object, schemas: list[object]) -> object:
        """Drop the properties that none of the schemas declares."""
        if not isinstance(value, dict | list) or not schemas:
            return value
        found = [part for inner in schemas for part in parts(inner)]
        if isinstance(value, list):
            items = [part["items"] for part in found if "items" in part]
            return [declared(item, items) for item in value]
        tables = [part["properties"] for part in found if "properties" in part]
        is_open = not tables or any(
            part.get("additionalProperties", False) is not False or "patternProperties" in part
            for part in found
        )
        inside = {name: [table[name] for table in tables if name in table] for name in value}
        return {k: declared(v, inside[k]) for k, v in value.items() if inside[k] or is_open}

    def check(body: Any) -> tuple[object, object]:
        if error := next(validator.iter_errors(body), None):
            where = ".".join(map(str, error.absolute_path)) or "the body"
            raise InvalidValue(
                f"The payload does not fit its schema: {where}: {error.message[-200:]}."
            )
        return (kept := declared(body, [schema])), kept

    for reference in _references(schema):
        _referred(schema, reference)
    return check


def _references(value: object) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("$ref"), str):
        yield value["$ref"]
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _references(inner)


def _referred(schema: object, reference: str | None) -> object:
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    if reference is None:
        return None
    try:
        resolver = Registry[Any]().resolver_with_root(DRAFT202012.create_resource(schema))
        return resolver.lookup(reference).contents
    except Unresolvable:
        raise DefinitionError(
            f"`schema` refers to {reference!r}, which is not in it. Copy that under $defs."
        ) from None
