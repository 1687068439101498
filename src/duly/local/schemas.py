"""JSON Schemas of `beat/` and `policies/`, with which editors complete and check those files."""

import json
from pathlib import Path
from types import GenericAlias
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from duly.config.settings import Settings
from duly.jobs.policy import JobPolicy

_SHAPES: dict[str, Any] = {
    "beat": GenericAlias(dict, (str, JobPolicy.with_plugins())),
    "policies": Settings.with_plugins(),
}
_SHORTHAND = ["string", "number", "boolean", "array"]
_RULE = '[[rule]]\ninclude = ["{0}/**/*.toml"]\nschema.path = ".duly/{0}.schema.json"\n'
# Taplo is the TOML language server, and runs inside VS Code's Even Better TOML.
TAPLO = "# Editors check these files as you type. `duly init` and `duly up` write the schemas.\n"
TAPLO += "\n".join(map(_RULE.format, _SHAPES))


class _ForToml(GenerateJsonSchema):
    """A loose schema: an editor must never reject a file that duly accepts."""

    schema_dialect = "http://json-schema.org/draft-07/schema#"

    def function_before_schema(
        self, schema: core_schema.BeforeValidatorFunctionSchema
    ) -> JsonSchemaValue:
        """A value with a "before" validator has a short form too: "15m" for a number, one item for a list."""
        full = self.generate_inner(schema["schema"])
        if "properties" in full:
            return full | {"type": ["object", *_SHORTHAND]}
        if "anyOf" in full.get("additionalProperties", {}):
            return {"type": "object"}  # the user's own keys, which nest where they have dots
        item = [full["items"]] if "items" in full else []
        return {"anyOf": [full, *item, {"type": _SHORTHAND}]}

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])  # TOML has no null

    def str_schema(self, schema: object) -> JsonSchemaValue:
        return {"type": "string"}  # any of them may be a ${NAME}

    def field_is_required(self, field: object, total: bool) -> bool:
        return False  # tables of one name add up across files

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def schema(folder: str) -> JsonSchemaValue:
    shape = TypeAdapter(_SHAPES[folder]).json_schema(schema_generator=_ForToml)
    return {"$schema": _ForToml.schema_dialect, **shape}


def write(private: Path) -> None:
    for folder in _SHAPES:
        text = json.dumps(schema(folder), indent=1)
        (private / f"{folder}.schema.json").write_text(text, encoding="utf-8")
