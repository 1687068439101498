"""The list of runs."""

from starlette.responses import Response

from duly.config.durations import seconds
from duly.errors import UsageError
from duly.operations import runs
from duly.operations.views import RUN_EXTENSIONS, STATES, RunView, outcome_of, summary
from duly.web.dashboard import PageRequest
from duly.web.dashboard.rendering import run_url
from duly.web.pages import bulk

_PAGE = 50


def show(request: PageRequest) -> Response:
    ledger, wanted = request.ledger, _filter(request)
    if "all" in request.query:
        return bulk.confirm(request, wanted)
    ids, following = runs.page(ledger, wanted, request.cursor(), _PAGE)
    if wanted.name and not ids and ledger.history.records([wanted.name]):
        return request.redirect(run_url(wanted.name))
    views = [(summary(ledger, x, values=False), outcome_of(x)) for x in ledger.history.records(ids)]
    return request.page(
        "runs",
        runs=views,
        note=_note,
        wanted=wanted,
        states=STATES,
        older=request.url_at(following),
        counts=ledger.history.counts(),
        failed=ledger.history.ended_since("failed", request.clock.now - 86_400),
    )


def _note(run: RunView) -> str:
    failed = run.failed_items and f"{run.failed_items:,} failed item{'s' * (run.failed_items > 1)}"
    return ", ".join(filter(None, [failed or None, *(x.note(run) for x in RUN_EXTENSIONS.items)]))


def _filter(request: PageRequest) -> runs.Filter:
    name, state, since, until, error = (
        request.query.get(x, "").strip() or None
        for x in ("name", "state", "since", "until", "error")
    )
    if state not in (None, *STATES):
        raise UsageError(f"{state!r} is no state. Choose from: {', '.join(STATES)}.")
    tags = tuple(runs.tag(x.strip()) for x in request.query.getlist("tag") if x.strip())
    return runs.Filter(name, state, _ago(since), _ago(until), tags, error)


def _ago(text: str | None) -> float | None:
    try:
        return seconds(text) if text else None
    except ValueError as error:
        raise UsageError(f"{text!r}: {error}.") from None
