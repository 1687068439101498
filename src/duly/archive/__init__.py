"""Runs that have left Redis: gzipped JSON Lines, a file a day, and an index that can be rebuilt."""

from duly.archive.files import Line
from duly.archive.reader import Archive, Archived
from duly.archive.writer import Writer, writing

__all__ = ["Archive", "Archived", "Line", "Writer", "writing"]
