"""Changes job files the way their owner would: comments, order and line endings stay.

The files are edited as text, a statement at a time, so that the work grows only with their size.
"""

import fcntl
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import tomlkit

from duly import atomic
from duly.config.files import parse_toml, read_text
from duly.errors import UsageError
from duly.jobs.toml_text import Statement, statements, table_text

_held = ContextVar[tuple[Path, ...]]("locked folders", default=())


def add_jobs(
    path: Path,
    jobs: Mapping[str, Mapping[str, object]],
    notes: Mapping[str, list[str]] | None = None,
) -> None:
    """Append jobs to a file. A job's `notes` become comments under its name."""
    tables = [table_text(name, jobs[name], (notes or {}).get(name, [])) for name in jobs]
    append(path, tables)


def change(path: Path, edit: Callable[[str], str]) -> None:
    """Replace a file's text by what `edit` makes of it. If that raises, nothing is written."""
    with _locked(path):
        _write(path, edit(_read(path)))


def append(path: Path, tables: list[str]) -> None:
    with _locked(path):
        before = _read(path).rstrip("\n") if path.exists() else ""
        _write(path, "\n\n".join(filter(None, [before, *tables])) + "\n")


def remove_job(path: Path, name: str) -> None:
    """Take a job out, with the comments among its lines. Those around it are kept."""
    with _locked(path):
        kept, comments, after_job = "", "", False
        for statement in statements(_read(path)):
            if not statement.path:
                comments += statement.text
                continue
            in_job = statement.path[0] == name
            kept += "" if in_job and after_job else _gap(kept, comments, after_job)
            kept += "" if in_job else statement.text
            comments, after_job = "", in_job
        _write(path, (kept + _gap(kept, comments, after_job)).rstrip("\n") + "\n")


def unset(path: Path, names: list[str], key: str) -> None:
    """Remove one key from each of these jobs."""
    jobs = set(names)
    with _locked(path):
        _write(path, "".join(_without(x, jobs, key) for x in statements(_read(path))))


def _gap(kept: str, comments: str, after_job: bool) -> str:
    """Leave one blank line where a job was, and not two."""
    return comments.lstrip("\n") if after_job and kept[-2:] in ("", "\n\n") else comments


def _without(statement: Statement, jobs: set[str], key: str) -> str:
    match statement.path:
        case [job, first, *_] if job in jobs and first == key:
            return ""
        # Outside any table: `job = { key = ... }`, or `job.key = ...`.
        case [job] if job in jobs and not statement.is_header:
            document = tomlkit.parse(statement.text)
            if isinstance(table := document[job], dict) and key in table:
                del table[key]
                return tomlkit.dumps(document)
    return statement.text


def replace_all(texts: Mapping[Path, str]) -> None:
    """Write several files, for a caller that has the lock. If one fails, put the others back."""
    with ExitStack() as undo:
        for path, text in texts.items():
            with _explained(path):
                before = path.read_bytes()
                _write(path, text)
            undo.callback(atomic.write, path.resolve(), before)
        undo.pop_all()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Let one edit at a time read and replace a folder's files, or one of two would be lost."""
    with ExitStack() as stack:
        if folder in _held.get():  # a second lock would wait for this thread's first
            yield
            return
        stack.callback(_held.reset, _held.set((*_held.get(), folder)))
        with suppress(OSError):  # some network file systems lock no folders
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with _explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path.parent):
            yield


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from None
    except UnicodeEncodeError as error:
        text = error.object[max(0, error.start - 20) : error.end + 20]
        raise UsageError(f"{path} cannot hold {text!a}, which is not UTF-8.") from None


def _read(path: Path) -> str:
    text = read_text(path, path.name)
    parse_toml(text, path.name)  # refuses a file that is already broken
    return text


def _write(path: Path, text: str) -> None:
    """Replace the file in one step, since a running scheduler may read it at any moment."""
    parse_toml(text, path.name)
    path = path.resolve()
    uses_crlf = path.exists() and b"\r\n" in path.read_bytes()
    data = (text.replace("\n", "\r\n") if uses_crlf else text).encode()
    atomic.write(path, data)
