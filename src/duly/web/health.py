"""`GET /healthz`: 200 while Redis, a worker and a scheduler are up, and else 503."""

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from duly.errors import Unavailable
from duly.ledger import Connection, Ledger
from duly.operations import status
from duly.web.app import Site


def build(site: Site) -> ASGIApp:
    ledger = with_short_timeout(site.deployment.ledger)

    def answer(request: Request) -> Response:
        try:
            parts = {
                "worker": status.workers(ledger),
                "scheduler": ledger.history.beat_is_running(),
            }
        except Unavailable:
            parts = {"ledger": False}
        missing = [f"no {name}" for name, found in parts.items() if not found]
        text = ", ".join(missing) or "ok"
        return PlainTextResponse(
            f"{text}\n", 503 if missing else 200, {"cache-control": "no-store"}
        )

    return Route("/healthz", answer).handle


def with_short_timeout(ledger: Ledger) -> Ledger:
    """Return the ledger for a probe, which must report an outage and not wait for its end."""
    connection = ledger.connection
    return Ledger(
        Connection(
            connection.url, pool=connection.pool, clock=connection.clock, retry_for=0.2, timeout=2
        )
    )
