"""What is running, and what waits for it."""

from starlette.responses import Response

from duly.operations import attention
from duly.operations.processes import status
from duly.web.dashboard.visits import Visit


def show(visit: Visit) -> Response:
    now = status.status(visit.ledger)
    concerns = attention.of_workers(now, scheduled=visit.ledger.browser.has_jobs())
    return visit.page(
        "workers", now=now, concerns=concerns, queues=status.queues(visit.ledger, now)
    )
