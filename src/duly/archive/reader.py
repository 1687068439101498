"""Finding archived runs. A look-up reads one member of one file."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from pydantic_core import from_json, to_json

from duly.archive import files, format_1, index
from duly.archive.files import Line
from duly.archive.writer import writing
from duly.errors import DulyError

Cursor = tuple[float, int]  # a position in a listing: a time and a row
START: Cursor = (float("inf"), 0)
_PAGE = 200
_LOCATIONS = "SELECT id, runs.name, file, files.name, offset FROM runs JOIN files USING (file)"


@dataclass
class Archived:
    """A run's hash and log, as they were in Redis."""

    fields: dict[str, str]
    log: list[str]

    def named(self, name: str) -> "Archived":
        """Return it under the name that the index has, since its job may have been renamed."""
        record = from_json(self.fields["run"])
        if (old := record["name"]) == name:
            return self
        for semaphore in record.get("semaphores", ()):  # as set_name() in the ledger's names.lua
            kind, (own, bar, rest) = semaphore["kind"], semaphore["name"].partition("|")
            if kind in ("overlap", "order") and own == f"{kind}:{old}":
                semaphore["name"] = f"{kind}:{name}{bar}{rest}"
        return Archived(self.fields | {"run": to_json(record | {"name": name}).decode()}, self.log)


class Archive:
    def __init__(self, folder: Path | None = None) -> None:
        """Without a folder, it is empty."""
        self.folder = folder
        self._member = lru_cache(maxsize=4)(self._read)
        # A dashboard page polls for the same runs, each of which may be in another member.
        self._summary = lru_cache(maxsize=1024)(self._read_summary)

    @classmethod
    def under(cls, root: Path) -> Self:
        return cls(root / (os.environ.get("DULY_ARCHIVE") or ".duly/archive"))

    def get(self, run: str) -> Archived | None:
        for _, name, *location in self._query(f"{_LOCATIONS} WHERE id = ?", run):
            found = self._member(*location, True)[0].get(run)
            return found and found.named(name)
        return None

    def summaries(self, ids: Sequence[str]) -> dict[str, Archived]:
        """Return those of the runs that are here, with only their record and their input."""
        found = {}
        for first in range(0, len(ids), _PAGE):
            page = ids[first : first + _PAGE]
            query = f"{_LOCATIONS} WHERE id IN ({','.join('?' * len(page))}) ORDER BY file, offset"
            for run, name, *location in self._query(query, *page):
                if archived := self._summary(run, *location):
                    found[run] = archived.named(name)
        return found

    def _read_summary(self, run: str, file: int, name: str, offset: int) -> Archived | None:
        found = self._member(file, name, offset, False)[0].get(run)
        return found and Archived({x: found.fields[x] for x in ("run", "input")}, [])

    def graph(self, digest: str) -> str | None:
        query = "SELECT file, name, offset FROM graphs JOIN files USING (file) WHERE hash = ?"
        for location in self._query(query, digest):
            return self._member(*location, False)[1].get(digest)
        return None

    def page(
        self, name: str | None, state: str | None, since: float, after: Cursor, size: int
    ) -> list[tuple[str, Cursor]]:
        """Return runs that were created `since`, in milliseconds, newest first.

        As in Redis, all the runs of one state are in order of their end unless they have succeeded.
        """
        partial = "" if state in (None, "succeeded") else "AND state != 'succeeded'"
        order = "ended" if partial and not name else "created"
        given = {key: value for key, value in {"name": name, "state": state}.items() if value}
        query = (
            f"SELECT id, {order}, rowid FROM runs WHERE ({order}, rowid) < (?, ?) {partial} "
            f"AND {order} >= ? AND created >= ? {''.join(f'AND {key} = ? ' for key in given)}"
            f"ORDER BY {order} DESC, rowid DESC LIMIT ?"
        )
        rows = self._query(query, *after, since, since, *given.values(), size)
        return [(run, (time, row)) for run, time, row in rows]

    def ids(self, name: str | None = None, state: str | None = None) -> Iterator[list[str]]:
        """Yield every page."""
        after, size = START, 25
        while page := self.page(name, state, 0, after, size):
            yield [run for run, _ in page]
            after, size = page[-1][1], _PAGE

    def latest(self, names: Sequence[str]) -> list[str]:
        query = "SELECT id FROM runs WHERE name = ? ORDER BY created DESC, rowid DESC LIMIT 1"
        if not names or not (folder := self._indexed()):
            return []
        with index.opened(folder) as connection:
            return [run for name in names for (run,) in connection.execute(query, (name,))]

    def with_prefix(self, prefix: str, most: int = 100) -> list[str]:
        query = "SELECT id FROM runs WHERE id >= ? AND id < ? LIMIT ?"
        return [run for (run,) in self._query(query, prefix, prefix + "\U0010ffff", most)]

    def missed_range(self, name: str, slot: int) -> list[str]:
        """Return the latest record of a range of missed slots that begins by `slot`, if any."""
        query = "SELECT id FROM runs WHERE name = ? AND first_slot <= ? ORDER BY first_slot DESC"
        return [run for (run,) in self._query(f"{query} LIMIT 1", name, slot)]

    def rename(self, renames: Sequence[tuple[str, str, int]]) -> None:
        """Give runs their jobs' new names. Each rename is the old, the new, and its time."""
        if folder := self._indexed():
            with writing(folder) as writer:
                writer.rename(renames)

    def _indexed(self) -> Path | None:
        """Return the folder, after rebuilding a missing index. None if there is nothing in it."""
        if self.folder and not (self.folder / index.NAME).exists():
            if not any(self.folder.glob(files.PATTERN)):
                return None
            with writing(self.folder):
                pass
        return self.folder

    def _query(self, query: str, *given: object) -> list[Any]:
        if not (folder := self._indexed()):
            return []
        with index.opened(folder) as connection:
            return connection.execute(query, given).fetchall()

    def _read(
        self, file: int, name: str, offset: int, whole: bool
    ) -> tuple[dict[str, Archived], dict[str, str]]:
        """Return a member's runs and graphs. `file` keys the cache, as names are reused."""
        runs, graphs = dict[str, Archived](), dict[str, str]()
        for line in self._lines(name, offset):
            if "graph" in line:
                graphs[line["graph"]] = line["text"]
            elif whole or "name" in line:
                run = runs.setdefault(line["id"], Archived({}, []))
                run.fields |= line.get("fields", {})
                run.log += line.get("log", ())
            else:
                break
        return runs, graphs

    def _lines(self, name: str, offset: int) -> Iterator[Line]:
        path = (self.folder or Path()) / name
        try:
            with path.open("rb") as file:
                file.seek(offset)
                for line in files.read_member(file):
                    yield line if "format" in line else format_1.archive_line(line)
        except FileNotFoundError:  # deleting old files is how history is dropped
            return
        except (EOFError, *files.DAMAGE):
            raise DulyError(
                f"{path} is damaged after byte {offset:,}. Replace it from a backup, or delete it."
            ) from None
