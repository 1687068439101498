"""`GET /healthz`: 200 while Redis, a worker and a scheduler are up, and else 503."""

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from duly.errors import Unavailable
from duly.ledger import Ledger, Link
from duly.operations.processes import status
from duly.web.app import Site


def build(site: Site) -> ASGIApp:
    ledger = impatient(site.deployment.ledger)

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


def impatient(ledger: Ledger) -> Ledger:
    """A probe must hear of an outage before its own timeout, where other callers wait it out."""
    link = ledger.link
    return Ledger(Link(link.url, pool=link.pool, clock=link.clock, patience=0.2, timeout=2))
