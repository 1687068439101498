"""Changes job files the way their owner would: comments, order and line endings stay."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import Comment, Item, Table, Whitespace

from duly.errors import UsageError
from duly.policies.files import parse_toml, read_text


def add_jobs(
    path: Path, jobs: Mapping[str, Mapping[str, Any]], notes: Mapping[str, list[str]] | None = None
) -> None:
    """Append jobs to a file. A job's `notes` become comments under its name."""
    parts = [_read(path).rstrip("\n")] if path.exists() else []
    for name, options in jobs.items():
        table = tomlkit.table()
        for line in (line for note in (notes or {}).get(name, ()) for line in note.splitlines()):
            table.add(tomlkit.comment("".join(c if c.isprintable() else " " for c in line)))
        for key, value in options.items():
            table.add(key, _readable(value))
        parts.append(tomlkit.dumps({name: table}).rstrip("\n"))
    _write(path, "\n\n".join(filter(None, parts)) + "\n")


def remove_job(path: Path, name: str) -> None:
    """Take a job out. Comments at its end belong to what follows, and are kept."""
    with _editing(path) as document:
        trailing: list[Item] = []
        table = document.item(name)
        for _, item in reversed(table.value.body) if isinstance(table, Table) else ():
            if not isinstance(item, Comment | Whitespace):
                break
            trailing.insert(0, item)
        index = next(i for i, (key, _) in enumerate(document.body) if key and key.key == name)
        document.remove(name)
        document.body[index] = (
            None,
            Whitespace("".join(x.as_string() for x in trailing).lstrip("\n")),
        )


def unset(path: Path, names: list[str], key: str) -> None:
    with _editing(path) as document:
        for name in names:
            table: Any = document[name]
            table.pop(key, None)


@contextmanager
def _editing(path: Path) -> Iterator[tomlkit.TOMLDocument]:
    document = tomlkit.parse(_read(path))
    yield document
    _write(path, tomlkit.dumps(document))


def _readable(value: Any) -> Any:
    if isinstance(value, Mapping):
        inline = tomlkit.inline_table()
        inline.update(
            {key: _readable(x) if isinstance(x, Mapping) else x for key, x in value.items()}
        )
        return inline
    if not isinstance(value, str) or not value.replace("\n", "").replace("\t", "").isprintable():
        return value
    # Shell lines are full of quotes and backslashes, which literal strings leave as they are.
    if (
        "\n" in value
        and "'''" not in value
        and not value.startswith("\n")
        and not value.endswith("'")
    ):
        return tomlkit.string(value, literal=True, multiline=True)
    literal = ('"' in value or "\\" in value) and "'" not in value and "\n" not in value
    return tomlkit.string(value, literal=literal)


def _read(path: Path) -> str:
    text = read_text(path, path.name)
    parse_toml(text, path.name)  # a file that is broken already is not ours to add to
    return text


def _write(path: Path, text: str) -> None:
    """Replace the file in one step, since a running scheduler may read it at any moment."""
    parse_toml(text, path.name)
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        windows = path.exists() and b"\r\n" in path.read_bytes()
        draft.write_text(text, encoding="utf-8", newline="\r\n" if windows else "\n")
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from None
