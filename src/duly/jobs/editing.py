"""Changes job files the way their owner would: comments, order and line endings stay.

The files are edited as text, a statement at a time, so that the work grows only with their size.
"""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import tomlkit

from duly import atomic
from duly.errors import UsageError
from duly.jobs.toml_text import Statement, statements, table_text
from duly.policies.files import parse_toml, read_text


def add_jobs(
    path: Path, jobs: Mapping[str, Mapping[str, Any]], notes: Mapping[str, list[str]] | None = None
) -> None:
    """Append jobs to a file. A job's `notes` become comments under its name."""
    tables = [table_text(name, jobs[name], (notes or {}).get(name, [])) for name in jobs]
    _append(path, tables)


def add_channels(path: Path, channels: Mapping[str, Mapping[str, Any]]) -> None:
    _append(path, ["[channels." + table_text(name, channels[name], [])[1:] for name in channels])


def _append(path: Path, tables: list[str]) -> None:
    with _locked(path):
        before = _read(path).rstrip("\n") if path.exists() else ""
        _write(path, "\n\n".join(filter(None, [before, *tables])) + "\n")


def remove_job(path: Path, name: str) -> None:
    """Take a job out, with the comments among its lines. Those around it are kept."""
    with _locked(path):
        kept, between, inside = "", "", False
        for statement in statements(_read(path)):
            if not statement.path:
                between += statement.text
                continue
            goes = statement.path[0] == name
            kept += _gap(kept, between, inside) if not (goes and inside) else ""
            kept += "" if goes else statement.text
            between, inside = "", goes
        _write(path, (kept + _gap(kept, between, inside)).rstrip("\n") + "\n")


def unset(path: Path, names: list[str], key: str) -> None:
    paths = {(name, key) for name in names}
    with _locked(path):
        kept = (_without(statement, paths, key) for statement in statements(_read(path)))
        _write(path, "".join(kept))


def _gap(kept: str, between: str, after_removal: bool) -> str:
    """Leave one blank line where a job was, and not two."""
    return between.lstrip("\n") if after_removal and kept[-2:] in ("", "\n\n") else between


def _without(statement: Statement, paths: set[tuple[str, str]], key: str) -> str:
    if (*statement.path, key) in paths and not statement.text.lstrip().startswith("["):
        document: Any = tomlkit.parse(statement.text)  # a job on one line: name = { ... }
        document[statement.path[0]].pop(key, None)
        return tomlkit.dumps(document)
    return "" if statement.path[:2] in paths else statement.text


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Let one edit at a time read and replace a file, or one of two would be lost."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            with suppress(OSError):  # some network file systems lock no folders
                fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from None
    except UnicodeEncodeError as error:
        text = error.object[max(0, error.start - 20) : error.end + 20]
        raise UsageError(f"{path} cannot hold {text!a}, which is not UTF-8.") from None


def _read(path: Path) -> str:
    text = read_text(path, path.name)
    parse_toml(text, path.name)  # a file that is broken already is not ours to change
    return text


def _write(path: Path, text: str) -> None:
    """Replace the file in one step, since a running scheduler may read it at any moment."""
    parse_toml(text, path.name)
    path = path.resolve()
    windows = path.exists() and b"\r\n" in path.read_bytes()
    data = (text.replace("\n", "\r\n") if windows else text).encode()
    atomic.write(path, data)
