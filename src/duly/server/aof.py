"""Removes a torn write, which a power cut leaves, from the end of the append-only file.

Until a write is synced, any of its blocks can be lost, and a lost one reads as zeros. The server
drops half a command by itself, but takes zeros for damage, or loads them as part of a value. It
answers only after the sync, so no client was told that the write succeeded.

daemon.py imports this, so it may use only the standard library.
"""

import mmap
import re
import sys
from pathlib import Path

_HEADER = re.compile(rb"([*$])(\d{1,10})\r\n")
_ANNOTATION = re.compile(rb"#[^\0\r\n]*\r\n")
_TIME = re.compile(rb"#TS:\d+\r\n")
# Which of a command's words are values.
_VALUES = {b"HSET": slice(3, None, 2), b"SET": slice(2, 3), b"RPUSH": slice(2, None)}


def repair(folder: Path) -> None:
    files = sorted(folder.glob("*.incr.aof"), key=lambda path: int(path.name.split(".")[-3]))
    if not files or not files[-1].stat().st_size:
        return
    with files[-1].open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            start = _first_torn(data) if data.find(b"\0") >= 0 else None
            # The server adds a timestamp in each second that it writes in. With two after the
            # zeros, later writes were synced and acknowledged, and only a person may drop those.
            if start is None or len(_TIME.findall(data, data.find(b"\0", start))) > 1:
                return
            cut = data[start:]
        if cut.strip(b"\0"):
            (folder.parent / "torn-write").write_bytes(cut)
        file.truncate(start)
    print(f"Dropped a torn last write of {len(cut):,} bytes from {files[-1]}.", file=sys.stderr)


def _first_torn(data: mmap.mmap) -> int | None:
    """Return where the first command starts that has zeros where it should not."""
    start = 0
    while start < len(data):
        if annotation := _ANNOTATION.match(data, start):
            start = annotation.end()
        elif end := _end_of_command(data, start):
            start = end
        else:
            return start if data.find(b"\0", start) >= 0 else None
    return None


def _end_of_command(data: mmap.mmap, start: int) -> int | None:
    if not (count := _HEADER.match(data, start)):
        return None
    end, words = count.end(), []
    for _ in range(int(count[2])):
        if not (length := _HEADER.match(data, end)):
            return None
        end = length.end() + int(length[2]) + 2
        if data[end - 2 : end] != b"\r\n":
            return None
        words.append((length.end(), end - 2))
    # duly's values are JSON, which has no zero bytes. Keys, and other programs' values, may.
    if len(words) > 2 and data[slice(*words[1])].startswith(b"duly:"):
        values = words[_VALUES.get(data[slice(*words[0])].upper(), slice(0))]
        if any(data.find(b"\0", *value) >= 0 for value in values):
            return None
    return end
