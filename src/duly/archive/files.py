"""An archive file is gzip members end to end, so `zcat` reads it and each can be read alone.

Its lines are of four kinds, and all the lines of one run are in one member:

    graph, text                                      a graph, once in each file that uses it
    id, name, state, created, ended, fields, log     a run, with its hash and its log as stored
    id, and fields or log                            more of a large run
    renamed, to, at                                  a job's new name, for its runs up to that time

Each also has `format`, unless it is of format 1. Old files are never rewritten.
"""

import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

from pydantic_core import from_json, to_json

Line = dict[str, Any]
FORMAT = 2
PATTERN = "*.jsonl.gz"
DAMAGE = (zlib.error, ValueError)
START = b"\x1f\x8b\x08\0\0\0\0\0"  # of every member
_GZIP, _BLOCK = 16 + zlib.MAX_WBITS, 2**15


def write_member(file: IO[bytes], lines: Iterable[Line]) -> None:
    with gzip.GzipFile("", "wb", compresslevel=3, fileobj=file, mtime=0) as member:
        for line in lines:
            member.write(to_json(line | {"format": FORMAT}) + b"\n")


def read_member(file: IO[bytes]) -> Iterator[Line]:
    """Yield the lines of the member at the file's position, and leave that at the next member."""
    inflater, pieces = zlib.decompressobj(_GZIP), list[bytes]()
    while not inflater.eof:
        if not (block := file.read(_BLOCK)):
            raise EOFError
        *ends, rest = inflater.decompress(block).split(b"\n")
        for end in ends:
            yield from_json(b"".join([*pieces, end]))
            pieces = []
        pieces.append(rest)
    file.seek(-len(inflater.unused_data), io.SEEK_CUR)
