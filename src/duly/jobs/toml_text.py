"""Splits a TOML file into its statements, renames jobs in it, and writes new tables.

tomlkit can edit a whole file, but it is several times slower than this. It also counts the comments
above a table as part of the table before, so removing one job would remove the next one's comments.
"""

import json
import re
import tomllib
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import tomlkit

from duly.config.files import parse_toml
from duly.errors import UsageError

_CLOSERS = ('"""', "'''", "]", "}")  # the last line of a value of several lines has one of these


@dataclass
class Statement:
    """A table's header, a key with its value, or a line that is blank or only a comment."""

    text: str
    path: tuple[str, ...]  # the table's keys, then the first part of a value's key; or empty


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
            yield Statement(whole, table := _header_keys(parsed))
        else:
            yield Statement(whole, (*table, *parsed) if parsed else ())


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
