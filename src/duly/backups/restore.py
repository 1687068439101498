"""`duly restore`: go back to a backup, and hold whatever might then happen twice."""

import os
import shutil
import tarfile
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from gzip import BadGzipFile
from pathlib import Path
from typing import Annotated

from hiredis import ProtocolError
from pydantic import AwareDatetime, BaseModel, Field

from duly.backups import snapshots
from duly.backups.backup import HISTORY, LEDGER, MANIFEST, REPORTS
from duly.budgets import spend_copy
from duly.errors import DulyError, HistoryUnavailable, UsageError
from duly.history import format_1_archive, store
from duly.history.database import Database, SQLite
from duly.ledger import Connection, Ledger, erasing, keys, migration
from duly.ledger.work import lease
from duly.operations import audit, forgetting, inbox
from duly.operations.deployment import Deployment
from duly.server import scratch

_MOST_LISTED = 10
_RDB, _ARCHIVE = "ledger.rdb", "archive/"  # format 1's ledger and history


class _Manifest(BaseModel):
    format: int
    taken_at: AwareDatetime
    database: int = 0
    archive: dict[Annotated[str, Field(pattern=r"^\w[\w-]*\.jsonl\.gz$")], int] = {}


@dataclass
class Restored:
    taken_at: datetime
    runs: int  # in Redis
    unfinished: dict[str, int]  # by name: runs whose later steps may have run already
    due: dict[str, datetime]  # by job: its first slot that may have run already
    item: str  # in the inbox; approving it ends the hold
    saved: int = 0  # runs in history


def restore(deployment: Deployment, file: Path, *, replace: bool = False) -> Restored:
    """Nothing is changed until the whole backup has been read."""
    ledger, private = deployment.ledger, deployment.workspace.private()
    ledger.connection.restoring = True
    ledger.connection.check_for_work()
    check_target(ledger, replace)
    with tempfile.TemporaryDirectory(dir=private) as folder:
        manifest = _unpack(file, Path(folder))
        with scratch.serving(Path(folder, _RDB), manifest.database) as url:
            source = Ledger(Connection(url, timeout=120))
            if manifest.format > 1:
                _load(file, Path(folder, LEDGER), source.connection)
            migration.migrate_snapshot(source.connection)
            snapshots.check_compatible(source.connection, ledger.connection)
            now = ledger.history.now()
            age = now - manifest.taken_at.timestamp()
            snapshots.prepare(source.connection, ledger.connection, age)
            spend_copy.carry(source.connection, ledger.connection, private / "spend")
            audit.carry(ledger, source, manifest.taken_at.timestamp())
            audit.record(source, "ledger.restore", file.name)
            restored = _hold(source, manifest.taken_at, now)
            history = _add_history(ledger, Path(folder))
            restored.saved = history.query("SELECT count(*) FROM runs")[0][0]
            source.location.adopt(
                history, replaces=source.connection.call("HGET", keys.META, "history")
            )
            source.location.url = ledger.location.url
            forgetting.erase(source, deployment.workspace, erasing.forgotten_since(source))
            _add_missing(Path(folder, REPORTS), deployment.workspace.root / REPORTS)
            snapshots.replace(source.connection, ledger.connection)
    return restored


def _load(backup: Path, file: Path, into: Connection) -> None:
    try:
        with _reading(backup):
            snapshots.load(file, into)
    except RuntimeError as error:
        raise DulyError(
            f"This host's valkey-server or redis-server cannot read the backup's ledger. It must be as "
            f"new as the server that the backup was taken from. {error}"
        ) from None


def _add_history(ledger: Ledger, unpacked: Path) -> Database:
    """Give the history the backup's runs that it lacks. It loses none of its own."""
    try:
        history = ledger.store.database()
    except HistoryUnavailable:
        if ledger.location.is_postgres() and not ledger.location.is_configured():
            raise
        history = ledger.location.configured()  # it is lost, which is what a backup is for
    ledger.location.checked(history)
    format_1_archive.import_files(history, format_1_archive.files(unpacked / _ARCHIVE))
    if (unpacked / HISTORY).exists():
        (saved := SQLite(unpacked / HISTORY)).migrate()
        with history.writing(idle_seconds=3600):
            store.copy(saved, history)
    return history


