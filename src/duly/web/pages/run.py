"""One run: its graph, where its time went, and each step in detail."""

import re
from collections import Counter

from starlette.responses import Response

from duly.errors import NotFound, UsageError
from duly.ledger import RunRecord
from duly.operations import bulk, inspection, runs, waterfall
from duly.operations.views import StepView, outcome_of
from duly.web.dashboard import PageRequest, charts, forms
from duly.web.dashboard.diagram import Diagram

# A query parameter: which items to list, of which step.
_ITEMS = re.compile(r"(items|troubled):(.+)")
_UPDATES = 300


def show(request: PageRequest) -> Response:
    ledger, record, query = request.ledger, _record(request), request.query
    if which := query.get("download"):
        text = inspection.whole_value(ledger, record, query.get("step"), which)
        saved = {"Content-Disposition": f'attachment; filename="{which}.json"'}
        return Response(text, headers=saved, media_type="application/json")
    listed = {
        found[2]: inspection.Items(request.number(key), found[1] == "troubled")
        for key in list(query)[:20]
        if (found := _ITEMS.fullmatch(key))
    }
    first_row = request.number("rows")
    inspected = inspection.inspect(ledger, record, listed, first_row)
    chosen = (row for row in inspected.rows if row.address == query.get("step"))
    step = next(chosen, None) or inspection.main_step(record, inspected.rows)
    spans = waterfall.spans(ledger, record, inspected.rows)
    every = [span for row in spans for span in row]
    start = min((span.start for span in every), default=0)
    length = max(1, max((span.end for span in every), default=0) - start)
    request.run = record
    if step:
        request.step = step
    return request.page(
        "run",
        run=inspected.run,
        outcome=outcome_of(record),
        slots=record.get("slots", 1),
        inspected=inspected,
        diagram=Diagram(inspected.rows) if not first_row else None,
        waterfall=list(zip(inspected.rows, spans, strict=True)),
        axis=(start, length, charts.ticks(length / 1000)),
        listed=listed,
        first_row=first_row,
        page_size=inspection.ROWS,
        items_size=inspection.ITEMS,
        step=step,
        details=step and inspection.step(ledger, record["id"], step.address),
        times=step and _times(spans[inspected.rows.index(step)]),
        repeatable=step and _can_run_from(record, step),
    )


def live_panel(request: PageRequest) -> str | None:
    """Show what a run has published, and while it is open, the replies that its models are writing."""
    run, rows = request.run, list[tuple[str, object]]()
    replies: dict[tuple[str, str], int] = {}  # the row of each step's latest reply
    if "ended" in run and "updates" not in run:
        return None
    for update in request.ledger.updates.latest(run, _UPDATES):
        if update.kind == "value":
            rows.append((update.step, update.value))
        elif update.kind == "text" and "ended" not in run:
            if update.offset == 0 or (update.run, update.address) not in replies:
                replies[update.run, update.address] = len(rows)
                rows.append((update.step, "\N{HORIZONTAL ELLIPSIS}" * bool(update.offset)))
            row = replies[update.run, update.address]
            rows[row] = update.step, f"{rows[row][1]}{update.text}"
    return request.render("run_live", rows=rows) if rows else None


def values_panel(request: PageRequest) -> str | None:
    given, output = inspection.previews(request.ledger, request.run["id"], request.run)
    if given.value is None and output.value is None:
        return None
    return request.render("run_values", input=given, output=output)


def log_panel(request: PageRequest) -> str:
    first = request.number("log") if "log" in request.query else None
    log = inspection.log(request.ledger, request.run, first)
    return request.render("run_log", log=log, page_size=inspection.LINES)


def _times(spans: list[waterfall.Span]) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for span in spans:
        totals["work" if span.kind == "failed" else span.kind] += round(span.end - span.start)
    return {kind: total / 1000 for kind, total in totals.items() if total or kind == "work"}


def _can_run_from(run: RunRecord, step: StepView) -> bool:
    is_cleanup = not step.depth and step.opens
    return "ended" in run and bool(step.started_at) and step.kind != "group" and not is_cleanup


def _record(request: PageRequest) -> RunRecord:
    wanted = request.query.get("id") or request.http.path_params["id"]
    if not (found := request.ledger.history.records([wanted])):
        raise NotFound(f"No run has the id {wanted[:200]!r}.")
    return found[0]


def act(request: PageRequest) -> Response:
    record, back = _record(request), request.here(step=None, log=None)
    generation = forms.generation(request.form.get("generation"))
    match request.form.get("do"):
        case "cancel":
            bulk.cancel(request.ledger, record, f"cancelled by {request.person}", generation)
            return request.redirect(back, "Cancelled.")
        case "retry" | "retry items" as action:
            runs.retry(
                request.deployment,
                record,
                request.form.get("from"),
                failed_items=action == "retry items",
                generation=generation,
            )
            return request.redirect(back, "Running again.")
    raise UsageError("A run can be cancelled or retried.")
