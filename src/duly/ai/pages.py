"""On a run's page: its paid calls, and the selected step's model and tool calls."""

from duly.ai import recorded_calls
from duly.operations.runs import step_namer
from duly.web.dashboard import PageRequest, Panel

_CALLS = 50


def _paid_calls(request: PageRequest) -> str | None:
    calls, whole = recorded_calls.paid_calls(request.ledger, request.run)
    if not calls:
        return None
    return request.render(
        "paid_calls",
        calls=calls[-_CALLS:],
        whole=whole and len(calls) <= _CALLS,
        name_of=step_namer(request.ledger, request.run),
    )


def _conversation(request: PageRequest) -> str | None:
    if "spend" not in request.run:
        return None
    turns, unanswered = recorded_calls.conversation(
        request.ledger, request.run, request.step.address
    )
    if not (turns or unanswered):
        return None
    return request.render("conversation", turns=turns, unanswered=unanswered[-_CALLS:])


PANELS = [
    Panel("run", "", _paid_calls, 50),
    Panel("step", "Model and tool calls", _conversation, 10),
]
