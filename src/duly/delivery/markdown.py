"""Keeps the code in a Markdown message fit to paste: nothing is added to it, and a cut mends its fence."""

import re
from collections.abc import Callable, Iterator

from markdown_it import MarkdownIt

from duly.delivery.extensions import MENTION

# Services differ on HTML and tables, which can take a backtick for their own.
_PLAIN, _RICH = MarkdownIt("commonmark", {"html": False}), MarkdownIt("commonmark").enable("table")
_MARK = "\ue000"  # a character for private use, which means nothing in Markdown
_TO_MANY = re.compile(r"@(?:everyone|here|\*|(?:channel|all|room)\b)|(?<=<)@", re.I)
_BACKTICK_IN_LINK = re.compile(r"(?:://|www\.)[^\s`]{0,2000}`\S")


def without_mentions(text: str, *, code_is_safe: bool) -> str:
    """Disarm the mentions outside code. Unless `code_is_safe`, so too a call to everyone inside it."""
    if not MENTION.search(text):
        return text
    # The parser gives no positions, so each mention carries its own through it. A chat puts the
    # title on the line before, and so an indented first line is no code.
    marked = MENTION.sub(lambda x: f"@{_MARK}{x.start()}{_MARK}", text.replace(_MARK, "x"))
    in_code = set.intersection(*(set(_in_code(x, f"title\n{marked}")) for x in (_PLAIN, _RICH)))
    code_is_safe = code_is_safe and not _BACKTICK_IN_LINK.search(text)

    def disarmed(mention: re.Match[str]) -> str:
        at = mention.start()
        return (
            "@" if at in in_code and (code_is_safe or not _TO_MANY.match(text, at)) else "@\u200b"
        )

    return MENTION.sub(disarmed, text)


def _in_code(parser: MarkdownIt, marked: str) -> Iterator[int]:
    for token in (x for block in parser.parse(marked) for x in block.children or [block]):
        if token.type in ("fence", "code_block", "code_inline"):
            yield from map(int, token.content.split(_MARK)[1::2])


def fenced(
    split: Callable[[Callable[[str], bool]], Iterator[str]], fits: Callable[[str], bool]
) -> Iterator[str]:
    """Yield the parts of `split(fits)`. A code block that is cut is closed, and opened in the next."""
    opening = ""

    def fits_when_mended(part: str) -> bool:
        return fits(_closed(opening + part)[0])

    for part in split(fits_when_mended):
        whole, opening = _closed(opening + part)
        yield whole


def _closed(part: str) -> tuple[str, str]:
    """Return a part with no fence left open, and the line that would open that fence again."""
    if "```" in part or "~~~" in part:
        last = _PLAIN.parse(f"{part}\n\nmore")[-1]
        if last.type == "fence" and len(last.markup + last.info) < 40:
            return f"{part.rstrip()}\n{last.markup}", f"{last.markup}{last.info}\n"
    return part, ""
