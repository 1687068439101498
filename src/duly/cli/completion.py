"""Shell completion: click completes commands and options, and `names` jobs and flows."""

import re
from contextlib import suppress

import click

from duly.errors import DulyError

# Importing the flows is too slow for a key press, so their names are found in the files' text.
_NAMED = {
    "beat": ("*.toml", re.compile(rb"""^\s*\[\s*["']?([\w-]+)["']?\s*\]""", re.M)),
    "flows": ("*.py", re.compile(rb"""\bflow\(\s*["']([\w.-]+)["']""")),
}


def names(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    """Return the jobs and flows whose names start with what is typed."""
    from duly.config.workspace import Workspace

    found: set[bytes] = set()
    with suppress(DulyError, OSError):
        for folder, (files, pattern) in _NAMED.items():
            for path in Workspace.find().files(folder, files):
                found.update(pattern.findall(path.read_bytes()))
    return sorted(name for name in map(bytes.decode, found) if name.startswith(typed))


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a shell's completion script.

    For bash, put this in ~/.bashrc: eval "$(duly completion bash)"
    """
    from click.shell_completion import shell_complete

    root = click.get_current_context().find_root().command
    shell_complete(root, {}, "duly", "_DULY_COMPLETE", f"{shell}_source")
