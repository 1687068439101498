"""`GET /healthz`: 200 while a worker and a scheduler are running, and else 503."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import request_response
from starlette.types import ASGIApp

from duly.errors import Unavailable
from duly.operations import status
from duly.web.app import Site


def build(site: Site) -> ASGIApp:
    def answer(request: Request) -> Response:
        try:
            ready = status.status(site.deployment.ledger).ready
        except Unavailable:
            ready = False
        return Response(status_code=200 if ready else 503)

    return request_response(answer)
