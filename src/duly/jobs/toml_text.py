"""Splits a TOML file into its statements, renames jobs in it, and writes new tables.

tomllib finds where each statement ends, and tomlkit edits one statement at a time. tomlkit can edit a
whole file, but it counts the comments above a table as part of the table before, so removing one job
would remove the next one's comments. It is also about five times slower on a file of many jobs.
"""

import json
import re
import tomllib
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tomlkit
from tomlkit.items import InlineTable, Table

from duly.config.files import parse_toml
from duly.errors import UsageError

_CLOSERS = ('"""', "'''", "]", "}")  # the last line of a value of several lines has one of these


@dataclass
class Statement:
    """A table's header, a key with its value, or a line that is blank or only a comment."""

    text: str
    path: tuple[str, ...]  # the table's keys, then the first part of a value's key; or empty
    table: tuple[str, ...] = ()  # the one that it stands in, or opens

    @property
    def is_header(self) -> bool:
        return self.text.lstrip().startswith("[")


def statements(text: str) -> Iterator[Statement]:
    """Split valid TOML. A statement is the shortest run of lines that tomllib accepts."""
    table: tuple[str, ...] = ()
    lines: list[str] = []
    for line in text.removesuffix("\n").split("\n"):
        lines.append(line + "\n")
        if len(lines) > 1 and not any(closer in line for closer in _CLOSERS):
            continue
        try:
            parsed = tomllib.loads(whole := "".join(lines))
        except tomllib.TOMLDecodeError:
            continue
        lines = []
        if whole.lstrip().startswith("["):
            table = _header_keys(parsed)
            yield Statement(whole, table, table)
        else:
            yield Statement(whole, (*table, *parsed) if parsed else (), table)


def _header_keys(parsed: object) -> tuple[str, ...]:
    if not parsed or not isinstance(parsed, dict):
        return ()
    [(key, inner)] = parsed.items()
    return (key, *_header_keys(inner))


def with_name(text: str, old: str, new: str, places: Sequence[Sequence[str]], file: str) -> str:
    """Replace a name where it is a reference, and leave every other character as it is.

    A place is the keys that lead to a value, with "*" for any. No keys stand for a table's own name.
    Each spot where the name could be is numbered, and the parser tells where each number ends up.
    """
    name, mark = re.escape(old), f"name{uuid.uuid4().hex}-"
    key = rf"""(?P<before>^[ \t]*\[*[ \t]*){name}(?=[ \t]*[.\]=])"""
    spots = re.compile(rf"""(?m){key}|(?<=["']){name}(?=["'])""")

    def replaced(with_text: Callable[[re.Match[str]], str]) -> str:
        return spots.sub(lambda spot: (spot["before"] or "") + with_text(spot), text)

    if not spots.search(text):
        return text
    marked = parse_toml(replaced(lambda spot: f"{mark}{spot.start()}"), file)
    found = {
        x for place in places for x in (_texts_at(marked, place, mark, old) if place else marked)
    }
    return replaced(
        lambda spot: (
            old
            if f"{mark}{spot.start()}" not in found
            else new
            if spot["before"] is None
            else _key(new)
        )
    )


def _texts_at(value: object, place: Sequence[str], mark: str, name: str) -> Iterator[str]:
    """A key that starts with `mark` stands for `name`."""
    if isinstance(value, list):
        for item in value:
            yield from _texts_at(item, place, mark, name)
    elif isinstance(value, dict) and place:
        for key, inner in value.items():
            if place[0] in ("*", name if key.startswith(mark) else key):
                yield from _texts_at(inner, place[1:], mark, name)
    elif isinstance(value, str) and not place:
        yield value


def with_value(text: str, path: tuple[str, ...], value: object) -> str:
    """Set the key at a path, or with None remove it. Every other line stays as it is."""
    parts, placed = list(statements(text)), value is None
    for statement in (x for x in parts if x.path[:1] == path[:1]):
        if statement.table[: len(path)] == path:  # the value was a table with a header
            statement.text = ""
        elif not statement.is_header and path[: len(statement.table)] == statement.table:
            keys = path[len(statement.table) :]
            statement.text, is_set = _changed(statement.text, keys, None if placed else value)
            placed |= is_set
    if not placed:
        # It goes at the end of the innermost table that is around it.
        around = [x for x in parts if x.path[:1] == path[:1] and path[: len(x.table)] == x.table]
        last = max(reversed(around), key=lambda x: len(x.table) * (x.table != path))
        dotted = ".".join(map(_key, path[len(last.table) :]))
        last.text += f"{dotted} = {_value(value)}\n"
    return "".join(x.text for x in parts)


def _changed(text: str, keys: tuple[str, ...], value: object) -> tuple[str, bool]:
    """Change one `key = value` if the keys lead into it. Return it, and whether it has the value."""
    holder: Any = (document := tomlkit.parse(text))
    for key in keys[:-1]:
        if not isinstance(holder := holder.get(key), dict):
            return text, False
    is_inline, old = isinstance(holder, InlineTable), holder.get(keys[-1])
    if old is None and (value is None or not is_inline):
        return text, False
    if not is_inline and (value is None or isinstance(old, Table)):  # a Table is a dotted key
        return "", False
    if value is None:
        del holder[keys[-1]]
    else:
        holder[keys[-1]] = tomlkit.value(_value(value))
    return tomlkit.dumps(document), value is not None


def table_text(name: str, options: Mapping[str, object], notes: list[str]) -> str:
    """Return a table, with each note as a comment under its header."""
    comments = ("# " + "".join(c if c.isprintable() else " " for c in note) for note in notes)
    return "\n".join([f"[{_key(name)}]", *comments, *_settings(options)])


def _settings(options: Mapping[str, object]) -> list[str]:
    return [f"{_key(key)} = {_value(value)}" for key, value in options.items()]


def _key(key: str) -> str:
    return key if re.fullmatch(r"[\w-]+", key, re.ASCII) else _quoted(key)


def _value(value: object) -> str:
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
    """A JSON string is a TOML string, except that TOML also forbids a raw DEL."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
