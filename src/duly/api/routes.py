from duly.config.workspace import Workspace
from duly.web.app import Route

PREFIX = "/api/v1"
IN_USE = ".duly/api"  # made with the first token, as the port is chosen before the ledger is read


def _has_callers(workspace: Workspace) -> bool:
    return (workspace.root / IN_USE).exists()


ROUTES = [
    Route(path, "duly.api.http:build", needs_fixed_port=_has_callers)
    for path in (f"{PREFIX}/", PREFIX)
]
