"""Reads the TOML files under `beat/` and `policies/`."""

import os
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from duly.errors import DefinitionError

Url = Annotated[str, Field(pattern=r"^(https?://|\$\{)")]  # or a ${NAME} that holds one
VARIABLE = re.compile(r"\$\$\{|\$\{(\w+)\}")


def read_text(path: Path, name: str) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DefinitionError(f"{name} is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        hint = "" if str(path).isprintable() else " Write a path with /, since \\ starts an escape."
        raise DefinitionError(f"{name} cannot be read: {error.strerror}.{hint}") from None


def parse_toml(text: str, name: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        found = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(found[1]) - 1] if found else ""
        hint = ""
        if re.search("[\u2018\u2019\u201c\u201d\u00a0]", line):
            hint = " The line has a curly quote or a no-break space: type a plain one."
        elif "\\" in line:
            hint = " Between double quotes a backslash must be doubled; between single quotes, not."
        elif re.match(r"(?i)\s*[\w.-]+\s*=\s*(true|false|yes|no|on|off)\s*(#|$)", line):
            hint = " Write true or false, in lower case."
        elif re.match(r"""\s*[\w-]+\s*=\s*[^\s"'\[{]""", line):
            hint = ' Text goes in quotes, as in every = "15m".'
        raise DefinitionError(f"{name} is not valid TOML: {error}.{hint}") from None
    except (RecursionError, ValueError):
        raise DefinitionError(
            f"{name} nests too deeply, or has a number too long to read."
        ) from None


def read_toml(path: Path, name: str) -> dict[str, Any]:
    return parse_toml(read_text(path, name), name)


def line_of(text: str, table: str, key: str | None = None) -> int | None:
    """Return the line on which a table begins, or on which it sets `key`."""
    header = re.search(rf"""(?m)^[ \t]*\[\s*["']?{re.escape(table)}["']?\s*[.\]]""", text)
    if not header:
        return None
    body = re.split(r"(?m)^[ \t]*\[", text[header.end() :], maxsplit=1)[0]
    setting = re.search(rf"(?m)^[ \t]*{re.escape(key)}\s*=", body) if key else None
    return text.count("\n", 0, header.end() + (setting.start() if setting else 0)) + 1


def line_at(text: str, path: Sequence[str]) -> int | None:
    """Return the line that sets an option, or else that of the nearest table around it."""
    for depth in range(len(path), 0, -1):
        if line := line_of(text, ".".join(path[:depth]), next(iter(path[depth:]), None)):
            return line
    setting = re.search(rf"(?m)^[ \t]*{re.escape(path[0])}\s*=", text) if path else None
    return text.count("\n", 0, setting.start()) + 1 if setting else None


def expand(text: str, where: str) -> str:
    """Replace ${NAME} from the environment. $${ stands for a plain ${."""

    def value(found: re.Match[str]) -> str:
        if found[1] and found[1] not in os.environ:
            raise DefinitionError(
                f"{where} needs {found[1]}. Set it in the environment or in .env."
            )
        return os.environ[found[1]] if found[1] else "${"

    return VARIABLE.sub(value, text)
