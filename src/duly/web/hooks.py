"""`POST /hooks/NAME`."""

from starlette.responses import JSONResponse
from starlette.types import ASGIApp

from duly.web.app import Site


def build(site: Site) -> ASGIApp:
    return JSONResponse({"ok": False, "error": "No hook has that name."}, 404)
