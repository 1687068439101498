"""Writing a file so that no reader, and no crash, ever finds a part of it."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def writing(path: Path, *, mode: int = 0o666, replace: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that takes the name `path` once it is whole and on disk.

    A file that it replaces passes on its permissions. Without `replace`, raise FileExistsError.
    """
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if replace:
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            draft.replace(path)
        else:
            os.link(draft, path)  # unlike a rename, it fails if the name is taken
    finally:
        draft.unlink(missing_ok=True)
    sync_folders(path.parent)


def write(path: Path, data: bytes, *, replace: bool = True) -> None:
    with writing(path, replace=replace) as file:
        file.write(data)


def sync_folders(*folders: Path) -> None:
    """Flush folders to disk, so that the names of new files survive a power cut."""
    for folder in folders:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
