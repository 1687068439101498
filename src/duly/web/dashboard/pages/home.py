"""What needs attention, how each job is doing, and what is due when."""

from datetime import timedelta
from typing import Any

from starlette.responses import Response

from duly.errors import UsageError
from duly.jobs.job import flow_names
from duly.ledger.spend import midnight
from duly.operations import attention
from duly.operations.schedule import jobs, timeline, trends
from duly.web.dashboard.visits import Visit

JOBS, SLOTS = 40, 16


def show(visit: Visit) -> Response:
    deployment, search = visit.deployment, visit.query.get("q", "").strip()
    concerns = attention.concerns(deployment)
    try:
        catalogue = deployment.catalogue
    except UsageError:  # which is one of the concerns
        return visit.page("home", concerns=concerns, unread=True)
    defined = {*catalogue.jobs, *jobs.unreadable(deployment)}
    off = {name for name, job in catalogue.jobs.items() if job.lacks}
    flows = flow_names() - defined - set(catalogue.faulty_jobs)
    names = sorted(defined - off) + sorted(flows) + sorted(off)
    names = [name for name in names if search.lower() in name.lower()] if search else names
    first = visit.number("from")
    shown = names[first : first + JOBS]
    return visit.page(
        "home",
        concerns=concerns,
        search=search,
        paging=(first, JOBS, len(names)),
        jobs=sorted(jobs.overview(deployment, shown), key=lambda view: view.name in off),
        trends=trends.trends(visit.ledger, shown, SLOTS),
        slots=SLOTS,
        **_timeline(visit, shown),
    )


def _timeline(visit: Visit, names: list[str]) -> dict[str, Any]:
    clock, catalogue, week = (
        visit.clock,
        visit.deployment.catalogue,
        visit.query.get("span") == "week",
    )
    days = [clock.today + timedelta(n) for n in range(8 if week else 2)]
    midnights = [midnight(day, clock.zone) for day in days]
    paused, start, end = visit.ledger.jobs.paused(), midnights[0], midnights[-1]
    listed = [
        catalogue.jobs[name] for name in names if name in catalogue.jobs and name not in paused
    ]
    due = [
        job for job in listed if job.policy.is_scheduled and not (job.policy.paused or job.lacks)
    ]
    if week:
        marks = [(at, f"{day:%a} {day.day}") for at, day in zip(midnights[:-1], days, strict=False)]
    else:
        hours = ((at, clock.local(at)) for at in range(start, end, 3600))
        marks = [(at, f"{local:%H:%M}") for at, local in hours if local.hour % 3 == 0]
    plan = timeline.timeline(due, midnights)

    def ticks(track: timeline.Track, clash: bool, tick: str) -> str:
        return "".join(f"M{at - start}{tick}" for at in track.slots if plan.collides(at) == clash)

    return {
        "timeline": plan if due else None,
        "start": start,
        "end": end,
        "ticks": ticks,
        "week": week,
        "marks": marks,
        "quiet": timeline.quiet_hours(catalogue.settings, start, end),
        "place": lambda at: f"{(at - start) / (end - start):.2%}",
        "extent": lambda a, b: f"{(b - a) / (end - start):.2%}",
    }
