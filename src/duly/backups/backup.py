"""`duly backup`: the ledger at one instant, the archive and the reports, in one tar file."""

import io
import json
import tarfile
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

from duly import atomic
from duly.archive import files, writing
from duly.backups import snapshots
from duly.errors import DulyError, UsageError
from duly.ledger import Ledger, archiving, keys
from duly.operations.deployment import Deployment

MANIFEST, LEDGER, ARCHIVE, REPORTS = "manifest.json", "ledger.rdb", "archive/", "reports/"
_ARCHIVING_SECONDS = 600  # a running scheduler records where its archive is more often than this


@dataclass
class Backup:
    file: str
    taken_at: datetime
    bytes: int
    archive_files: int


def backup(deployment: Deployment, to: Path | str) -> Backup:
    """Write a backup while everything runs. In a folder, it is named by the time.

    A path that does not exist is a folder to be made, unless it ends in a suffix such as `.tar`.
    """
    ledger = deployment.ledger
    taken = datetime.fromtimestamp(ledger.history.now(), UTC)
    _check_archive(ledger, taken)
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
            tempfile.TemporaryFile(dir=file.parent) as snapshot,
        ):
            snapshots.take(ledger.connection, snapshot)
            count = _pack(ledger, deployment.workspace.root, out, snapshot, taken)
    except OSError as error:
        raise DulyError(f"{file} cannot be written: {error.strerror or error}.") from None
    return Backup(str(file), taken, file.stat().st_size, count)


def _check_archive(ledger: Ledger, now: datetime) -> None:
    """Refuse to back up on a host that lacks the archive."""
    place = archiving.current_place(ledger.connection, now.timestamp() - _ARCHIVING_SECONDS)
    folder = ledger.archive.folder
    if not place or not folder or place == archiving.place_of(folder):
        return
    # Containers that share a volume have different host names, so any archive file here will do.
    if not any(folder.glob(files.PATTERN)):
        raise DulyError(
            f"The archive is at {place}, so a backup from here would lack the older runs. Run "
            "`duly backup` there, or set DULY_ARCHIVE to where this host sees that folder."
        )


def _pack(ledger: Ledger, root: Path, out: IO[bytes], snapshot: IO[bytes], taken: datetime) -> int:
    # Read after the snapshot: a run that is archived meanwhile is then in both, and never lost.
    folder, sizes = ledger.archive.folder, dict[str, int]()
    if folder and folder.exists():
        with writing(folder) as writer:
            sizes = writer.sizes()
    about = {"format": keys.FORMAT, "taken_at": taken.isoformat(), "archive": sizes}
    manifest = json.dumps(about | {"database": snapshots.database(ledger.connection)}).encode()
    with tarfile.open(fileobj=out, mode="w") as tar:

        def add(name: str, size: int, source: IO[bytes]) -> None:
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode, entry.mtime = size, 0o600, int(taken.timestamp())
            source.seek(0)
            tar.addfile(entry, source)

        add(MANIFEST, len(manifest), io.BytesIO(manifest))
        add(LEDGER, snapshot.tell(), snapshot)
        for name, size in sizes.items():
            with Path(folder or "", name).open("rb") as source:
                add(ARCHIVE + name, size, source)
        for path in sorted((root / REPORTS).rglob("*")):
            with suppress(FileNotFoundError):  # a temporary file, which has been renamed since
                if path.is_file() and not path.is_symlink():
                    with path.open("rb") as source:
                        add(str(path.relative_to(root)), source.seek(0, io.SEEK_END), source)
    return len(sizes)
