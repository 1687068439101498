"""The templates, and how text that came from a job or a model gets into them."""

import json
import re
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import nh3
from jinja2 import Environment, PackageLoader, select_autoescape
from markdown_it import MarkdownIt
from markupsafe import Markup, escape
from pydantic_core import to_json

from duly.operations import words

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
    text = words.plain(text.replace("\r\n", "\n"))
    text = re.sub(r" <!-- \w+ -->\n$", "", text)  # the mark at the end of a report
    if len(text) > _LONGEST_MARKDOWN:
        return Markup("<pre>{}</pre>").format(text)
    tokens = _MARKDOWN.parse(text)
    for opening, inner, closing in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if opening.type == "paragraph_open" and re.search(r"\S {3,}\S", inner.content):
            opening.tag = closing.tag = "pre"  # columns, as a command prints them
    return Markup(_CLEANER.clean(_MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {})))


def value_text(value: Any, indent: int | None = 2) -> str:
    return value if isinstance(value, str) else to_json(value, indent=indent, fallback=str).decode()


def tidy(value: Any) -> str:
    """Write a value on one line if it is short, or a list of numbers."""
    flat = isinstance(value, list) and not any(isinstance(x, list | dict | str) for x in value[:5])
    if not isinstance(value, str) and (
        len(line := json.dumps(value, ensure_ascii=False)) < 60 or flat
    ):
        return line
    return value_text(value)


def message(text: str) -> Markup:
    """Write one of duly's own sentences, in which commands stand in backquotes."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", escape(words.plain(text))))


def run_url(run: str) -> str:
    # A browser would resolve dots and doubled slashes in a path.
    odd = "/" in run or not run.strip(".")
    return f"/runs/-?id={quote(run, safe='')}" if odd else f"/runs/{quote(run, safe='@:')}"


def job_url(name: str) -> str:
    return f"/jobs/{quote(name, safe='')}"


TEMPLATES = Environment(
    loader=PackageLoader("duly.web.dashboard"),
    autoescape=select_autoescape(),
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.filters |= {
    "markdown": markdown,
    "value": value_text,
    "json": lambda value: to_json(value, fallback=str).decode(),
    "tidy": tidy,
    "message": message,
    "run_url": run_url,
    "job_url": job_url,
    "plain": words.plain,
    "line": words.one_line,
    "short": words.short_name,
    "length_text": words.length_text,
    "cost": words.cost_text,
    "n": "{:,}".format,
    "pc": "{:.2%}".format,
}
