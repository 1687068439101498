"""Adding to the archive. Lines reach the disk before the index names them."""

from __future__ import annotations

import fcntl
import logging
import mmap
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from duly import limits
from duly.archive import files, index
from duly.archive.files import Line
from duly.atomic import sync_folders
from duly.errors import DulyError

if TYPE_CHECKING:
    import sqlite3

logger = logging.getLogger("duly")

# A run is written again after a retry, or after a crash that came before its deletion.
_ADD_RUN = """
INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET
(name, state, created, ended, first_slot, file, offset) = (excluded.name, excluded.state,
excluded.created, excluded.ended, excluded.first_slot, excluded.file, excluded.offset)
WHERE excluded.ended >= ended
"""
_RENAME = "UPDATE runs SET name = ?2 WHERE name = ?1 AND created <= ?3"


@contextmanager
def writing(folder: Path) -> Iterator[Writer]:
    """Lock the archive, and bring its index up to date with its files."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with index.opened(folder) as connection:
            yield Writer(folder, connection)


class Writer:
    def __init__(self, folder: Path, connection: sqlite3.Connection) -> None:
        self._folder, self._index = folder, connection
        self._runs: list[tuple[object, ...]] = []
        self._graphs: list[tuple[object, ...]] = []
        self._renames: list[tuple[str, str, int]] = []
        connection.execute("CREATE TABLE IF NOT EXISTS renames (old, new, at)")
        self._sync_index()

    def rename(self, renames: Iterable[tuple[str, str, int]]) -> None:
        """Record those that are new here. Only the index changes, and a line lets it be rebuilt."""
        done = set(self._index.execute("SELECT * FROM renames"))
        lines = [{"renamed": x[0], "to": x[1], "at": x[2]} for x in renames if x not in done]
        if lines and (names := self.sizes()):  # after every run that it is about
            self.append(self.file_for(max(names)[: len("YYYY-MM-DD")]), [lines])

    def sizes(self) -> dict[str, int]:
        """Return the files, each with a length up to which it will never change."""
        return dict(self._index.execute("SELECT name, size FROM files"))

    def file_for(self, day: str) -> str:
        damaged = {name for (name,) in self._index.execute("SELECT name FROM files WHERE damaged")}
        names = (f"{day}{f'_{number}' if number else ''}.jsonl.gz" for number in count())
        return next(name for name in names if name not in damaged)

    def has_graph(self, name: str, digest: str) -> bool:
        query = "SELECT 1 FROM graphs JOIN files USING (file) WHERE hash = ? AND name = ?"
        return bool(self._index.execute(query, (digest, name)).fetchone())

    def append(self, name: str, members: Iterable[Iterable[Line]]) -> None:
        """Write members to a file. Once this returns, they survive a power cut."""
        (path := self._folder / name).touch()
        start = path.stat().st_size
        with self._index:
            self._index.execute(f"PRAGMA user_version = {files.FORMAT}")  # for an older duly
            number = self._file_id(name)
            try:
                with path.open("ab") as file:
                    for lines in members:
                        self._check_free_space()
                        files.write_member(file, self._collect_rows(lines, number, file.tell()))
                    file.flush()
                    os.fsync(file.fileno())
            except BaseException:
                os.truncate(path, start)  # give the space back, in case the disk is full
                raise
            if not start:
                sync_folders(self._folder, self._folder.parent)
            self._write_rows(number, path.stat().st_size)

    def _check_free_space(self) -> None:
        """Leave the last of the disk to the private server, to finish the runs it has accepted."""
        if (free := shutil.disk_usage(self._folder).free) < limits.FREE_BYTES.value:
            raise DulyError(f"its disk has only {free:,} bytes free")

    def _sync_index(self) -> None:
        known = self._index.execute("SELECT name, size FROM files").fetchall()
        present = {path.name: path.stat().st_size for path in self._folder.glob(files.PATTERN)}
        read = {}
        with self._index:
            for name, size in known:
                if present.get(name, -1) >= size:
                    read[name] = size
                else:  # it was deleted, or replaced by an earlier copy
                    number = self._file_id(name)
                    for table in ("runs", "graphs", "files"):
                        self._index.execute(f"DELETE FROM {table} WHERE file = ?", (number,))
        for name, size in sorted(present.items()):
            if size > read.get(name, 0):
                with self._index:
                    self._index_from(name, read.get(name, 0), size)

    def _index_from(self, name: str, offset: int, size: int) -> None:
        number = self._file_id(name)
        with (self._folder / name).open("r+b") as file:
            while offset < size:
                file.seek(offset)
                try:
                    for _ in self._collect_rows(files.read_member(file), number, offset):
                        pass
                    offset = file.tell()
                except (EOFError, *files.DAMAGE) as error:
                    self._runs, self._graphs, self._renames = [], [], []
                    with mmap.mmap(file.fileno(), 0) as data:
                        following = data.find(files.START, offset + 1)
                    # A torn write has nothing after it, and its runs are still in Redis.
                    if isinstance(error, EOFError) and following < 0:
                        file.truncate(offset)
                        return
                    logger.error("%s is damaged at byte %d. Its other runs are read.", name, offset)
                    self._index.execute("UPDATE files SET damaged = 1 WHERE file = ?", (number,))
                    offset = size if following < 0 else following
                self._write_rows(number, offset)

    def _collect_rows(self, lines: Iterable[Line], file: int, offset: int) -> Iterator[Line]:
        for line in lines:
            if "graph" in line:
                self._graphs.append((line["graph"], file, offset))
            elif "renamed" in line:
                self._renames.append((line["renamed"], line["to"], line["at"]))
            elif "name" in line:
                about = (line["id"], line["name"], line["state"], line["created"], line["ended"])
                self._runs.append((*about, line.get("first_slot"), file, offset))
            yield line

    def _write_rows(self, file: int, size: int) -> None:
        self._index.executemany(_ADD_RUN, self._runs)
        self._index.executemany("REPLACE INTO graphs VALUES (?, ?, ?)", self._graphs)
        self._index.executemany(_RENAME, self._renames)
        self._index.executemany("INSERT INTO renames VALUES (?, ?, ?)", self._renames)
        self._index.execute("UPDATE files SET size = ? WHERE file = ?", (size, file))
        self._runs, self._graphs, self._renames = [], [], []

    def _file_id(self, name: str) -> int:
        self._index.execute("INSERT OR IGNORE INTO files VALUES (NULL, ?, 0, 0)", (name,))
        found = self._index.execute("SELECT file FROM files WHERE name = ?", (name,))
        return int(found.fetchone()[0])
