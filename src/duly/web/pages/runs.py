"""The list of runs, and what can be done to many at once."""

from collections.abc import Callable
from itertools import islice

from starlette.responses import Response

from duly.config.durations import seconds
from duly.errors import UsageError
from duly.ledger import RunRecord
from duly.operations import bulk, runs
from duly.operations.views import RUN_EXTENSIONS, STATES, RunView, outcome_of, summary
from duly.web.dashboard import PageRequest
from duly.web.dashboard.rendering import run_url

_PAGE, _MOST_RUNS, _SECONDS = 50, 10_000, 10


def show(request: PageRequest) -> Response:
    ledger, wanted = request.ledger, _filter(request)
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
    return ", ".join(note for x in RUN_EXTENSIONS.items if (note := x.note(run)))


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


def act(request: PageRequest) -> Response:
    ledger, wanted = request.ledger, _filter(request)
    verb, _, scope = request.form.get("do", "").partition(" ")

    actions: dict[str, Callable[[RunRecord], None]] = {
        "cancel": lambda run: bulk.cancel(ledger, run, f"cancelled by {request.person}"),
        "retry": lambda run: runs.retry(ledger, run),
    }
    if verb not in actions or (scope and not wanted.state):
        raise UsageError("Runs can be cancelled or retried: those selected, or all in one state.")
    # List them all first: changing a run's state moves it out of the list that is being read.
    chosen = (
        list(islice(runs.matching(ledger, wanted), _MOST_RUNS))
        if scope
        else ledger.history.records(request.form.getlist("run")[:_MOST_RUNS])
    )
    outcome = bulk.apply(reversed(chosen), actions[verb], _SECONDS)
    count = len(outcome.done)
    flash = f"{'Cancelled' if verb == 'cancel' else 'Retrying'} {count:,} run{'s' * (count != 1)}."
    flash += " More are left: do it again." * (not outcome.finished or len(chosen) == _MOST_RUNS)
    if outcome.refusals:
        flash += f" {len(outcome.refusals):,} refused. {outcome.refusals[0]}"
    return request.redirect(request.here(), flash)
