"""Parts of duly whose libraries a plain install leaves out."""

import shlex
import sys
from functools import cache
from importlib.metadata import distribution
from importlib.util import find_spec

from duly.errors import Final

_MODULES = {
    "ai": ("pydantic_ai", "genai_prices"),
    "oauth": ("authlib", "httpx2"),
    "mcp": ("mcp",),
    "jsonschema": ("jsonschema",),
    "postgres": ("psycopg",),
    "slack": ("websockets",),
}


class MissingExtra(Final):
    """The work needs libraries that are not installed."""


@cache
def is_installed(extra: str) -> bool:
    return all(map(find_spec, _MODULES[extra]))


def install_command(extra: str) -> str:
    """Return the command for this environment. It leaves the installed duly as it is."""
    python, wanted = shlex.quote(sys.executable), shlex.quote(f"duly[{extra}]")
    if (distribution("duly").read_text("INSTALLER") or "").strip() == "uv":
        return f"uv pip install --python {python} {wanted}"
    return f"{python} -m pip install {wanted}"


def require(extra: str, what: str) -> None:
    if not is_installed(extra):
        raise MissingExtra(
            f"{what} needs libraries that are not installed. Run `{install_command(extra)}`, "
            "and restart the workers."
        )
