"""The Jinja environment, and its filters for text and values that came from a run."""

import json
import re
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader
from markupsafe import Markup
from pydantic_core import to_json

from duly import plugins
from duly.operations import formatting


def _markdown(text: str) -> Markup:
    from duly.web.dashboard.markdown import markdown  # 4 MiB, which few pages need

    return markdown(text)


def value_text(value: object, indent: int | None = 2) -> str:
    return value if isinstance(value, str) else to_json(value, indent=indent, fallback=str).decode()


def compact_text(value: object) -> str:
    """Write a value on one line if it is short, or a list of numbers."""
    flat = isinstance(value, list) and not any(isinstance(x, list | dict | str) for x in value[:5])
    if not isinstance(value, str) and (
        len(line := json.dumps(value, ensure_ascii=False)) < 60 or flat
    ):
        return line
    return value_text(value)


def message(text: str) -> Markup:
    """Escape one of duly's own messages, and show what is in backquotes as code."""
    parts = re.split(r"`([^`\n]+)`", formatting.plain(text))
    return Markup().join(Markup("<code>%s</code>") % x if n % 2 else x for n, x in enumerate(parts))


def run_url(run: str) -> str:
    # A browser would resolve dots and doubled slashes in a path.
    odd = "/" in run or not run.strip(".")
    return f"/runs/-?id={quote(run, safe='')}" if odd else f"/runs/{quote(run, safe='@:')}"


def job_url(name: str) -> str:
    return f"/jobs/{quote(name, safe='')}"


TEMPLATES = Environment(
    loader=FileSystemLoader(plugins.folders("templates")),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.filters |= {
    "markdown": _markdown,
    "value": value_text,
    "json": lambda value: to_json(value, fallback=str).decode(),
    "compact": compact_text,
    "message": message,
    "run_url": run_url,
    "job_url": job_url,
    "plain": formatting.plain,
    "line": formatting.one_line,
    "short": formatting.short_name,
    "length_text": formatting.length_text,
    "cost": formatting.cost_text,
    "n": "{:,}".format,
    "pc": "{:.2%}".format,
}
