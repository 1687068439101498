"""Home, which says what needs attention, and the page of workers and queues."""

from starlette.responses import Response

from duly.operations import attention, status
from duly.web.dashboard import PageRequest


def show_home(request: PageRequest) -> Response:
    return request.page("home", problems=attention.problems(request.deployment))


def show_workers(request: PageRequest) -> Response:
    now = status.status(request.ledger)
    problems = attention.of_workers(now, request.ledger.history.has_jobs())
    return request.page(
        "workers", now=now, problems=problems, queues=status.queues(request.ledger, now)
    )