def refuse_if_used(ledger: Ledger) -> None:
    if ledger.history.executors(silent_for=lease()) or ledger.history.beat_is_running():
        raise DulyError("Workers or a scheduler are using this ledger. Stop them, and try again.")


def check_target(ledger: Ledger, replace: bool) -> None:
    if snapshots.is_half_restored(ledger.connection):
        return
    refuse_if_used(ledger)
    if not replace and (count := ledger.history.counts()["runs"]):
        raise UsageError(
            f"This ledger has runs ({count:,}), which this would discard. Back it up, and then "
            "pass --replace."
        )


def _unpack(file: Path, into: Path) -> _Manifest:
    with _reading(file), tarfile.open(file) as tar:

        def extract(name: str) -> Path:
            if not (source := tar.extractfile(name)):
                raise KeyError(name)
            (into / name).parent.mkdir(parents=True, exist_ok=True)
            with (into / name).open("wb") as copy:
                shutil.copyfileobj(source, copy)
            return into / name

        manifest = _Manifest.model_validate_json(extract(MANIFEST).read_bytes())
        if manifest.format > keys.FORMAT:
            raise UsageError(
                f"{file} holds a ledger of format {manifest.format}, and this duly reads up to "
                f"{keys.FORMAT}. Upgrade duly."
            )
        reports = (x for x in tar.getnames() if x.startswith(REPORTS) and ".." not in x.split("/"))
        stores = (LEDGER, HISTORY) if manifest.format > 1 else (_RDB,)
        for name in (*stores, *(_ARCHIVE + name for name in manifest.archive), *reports):
            extract(name)
    return manifest


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (
        tarfile.TarError,
        BadGzipFile,
        zlib.error,
        ProtocolError,
        KeyError,
        ValueError,
        EOFError,
    ):
        raise UsageError(f"{file} is not a whole backup, as `duly backup` writes one.") from None
    except OSError as error:
        raise DulyError(f"{file} cannot be unpacked: {error.strerror or error}.") from None


def _hold(source: Ledger, taken: datetime, now: float) -> Restored:
    """Post the inbox item that holds unfinished runs, schedules and effects until approved."""
    unfinished = Counter(run["name"] for run in source.history.opened(0, float("inf")))
    cursors = source.jobs.cursors(sorted(source.jobs.published()))
    due = {job: datetime.fromtimestamp(at, UTC) for job, at in cursors.items() if 0 < at <= now}
    slots = {job: f"from {at:%Y-%m-%d %H:%M}" for job, at in due.items()}
    text = (
        f"The ledger was restored to {taken:%Y-%m-%d %H:%M:%S} UTC, and knows of no run that was "
        "made or went on since. Unfinished runs may repeat steps and effects: "
        f"{_abridged(unfinished)}. Jobs may repeat slots: {_abridged(slots)}. "
        "Cancel the runs and pause the jobs that must not; until this is approved, those runs, "
        "all schedules and all effects wait."
    )
    source.notices.post(keys.HOLD, "restore", text, kind="restore")
    item = inbox.find(source, keys.HOLD).id
    return Restored(taken, source.history.counts()["runs"], dict(unfinished), due, item)


def _abridged(details: Mapping[str, object]) -> str:
    named = [f"{name} ({detail})" for name, detail in list(details.items())[:_MOST_LISTED]]
    more = [f"and {len(details) - _MOST_LISTED:,} more"] if len(details) > _MOST_LISTED else []
    return ", ".join(named + more) or "none"


def _add_missing(unpacked: Path, folder: Path) -> None:
    for path in sorted(unpacked.rglob("*")):
        if path.is_file() and not os.path.lexists(own := folder / path.relative_to(unpacked)):
            own.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, own)
