"""The hooks, what has come to them, and one event with its payload."""

from starlette.responses import Response

from duly.hooks import events, overview
from duly.web.dashboard import Page, PageRequest

_PAGE, _MOST = 50, 250


def show(request: PageRequest) -> Response:
    hook, limit = request.query.get("hook"), request.number("limit", _PAGE, most=_MOST)
    if hook and "id" in request.query:
        return request.page("event", event=events.show(request.ledger, hook, request.query["id"]))
    found = events.recent(request.ledger, hook, limit + 1)
    return request.page(
        "events",
        hooks=overview.hooks(request.deployment),
        hook=hook,
        events=found[:limit],
        more=len(found) > limit,
        longer=request.here(limit=_MOST) if limit < _MOST else None,
    )


def act(request: PageRequest) -> Response:
    hook, id = request.query.get("hook", ""), request.query.get("id", "")
    runs = request.ledger.history.records(events.replay(request.deployment, hook, id, request.key))
    paused = [x["name"] for x in runs if x["state"] == "skipped" and "started" not in x]
    started = len(runs) - len(paused)
    flash = f"Started {started} run{'s' * (started != 1)}."
    return request.redirect(request.here(), flash + "".join(f" {x} is paused." for x in paused))


PAGES = [Page("/events", show, act, nav="Events", order=50)]
