"""Cuts a long text into parts that a service will take."""

from collections.abc import Callable, Iterator


def split(text: str, most: int, fits: Callable[[str], bool]) -> Iterator[str]:
    """Yield parts of up to `most` characters that `fits` accepts, which it may do by their markup.

    A cut falls between paragraphs, lines or words where it can. Only the space at a cut is lost.
    """
    start = 0
    while start < len(text):
        size = min(most, len(text) - start)
        while size > 1 and not fits(text[start : start + size]):
            size = size * 7 // 8
        end = start + size
        for gap in ("\n\n", "\n", " ") if end < len(text) else ():
            if (cut := text.rfind(gap, start + size // 2, end)) > start:
                end = cut + len(gap)
                break
        if part := text[start:end].rstrip().lstrip("\r\n"):
            yield part
        start = end
