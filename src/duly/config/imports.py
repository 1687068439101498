"""Options that name Python code."""

from typing import Any

from kombu.utils.imports import symbol_by_name

from duly.errors import DefinitionError


def import_object(path: str, option: str) -> Any:
    """Return what "module:name" names."""
    try:
        return symbol_by_name(path)
    except Exception as error:
        raise DefinitionError(
            f"{path!r} in `{option}` cannot be imported: {error}. Write it as 'flows.module:name'.",
            option=option,
        ) from None
