"""Where the web process takes webhooks. A workspace without hooks loads no more of this feature."""

import tomllib

from duly.config.workspace import Workspace
from duly.errors import UsageError
from duly.web.app import Route


def may_have_hooks(workspace: Workspace) -> bool:
    """Whether a file in policies/ has a `hooks` table, or cannot be read. It validates nothing."""
    files = [path for path in workspace.files("policies", "*.toml") if path.is_file()]
    try:
        texts = [path.read_text("utf-8-sig") for path in files]
        texts += workspace.last_good().get("policies", {}).values()
        return any("hooks" in tomllib.loads(text) for text in texts)
    except (OSError, ValueError, RecursionError):
        return True


def _has_senders(workspace: Workspace) -> bool:
    """Whether any hook has its secret, so that something outside may be sending to it."""
    if not may_have_hooks(workspace):
        return False
    from duly.config.snapshot import as_written, current_snapshot
    from duly.hooks.settings import HookSettings

    try:  # an edit that has been refused may be fixed, and come into force, while this runs
        snapshots = as_written(workspace), current_snapshot(workspace)
        hooks = (hook for x in snapshots for hook in x.settings.of(HookSettings).hooks.values())
        return any(not hook.lacks() for hook in hooks)
    except UsageError:  # there may be senders, and the fault is reported by whatever else reads it
        return True


ROUTES = [
    Route(
        "/hooks/",
        "duly.hooks.ingress:HooksApp",
        eager=True,
        exposed=True,
        needs_fixed_port=_has_senders,
    )
]
