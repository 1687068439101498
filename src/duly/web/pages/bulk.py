"""Cancelling or retrying many runs. The form names each run, so it acts on none that was not shown."""

from itertools import islice

from starlette.responses import Response

from duly.errors import UsageError
from duly.ledger import RunRecord
from duly.operations import bulk, runs
from duly.web.dashboard import PageRequest, forms

_MOST_RUNS, _SECONDS = 10_000, 10
_PAGING = ("all", "before", "passed", "row")


def confirm(request: PageRequest, wanted: runs.Filter) -> Response:
    """Show the filter, and how many runs match it, before anything is done to them."""
    if (verb := request.query["all"]) not in ("cancel", "retry") or not wanted.state:
        raise UsageError("All the runs in one state can be cancelled or retried.")
    found = list(islice(runs.matching(request.ledger, wanted), _MOST_RUNS + 1))
    return request.page(
        "bulk",
        verb=verb,
        chosen=found[:_MOST_RUNS],
        more=len(found) > _MOST_RUNS,
        filters=[(k, x) for k, x in request.query.multi_items() if x.strip() and k not in _PAGING],
        back=request.here(**dict.fromkeys(_PAGING)),
    )


def act(request: PageRequest) -> Response:
    ledger, verb = request.ledger, request.form.get("do")
    if verb not in ("cancel", "retry"):
        raise UsageError("Runs can be cancelled or retried.")
    fields = (x.partition(" ") for x in request.form.getlist("run")[:_MOST_RUNS])
    shown = {run: forms.generation(generation) for generation, _, run in fields}

    def act_on(run: RunRecord) -> None:
        if verb == "cancel":
            bulk.cancel(ledger, run, f"cancelled by {request.person}", shown[run["id"]])
        else:
            runs.retry(request.deployment, run, generation=shown[run["id"]])

    outcome = bulk.apply(reversed(ledger.history.records(list(shown))), act_on, _SECONDS)
    count = len(outcome.done)
    flash = f"{'Cancelled' if verb == 'cancel' else 'Retrying'} {count:,} run{'s' * (count != 1)}."
    flash += " More are left: do it again." * (not outcome.finished)
    if outcome.refusals:
        flash += f" {len(outcome.refusals):,} refused. {outcome.refusals[0]}"
    return request.redirect(request.here(), flash)
