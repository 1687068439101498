"""The OpenAPI document, made from the operations' signatures."""

from collections.abc import AsyncIterator
from dataclasses import make_dataclass
from importlib.metadata import version
from typing import Any, get_origin

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, JsonSchemaValue
from pydantic_core import core_schema

from duly.api.operation import IN_TEXT, Operation
from duly.api.operations import OPERATIONS
from duly.api.routes import PREFIX
from duly.ledger.updates import Update
from duly.operations.problem_details import ProblemDetails
from duly.operations.views import RUN_EXTENSIONS

Json = dict[str, Any]
_ERRORS = {
    401: "The token is missing, wrong, expired or revoked.",
    403: "The token does not allow this.",
    404: "Nothing that the token can see has that name or id.",
    409: "It does not fit the present state, or the idempotency key is another run's.",
    413: "The body is too large.",
    422: "An argument is wrong. `field` names it.",
    429: "The token's requests come too fast. See Retry-After.",
    503: "The ledger cannot be reached, or is full. See Retry-After.",
}


class Schemas(GenerateJsonSchema):
    """Leaves out what only adds noise, to a generated client or to a model's context."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        found = super().default_schema(schema)
        return {k: x for k, x in found.items() if k != "default" or x not in (None, [], {})}

    def field_is_required(self, field: Any, total: bool) -> bool:
        """A result has every one of its fields."""
        return self.mode == "serialization" or super().field_is_required(field, total)


def document() -> Json:
    added = [pair for x in RUN_EXTENSIONS.items for pair in x.field_types.items()]
    types: list[tuple[str, JsonSchemaMode, Any]] = [
        ("problem", "serialization", ProblemDetails),
        ("update", "serialization", Update),
        ("added", "serialization", make_dataclass("Added fields", added)),
    ]
    for name, operation in OPERATIONS.items():
        if "body" in operation.places.values():
            types.append((name, "validation", operation.model("body")))
        if not _is_stream(operation):
            types.append((name, "serialization", operation.hints["return"]))
    schemas, shared = TypeAdapter.json_schemas(
        [(key, mode, TypeAdapter(kind)) for key, mode, kind in types],
        ref_template="#/components/schemas/{model}",
        schema_generator=Schemas,
    )
    components = shared["$defs"]
    more = components.pop(schemas["added", "serialization"]["$ref"].rpartition("/")[2])
    components["RunView"]["properties"] |= more["properties"]
    components["RunView"]["required"] += more.get("required", [])
    for name, schema in components.items():
        schema["title"] = name  # generators name classes by it, and every Page[...] has the same
    paths: dict[str, Json] = {}
    for each in OPERATIONS.values():
        paths.setdefault(PREFIX + each.path, {})[each.method.lower()] = _entry(each, schemas)
    errors = {"application/problem+json": {"schema": schemas["problem", "serialization"]}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "duly", "version": version("duly")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "responses": {
                f"Error{status}": {"description": text, "content": errors}
                for status, text in _ERRORS.items()
            },
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _is_stream(operation: Operation) -> bool:
    return get_origin(operation.hints["return"]) is AsyncIterator


def _entry(operation: Operation, schemas: dict[tuple[str, JsonSchemaMode], Json]) -> Json:
    summary, _, more = operation.description.partition("\n\n")
    if _is_stream(operation):
        # OpenAPI 3.1 cannot describe a stream's events, so this is the field that 3.2 has for it.
        data: Json = {"contentMediaType": "application/json"}
        data |= {"contentSchema": schemas["update", "serialization"]}
        event = {"type": "object", "properties": {"data": {"type": "string", **data}}}
        content: Json = {"text/event-stream": {"schema": {"type": "string"}, "x-itemSchema": event}}
    else:
        content = {"application/json": {"schema": schemas[operation.name, "serialization"]}}
    entry: Json = {
        "operationId": operation.name,
        "tags": [operation.function.__module__.rpartition(".")[2]],
        "summary": summary,
        "description": f"{more} It needs the scope `{operation.scope}`.".strip(),
        "parameters": _parameters(operation),
        "responses": {str(operation.status): {"description": "Done.", "content": content}}
        | {str(status): {"$ref": f"#/components/responses/Error{status}"} for status in _ERRORS},
    }
    if body := schemas.get((operation.name, "validation")):
        required = any(x.is_required() for x in operation.model("body").model_fields.values())
        entry["requestBody"] = {
            "required": required,
            "content": {"application/json": {"schema": body}},
        }
    return entry


def _parameters(operation: Operation) -> list[Json]:
    whole = operation.model(*IN_TEXT).model_json_schema(schema_generator=Schemas)
    found = []
    for name, schema in whole["properties"].items():
        place = operation.places[name]
        # A URL has no null: such a parameter is left out.
        schema |= next((x for x in schema.pop("anyOf", []) if x["type"] != "null"), {})
        found.append(
            {
                "name": name.title().replace("_", "-") if place == "header" else name,
                "in": place,
                "required": name in whole.get("required", []),
                "description": schema.pop("description", ""),
                "schema": schema,
            }
        )
    return found
