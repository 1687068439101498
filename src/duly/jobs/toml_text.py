"""TOML as text: the statements that a file is made of, and tables written to be read."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tomlkit

from duly.errors import UsageError

# What may hide a bracket or a line break, then brackets and line breaks, then the rest.
_TOKEN = re.compile(
    r"""(?sx) "{3}(?:\\.|[^\\])*?"{3,5} | '{3}.*?'{3,5} | "(?:\\.|[^\\"])*" | '[^']*' | \#[^\n]*
    | [\[\]{}=\n] | [^"'\#\[\]{}=\n]+"""
)


@dataclass
class Statement:
    text: str
    path: tuple[str, ...]  # of the table or value that it defines; empty for a comment or a blank


def statements(text: str) -> Iterator[Statement]:
    """Split valid TOML into table headers, settings, and lines that are neither."""
    table: tuple[str, ...] = ()
    tokens: list[str] = []
    depth = 0
    for token in _TOKEN.findall(text.removesuffix("\n") + "\n"):
        tokens.append(token)
        depth += (token in "[{") - (token in "]}")
        if token != "\n" or depth:
            continue
        whole, path = "".join(tokens), tuple[str, ...]()
        if whole.lstrip().startswith("["):
            path = table = _keys(whole)
        elif "=" in tokens:
            path = table + _keys("".join(tokens[: tokens.index("=")]) + "=0")
        yield Statement(whole, path)
        tokens = []


def _keys(line: str) -> tuple[str, ...]:
    if bare := re.fullmatch(r"([\w-]+) *=0", line):
        return (bare[1],)
    keys, value = [], tomllib.loads(line)
    while value and isinstance(value, dict):
        key, value = value.popitem()
        keys.append(key)
    return tuple(keys)


def table_text(name: str, options: Mapping[str, Any], notes: list[str]) -> str:
    remarks = ("".join(c if c.isprintable() else " " for c in note) for note in notes)
    return "\n".join(
        [f"[{_key(name)}]", *(f"# {remark}" for remark in remarks), *_settings(options)]
    )


def _settings(options: Mapping[str, Any]) -> list[str]:
    return [f"{_key(key)} = {_value(value)}" for key, value in options.items()]


def _key(key: str) -> str:
    return key if re.fullmatch(r"[\w-]+", key, re.ASCII) else _quoted(key)


def _value(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{ {', '.join(_settings(value))} }}" if value else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value, value))}]"
    if value is None:
        raise UsageError("TOML has no null. Leave that value out.")
    if not isinstance(value, str):
        return str(tomlkit.item(value).as_string())
    # Shell lines are full of quotes and backslashes, which literal strings leave as they are.
    if not re.search(r"[\x00-\x08\x0b-\x1f\x7f]|'''", value):
        if "\n" in value:
            return f"'''\n{value}'''"
        if '"' in value or "\\" in value:
            return f"'''{value}'''" if "'" in value else f"'{value}'"
    return _quoted(value)


def _quoted(value: str) -> str:
    escaped = re.sub(r'["\\]', r"\\\g<0>", value).replace("\n", r"\n")
    return '"' + re.sub(r"[\x00-\x1f\x7f]", lambda c: rf"\u{ord(c[0]):04x}", escaped) + '"'
