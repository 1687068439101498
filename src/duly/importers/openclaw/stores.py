"""The places where OpenClaw keeps its jobs: `jobs.json`, a listing of them, and SQLite."""

import json
import os
import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import json5

from duly.errors import UsageError

SQLITE_HEADER = b"SQLite format 3\0"
_COPY_TRIES = 5


@dataclass
class Store:
    jobs: list[object]
    total: int | None = None  # only in what `openclaw cron list` prints, which may be one page


def database_near(path: Path | None) -> Path | None:
    """Return the database that has replaced a `cron/jobs.json`, or else this user's own."""
    own = Path(os.environ.get("OPENCLAW_STATE_DIR") or "~/.openclaw").expanduser()
    folder = path.parent.parent if path and path.parent.name == "cron" else own
    database = folder / "state" / "openclaw.sqlite"
    return database if os.path.isfile(database) else None


def from_json(text: str, name: str) -> Store:
    try:
        content = _parse(text)
    except (ValueError, RecursionError) as error:
        problem = str(error).replace("<string>:", "line ")
        raise UsageError(f"{name} is not valid JSON or JSON5: {problem}.") from None
    table = content if isinstance(content, dict) else {"jobs": content}
    if not isinstance(table.get("jobs"), list):
        raise UsageError(
            f'{name} has no list of "jobs". Import cron/jobs.json, state/openclaw.sqlite, or what '
            "`openclaw cron list --all --json` prints."
        )
    return Store(table["jobs"], table["total"] if isinstance(table.get("total"), int) else None)


def from_database(path: Path) -> Store:
    """Read a copy: even a read-only connection writes beside a database in WAL mode."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            with closing(sqlite3.connect(_copy(path, Path(folder)))) as database:
                query = "SELECT job_id, name, enabled, job_json FROM cron_jobs ORDER BY rowid"
                return Store([_job(*row) for row in database.execute(query)])
        except (sqlite3.Error, OSError) as error:
            raise UsageError(
                f"{path} cannot be read as OpenClaw's store: {error}. "
                "Try `openclaw cron list --all --json | duly import -`."
            ) from None


def _job(id: str, name: str, enabled: int, text: str) -> dict[str, object]:
    job = {}
    # A damaged row is reported, as a job that lacks its parts.
    with suppress(ValueError, TypeError):
        job = dict(_parse(text))
    return {"name": name} | job | {"id": id, "enabled": bool(enabled)}


def _parse(text: str) -> Any:
    try:
        content = json.loads(text)  # hundreds of times faster than json5
    except ValueError:
        content = json5.loads(text)
    # JavaScript cuts text in the middle of an emoji, and no file can hold the half that is left.
    return json.loads(json.dumps(content, ensure_ascii=False).encode(errors="replace"))


def _copy(path: Path, folder: Path) -> Path:
    """Copy a database and its log, again if a checkpoint moved pages between them meanwhile."""
    copy, log = folder / "store", folder / "store-wal"
    for _ in range(_COPY_TRIES):
        before = path.stat().st_mtime_ns
        shutil.copyfile(path, copy)
        log.unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            shutil.copyfile(f"{path}-wal", log)
        if path.stat().st_mtime_ns == before:
            return copy
    raise OSError("it keeps changing")
