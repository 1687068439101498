"""The places where runners keep their jobs: `jobs.json`, and for OpenClaw a listing or SQLite."""

import json
import os
import shutil
import sqlite3
import tempfile
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import json5

from duly.errors import UsageError

Runner = Literal["openclaw", "hermes", "nanobot"]
SQLITE_HEADER = b"SQLite format 3\0"
_COPY_TRIES = 5


@dataclass
class Store:
    jobs: list[object]
    total: int | None = None  # only in what `openclaw cron list` prints, which may be one page
    others: list[str] = field(default_factory=list)  # keys beside the jobs that no runner writes


def database_near(path: Path | None) -> Path | None:
    """Return the database that has replaced a `cron/jobs.json`, or else this user's own."""
    own = Path(os.environ.get("OPENCLAW_STATE_DIR") or "~/.openclaw").expanduser()
    folder = path.parent.parent if path and path.parent.name == "cron" else own
    database = folder / "state" / "openclaw.sqlite"
    return database if os.path.isfile(database) else None


def from_json(text: str, name: str) -> Store:
    try:
        content = parse(text)
    except (ValueError, RecursionError) as error:
        problem = str(error).replace("<string>:", "line ")
        raise UsageError(f"{name} is not valid JSON or JSON5: {problem}.") from None
    table = content if isinstance(content, dict) else {"jobs": content}
    if isinstance(by_id := table.get("jobs"), dict):  # Hermes Agent reads this form too
        table["jobs"] = [{"id": id} | x if isinstance(x, dict) else x for id, x in by_id.items()]
    if not isinstance(table.get("jobs"), list):
        raise UsageError(
            f'{name} has no list of "jobs". Import cron/jobs.json, state/openclaw.sqlite, or what '
            "`openclaw cron list --all --json` prints."
        )
    total = table["total"] if isinstance(table.get("total"), int) else None
    others = [key for key in table if key not in ("jobs", "version", "updated_at")]
    return Store(table["jobs"], total, others if total is None else [])


def with_pending_edits(store: Store, path: Path) -> Store:
    """Apply the edits that nanobot's command line has left beside its store, for its Gateway."""
    try:
        lines = path.with_name("action.jsonl").read_text("utf-8-sig", "replace").split("\n")
    except OSError:
        return store
    jobs = {str((isinstance(x, dict) and x.get("id")) or n): x for n, x in enumerate(store.jobs)}
    for line in lines:
        with suppress(ValueError, LookupError, TypeError):  # nanobot passes over such a line too
            action = json.loads(line)
            if action["action"] == "del":
                del jobs[action["params"]["job_id"]]
            else:
                jobs[action["params"]["id"]] = action["params"]
    return Store(list(jobs.values()), store.total, store.others)


def runner_of(store: Store) -> Runner:
    """All three name their file cron/jobs.json, so go by the form that most of its jobs have."""
    votes = Counter(filter(None, (_runner_of(job) for job in store.jobs if isinstance(job, dict))))
    return votes.most_common(1)[0][0] if votes else "openclaw"


def _runner_of(job: dict[str, object]) -> Runner | None:
    if not isinstance(payload := job.get("payload"), dict):
        return "hermes" if job.keys() & {"prompt", "script", "skill", "skills"} else None
    if (kind := payload.get("kind")) is None:
        return "nanobot" if payload.keys() & {"originChannel", "origin_channel"} else None
    return "nanobot" if kind in ("agent_turn", "system_event") else "openclaw"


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
        job = dict(parse(text))
    return {"name": name} | job | {"id": id, "enabled": bool(enabled)}


def parse(text: str) -> Any:
    try:
        content = json.loads(text, strict=False)  # hundreds of times faster than json5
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
