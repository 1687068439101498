"""Imports the archive in which format 1 kept the runs that had left Redis. Its files stay as they are.

A file is gzip members end to end, of JSON lines. A run's first line has its `name`, and further lines
of its `id` may follow in the same member. The graphs that a file's runs use are somewhere in that file.
"""

import logging
import mmap
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from duly.graph import Graph
from duly.history import format_1, store
from duly.history.database import Database
from duly.history.rows import Rows, StoredRun, microseconds
from duly.secrets import redact_value, references

logger = logging.getLogger("duly")

_MEMBER, _BLOCK, _RUNS = b"\x1f\x8b\x08", 2**15, 1000
_DAMAGE = (ValueError, LookupError, TypeError)


def files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.glob("*.jsonl.gz")) if path.stat().st_size]


def import_files(database: Database, paths: list[Path]) -> bool:
    """Import those that are new, and return whether any was. An interrupted one is read again."""
    done = database.meta()
    notes = {f"imported {path.name} {path.stat().st_size}": path for path in paths}
    new = {note: path for note, path in notes.items() if note not in done}
    for note, path in new.items():
        logger.warning("Importing %s into the history at %s.", path, database.place)
        _import(database, path)
        with database.writing():
            database.note(note)
    return bool(new)


def _import(database: Database, path: Path) -> None:
    texts = {x["graph"]: x["text"] for lines in _members(path) for x in lines if "graph" in x}

    @cache
    def graph(digest: str) -> Graph:
        return Graph.from_text(format_1.graph(texts[digest]))

    for runs in _batches(path):
        with database.writing():
            # A run that was retried is there twice, and the copy that ended last counts.
            found = database.query_among("SELECT id, ended_at FROM runs WHERE id IN (?)", [*runs])
            ends, rows = {run: microseconds(at) for run, at in found}, Rows(graph, _value, _error)
            for run, ended in runs.values():
                try:
                    if ended > ends.get(run.id, 0):
                        rows.add(run)
                except _DAMAGE as error:
                    logger.error(
                        "Run %s in %s is damaged, and is left out: %r", run.id, path, error
                    )
            store.write(database, rows)


def _batches(path: Path) -> Iterator[dict[str, tuple[StoredRun, int]]]:
    """Yield runs by their ids, each with its end in microseconds."""
    runs, size = dict[str, tuple[StoredRun, int]](), 0
    for lines in _members(path):
        for line in (x for x in lines if "id" in x):
            if "name" in line:
                empty = StoredRun(line["id"], {}, [], line["created"] * 1000)
                runs[line["id"]] = empty, line["ended"] * 1000
            run, fields = runs[line["id"]][0], line.get("fields", {})
            run.fields |= {name: format_1.run_field(name, text) for name, text in fields.items()}
            run.log += line.get("log", ())
            size += sum(map(len, fields.values()))
        if len(runs) >= _RUNS or size > _BLOCK * _RUNS:
            yield runs
            runs, size = {}, 0
    yield runs


def _members(path: Path) -> Iterator[list[Any]]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = 0
        while 0 <= start < len(data):
            inflater, text, end = zlib.decompressobj(16 + zlib.MAX_WBITS), bytearray(), start
            try:
                while not inflater.eof and (block := data[end : end + _BLOCK]):
                    text += inflater.decompress(block)
                    end += len(block)
                if not inflater.eof:
                    raise ValueError("it is cut short")
                lines = [from_json(line) for line in text.split(b"\n") if line]
            except (zlib.error, ValueError):
                logger.error("%s is damaged at byte %d. Its other runs are read.", path, start)
                start = data.find(_MEMBER, start + 1)
            else:
                start = end - len(inflater.unused_data)
                yield lines


def _value(run: StoredRun, value: str) -> bytes:
    return references.mask((run.fields[value[1:]] if value[0] == "@" else value).encode())


def _error(run: StoredRun, value: str) -> Any:
    if value[0] == ">":  # a child's, which may be in another file
        return {"type": "Final", "message": "Its child run failed"}
    return redact_value(from_json(_value(run, value)))
