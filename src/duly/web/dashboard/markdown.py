"""Untrusted Markdown, as HTML that can neither run nor fetch anything."""

import re
from functools import lru_cache

import nh3
from markdown_it import MarkdownIt
from markupsafe import Markup

from duly.operations import formatting

_LONGEST_MARKDOWN = 50_000  # characters; more takes too long to parse, and is shown as it is
# No raw HTML, and no images: fetching one would tell its host what a prompt injection put in its URL.
_MARKDOWN = (
    MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"]).disable("image")
)
_CLEANER = nh3.Cleaner(
    tags=nh3.ALLOWED_TAGS - {"img"},
    attributes={"a": {"href"}, "ol": {"start"}},
    url_schemes={"http", "https", "mailto"},
    url_relative="deny",
    link_rel="noopener noreferrer nofollow",
)


@lru_cache(maxsize=32)
def markdown(text: str) -> Markup:
    text = formatting.plain(text.replace("\r\n", "\n"))
    if len(text) > _LONGEST_MARKDOWN:
        return Markup("<pre>{}</pre>").format(text)
    tokens = _MARKDOWN.parse(text)
    for opening, inner, closing in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if opening.type == "paragraph_open" and re.search(r"\S {3,}\S", inner.content):
            opening.tag = closing.tag = "pre"  # columns, as a command prints them
    return Markup(_CLEANER.clean(_MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {})))
