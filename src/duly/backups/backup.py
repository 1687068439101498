"""`duly backup`: the ledger at one instant, the history and the reports, in one tar file."""

import json
import tarfile
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from duly import atomic
from duly.backups import snapshots
from duly.errors import DulyError, UsageError
from duly.history import store
from duly.history.database import SQLite
from duly.ledger import Ledger, keys
from duly.operations.deployment import Deployment

MANIFEST, LEDGER, HISTORY, REPORTS = (
    "manifest.json",
    "ledger.redis.gz",
    "history.sqlite",
    "reports/",
)


@dataclass
class Backup:
    file: str
    taken_at: datetime
    bytes: int


def backup(deployment: Deployment, to: Path | str) -> Backup:
    """Write a backup while everything runs. In a folder, it is named by the time.

    A path that does not exist is a folder to be made, unless it ends in a suffix such as `.tar`.
    """
    ledger, root = deployment.ledger, deployment.workspace.root
    taken = datetime.fromtimestamp(ledger.history.now(), UTC)
    path = Path(to).absolute()
    is_folder = path.is_dir() or str(to).endswith("/") or not (path.suffix or path.exists())
    file = path / f"duly-{taken:%Y%m%dT%H%M%SZ}.tar" if is_folder else path
    if file.exists():
        raise UsageError(f"{file} exists, and may be the only good backup. Choose another name.")
    try:
        if is_folder:
            path.mkdir(0o700, parents=True, exist_ok=True)
        with (
            atomic.writing(file, mode=0o600) as out,
            tempfile.TemporaryDirectory(dir=file.parent) as folder,
            tarfile.open(fileobj=out, mode="w") as tar,
        ):
            about = {"format": keys.FORMAT, "taken_at": taken.isoformat()}
            Path(folder, MANIFEST).write_text(json.dumps(about))
            _copy_stores(ledger, Path(folder))
            for name in (MANIFEST, LEDGER, HISTORY):
                tar.add(Path(folder, name), name)
            for report in sorted((root / REPORTS).rglob("*")):
                with suppress(FileNotFoundError):  # a temporary file, which has been renamed since
                    if report.is_file() and not report.is_symlink():
                        tar.add(report, str(report.relative_to(root)))
    except OSError as error:
        raise DulyError(f"{file} cannot be written: {error.strerror or error}.") from None
    return Backup(str(file), taken, file.stat().st_size)


def _copy_stores(ledger: Ledger, folder: Path) -> None:
    history = ledger.store.database()
    with history.writing(idle_seconds=3600):
        snapshots.take(ledger.connection, folder / LEDGER)
    # After the ledger: a run that leaves Redis meanwhile is then in both, and never lost.
    (copy := SQLite.create(folder / HISTORY)).migrate()
    with copy.writing():
        store.copy(history, copy)
