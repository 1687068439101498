"""Finding archived runs. A look-up reads one member of one file."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from duly.archive import files, index
from duly.archive.files import Line
from duly.archive.writer import writing
from duly.errors import DulyError

Place = tuple[float, int]  # in a listing: a time and a row
TOP: Place = (float("inf"), 0)
_PAGE = 200
_PLACES = "SELECT id, file, files.name, offset FROM runs JOIN files USING (file)"


@dataclass
class Archived:
    """A run's hash and log, as they were in Redis."""

    fields: dict[str, str]
    log: list[str]


class Archive:
    def __init__(self, folder: Path | None = None) -> None:
        """Without a folder, it is empty."""
        self.folder = folder
        self._member = lru_cache(maxsize=4)(self._read)
        # Each may be in another member, and an open page asks for the same ones again and again.
        self._summary = lru_cache(maxsize=1024)(self._read_summary)

    @classmethod
    def under(cls, root: Path) -> Self:
        return cls(root / (os.environ.get("DULY_ARCHIVE") or ".duly/archive"))

    def get(self, run: str) -> Archived | None:
        for _, *place in self._ask(f"{_PLACES} WHERE id = ?", run):
            return self._member(*place, True)[0].get(run)
        return None

    def summaries(self, ids: Sequence[str]) -> dict[str, Archived]:
        """Return those of the runs that are here, with only their record and their input."""
        found = {}
        for first in range(0, len(ids), _PAGE):
            page = ids[first : first + _PAGE]
            query = f"{_PLACES} WHERE id IN ({','.join('?' * len(page))}) ORDER BY file, offset"
            for run, *place in self._ask(query, *page):
                if archived := self._summary(run, *place):
                    found[run] = archived
        return found

    def _read_summary(self, run: str, file: int, name: str, offset: int) -> Archived | None:
        found = self._member(file, name, offset, False)[0].get(run)
        return found and Archived({x: found.fields[x] for x in ("run", "input")}, [])

    def graph(self, digest: str) -> str | None:
        query = "SELECT file, name, offset FROM graphs JOIN files USING (file) WHERE hash = ?"
        for place in self._ask(query, digest):
            return self._member(*place, False)[1].get(digest)
        return None

    def page(
        self, name: str | None, state: str | None, since: float, after: Place, size: int
    ) -> list[tuple[str, Place]]:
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
        rows = self._ask(query, *after, since, since, *given.values(), size)
        return [(run, (time, row)) for run, time, row in rows]

    def ids(self, name: str | None = None, state: str | None = None) -> Iterator[list[str]]:
        """Yield every page."""
        after, size = TOP, 25
        while page := self.page(name, state, 0, after, size):
            yield [run for run, _ in page]
            after, size = page[-1][1], _PAGE

    def latest(self, names: Sequence[str]) -> list[str]:
        query = "SELECT id FROM runs WHERE name = ? ORDER BY created DESC, rowid DESC LIMIT 1"
        if not names or not (folder := self._indexed()):
            return []
        with index.opened(folder) as connection:
            return [run for name in names for (run,) in connection.execute(query, (name,))]

    def starting(self, prefix: str, most: int = 100) -> list[str]:
        query = "SELECT id FROM runs WHERE id >= ? AND id < ? LIMIT ?"
        return [run for (run,) in self._ask(query, prefix, prefix + "\U0010ffff", most)]

    def range_from(self, name: str, slot: int) -> list[str]:
        """Return the last record of several slots that begins no later than `slot`, if any does."""
        query = "SELECT id FROM runs WHERE name = ? AND first_slot <= ? ORDER BY first_slot DESC"
        return [run for (run,) in self._ask(f"{query} LIMIT 1", name, slot)]

    def _indexed(self) -> Path | None:
        if self.folder and not (self.folder / index.NAME).exists():
            if not any(self.folder.glob(files.PATTERN)):
                return None
            with writing(self.folder):
                pass
        return self.folder

    def _ask(self, query: str, *given: Any) -> list[Any]:
        if not (folder := self._indexed()):
            return []
        with index.opened(folder) as connection:
            return connection.execute(query, given).fetchall()

    def _read(
        self, file: int, name: str, offset: int, whole: bool
    ) -> tuple[dict[str, Archived], dict[str, str]]:
        """Return a member's runs and graphs. `file` tells the cache a file from its namesake."""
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
                yield from files.read_member(file)
        except FileNotFoundError:  # deleting old files is how history is dropped
            return
        except (EOFError, *files.DAMAGE):
            raise DulyError(
                f"{path} is damaged after byte {offset:,}. Replace it from a backup, or delete it."
            ) from None
