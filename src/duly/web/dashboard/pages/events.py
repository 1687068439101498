"""The hooks, what has come to them, and one event with its payload."""

from starlette.responses import Response

from duly.operations import events
from duly.web.dashboard.visits import Visit

_PAGE, _MOST = 50, 250


def show(visit: Visit) -> Response:
    hook, limit = visit.query.get("hook"), visit.number("limit", _PAGE, most=_MOST)
    if hook and "id" in visit.query:
        return visit.page("event", event=events.show(visit.ledger, hook, visit.query["id"]))
    found = events.recent(visit.ledger, hook, limit + 1)
    return visit.page(
        "events",
        hooks=events.hooks(visit.deployment),
        hook=hook,
        events=found[:limit],
        more=len(found) > limit,
        longer=visit.here(limit=_MOST) if limit < _MOST else None,
    )


def act(visit: Visit) -> Response:
    started = events.replay(
        visit.deployment, visit.query.get("hook", ""), visit.query.get("id", "")
    )
    return visit.redirect(visit.here(), f"Started {len(started)} run{'s' * (len(started) != 1)}.")
