"""The list of runs, and what can be done to many at once."""

from collections.abc import Callable
from itertools import islice

from starlette.responses import Response

from duly.errors import UsageError
from duly.ledger import Record
from duly.operations.history import bulk, runs
from duly.operations.history.views import STATES, summary
from duly.operations.schedule.jobs import outcome_of
from duly.policies.durations import seconds
from duly.web.dashboard.rendering import run_url
from duly.web.dashboard.visits import Visit

_PAGE, _AT_ONCE, _SECONDS = 50, 10_000, 10


def show(visit: Visit) -> Response:
    ledger, wanted = visit.ledger, _filter(visit)
    ids, onward = runs.page(ledger, wanted, visit.cursor(), _PAGE)
    if wanted.name and not ids and ledger.browser.records([wanted.name]):
        return visit.redirect(run_url(wanted.name))
    views = [(summary(ledger, x, values=False), outcome_of(x)) for x in ledger.browser.records(ids)]
    return visit.page(
        "runs",
        runs=views,
        wanted=wanted,
        states=STATES,
        older=visit.onward(onward),
        counts=ledger.history.counts(),
        failed=ledger.browser.ended_since("failed", visit.clock.now - 86_400),
    )


def _filter(visit: Visit) -> runs.Filter:
    name, state, since = (
        visit.query.get(x, "").strip() or None for x in ("name", "state", "since")
    )
    if state not in (None, *STATES):
        raise UsageError(f"{state!r} is no state. Choose from: {', '.join(STATES)}.")
    try:
        return runs.Filter(name, state, seconds(since) if since else None)
    except ValueError as error:
        raise UsageError(f"{since!r}: {error}.") from None


def act(visit: Visit) -> Response:
    ledger, wanted = visit.ledger, _filter(visit)
    verb, _, scope = visit.form.get("do", "").partition(" ")

    actions: dict[str, Callable[[Record], None]] = {
        "cancel": lambda run: bulk.cancel(ledger, run, f"cancelled by {visit.person}"),
        "retry": lambda run: runs.retry(ledger, run),
    }
    if verb not in actions or (scope and not wanted.state):
        raise UsageError("Runs can be cancelled or retried: those selected, or all in one state.")
    # All are listed before any is changed, since that takes it out of the list.
    chosen = (
        list(islice(runs.matching(ledger, wanted), _AT_ONCE))
        if scope
        else ledger.history.records(visit.form.getlist("run")[:_AT_ONCE])
    )
    outcome = bulk.apply(reversed(chosen), actions[verb], _SECONDS)
    count = len(outcome.done)
    said = f"{'Cancelled' if verb == 'cancel' else 'Retrying'} {count:,} run{'s' * (count != 1)}."
    said += " More are left: do it again." * (not outcome.finished or len(chosen) == _AT_ONCE)
    if outcome.refusals:
        said += f" {len(outcome.refusals):,} refused. {outcome.refusals[0]}"
    return visit.redirect(visit.here(), said)
