"""On the dashboard: Home's table of jobs and timeline, a job's own page, and a run's report."""

import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from starlette.responses import Response

from duly.celery.flows import flow_names
from duly.config.durations import midnight
from duly.errors import UsageError
from duly.jobs import health, overview, reports, scheduling, timeline, trends
from duly.jobs.current import job_registry
from duly.jobs.definitions import definition
from duly.jobs.extensions import job_extensions
from duly.jobs.parameters import parameters, read_form
from duly.jobs.run_info import stage_of
from duly.jobs.stage_names import REPORT
from duly.ledger import Ledger, RunRecord
from duly.operations import inspection, runs
from duly.web.dashboard import Page, PageRequest, Panel, charts
from duly.web.dashboard.rendering import job_url, run_url

_JOBS, _MARKS = 40, 16  # on Home: jobs on a page, and recent runs of each
_SLOTS, _POINTS = 25, 60  # on a job's page: rows of its table, and bars of its charts


def show(request: PageRequest) -> Response:
    deployment, ledger, name = request.deployment, request.ledger, request.http.path_params["name"]
    registry, clock = job_registry(deployment), request.clock
    job, view = registry.jobs.get(name), next(iter(overview.overview(deployment, name)), None)
    trend, fault = trends.trends(ledger, [name], _POINTS)[name], registry.faults.get(name)
    if not (view or fault or trend.points):
        registry.get(name)  # raises NotFound, with a suggestion
    ids, following = runs.page(ledger, runs.Filter(name), request.cursor(), _SLOTS)
    records = ledger.history.records(ids)
    lost = overview.unrecorded(ledger, job) if job and "before" not in request.query else []
    worked = [(x, clock.text(x.at), run_url(x.run)) for x in trend.points if x.seconds is not None]
    succeeded = [x.run for x in trend.points if x.outcome == "succeeded"][:-6:-1]
    found = ((x["id"], _report(ledger, x)) for x in ledger.history.records(succeeded))
    reported, report = next((pair for pair in found if pair[1]), (None, None))
    request.job = name
    runnable = bool(job or (name in flow_names() and not fault))
    return request.page(
        "job",
        name=name,
        view=view,
        fault=fault,
        trend=trend,
        report=report,
        reported=reported,
        slots=[(slot, None) for slot in lost]
        + [(overview.explain(ledger, x), trends.point(x)) for x in records],
        older=request.url_at(following),
        lengths=charts.of_lengths(
            [charts.Bar(x.seconds or 0, at, x.outcome, url) for x, at, url in worked]
        ),
        costs=charts.of_costs(
            [charts.Bar(x.cost_usd or 0, at, x.outcome, url) for x, at, url in worked]
        ),
        upcoming=overview.upcoming(job, clock.now, 4) if job and view and view.next_run_at else [],
        parameters=parameters(registry, name) if runnable else None,
        definition=definition(job) if job else {},
    )


def act(request: PageRequest) -> Response:
    deployment, name = request.deployment, request.http.path_params["name"]
    match request.form.get("do"):
        case "run":
            given = read_form(parameters(job_registry(deployment), name), request.form)
            return request.redirect(
                run_url(scheduling.start(deployment, name, given, request.key)), f"Started {name}."
            )
        case "backfill":
            first, last = (_slot(request.form.get(x, "")) for x in ("first", "last"))
            count = len(scheduling.backfill(deployment, name, first, last))
            flash = (
                f"Started {count:,} slot{'s' * (count != 1)}."
                if count
                else "Those slots have run already."
            )
            return request.redirect(job_url(name), flash)
        case "pause":
            scheduling.pause(deployment, [name])
            return request.redirect(
                job_url(name), f"Paused {name}. Its slots are skipped, the queued ones too."
            )
        case "resume":
            job = job_registry(deployment).get(name)
            if job.policy.imported and job.policy.paused:
                raise UsageError(
                    f"{name} was imported, and its original may still fire. `duly resume {name}` "
                    "checks that, on the host that it came from."
                )
            scheduling.resume(deployment, [job])
            job_registry(deployment, fresh=True)
            return request.redirect(job_url(name), f"Resumed {name}.")
    raise UsageError("A job can be run, paused or resumed.")


def _slot(text: str) -> datetime:
    if not (text.isdecimal() and len(text) < 12):
        raise UsageError(f"{text[:40]!r} is not a slot.")
    return datetime.fromtimestamp(int(text), UTC)


def _range_panel(request: PageRequest) -> str | None:
    return request.render("slots", run=request.run) if request.run.get("slots", 1) > 1 else None


def _jobs_panel(request: PageRequest) -> str | None:
    deployment, search = request.deployment, request.query.get("q", "").strip()
    try:
        registry = job_registry(deployment)
    except UsageError:  # Home says so under "Needs attention"
        return None
    defined = {*registry.jobs, *overview.unreadable(deployment)}
    off = {name for name, job in registry.jobs.items() if job.lacks}
    flows = flow_names() - defined - set(registry.faulty_jobs)
    names = sorted(defined - off) + sorted(flows) + sorted(off)
    troubles = health.troubles(request.ledger)
    names.sort(key=lambda name: name not in troubles)
    names = [name for name in names if search.lower() in name.lower()] if search else names
    first = request.number("from")
    shown = names[first : first + _JOBS]
    return request.render(
        "jobs",
        search=search,
        paging=(first, _JOBS, len(names)),
        jobs=overview.attention_first(overview.overview(deployment, shown)),
        trends=trends.trends(request.ledger, shown, _MARKS),
        slots=_MARKS,
        **_timeline(request, shown),
    )


def _timeline(request: PageRequest, names: list[str]) -> dict[str, object]:
    """Return the values that timeline.html needs."""
    clock, registry, week = (
        request.clock,
        job_registry(request.deployment),
        request.query.get("span") == "week",
    )
    days = [clock.today + timedelta(n) for n in range(8 if week else 2)]
    midnights = [midnight(day, clock.zone) for day in days]
    paused, start, end = request.ledger.jobs.paused(), midnights[0], midnights[-1]
    listed = [registry.jobs[name] for name in names if name in registry.jobs and name not in paused]
    due = [
        job for job in listed if job.policy.is_scheduled and not (job.policy.paused or job.lacks)
    ]
    if week:
        marks = [(at, f"{day:%a} {day.day}") for at, day in zip(midnights[:-1], days, strict=False)]
    else:
        hours = ((at, clock.local(at)) for at in range(start, end, 3600))
        marks = [(at, f"{local:%H:%M}") for at, local in hours if local.hour % 3 == 0]
    quiet = [
        x for each in job_extensions.items for x in each.quiet_hours(registry.settings, start, end)
    ]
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
        "quiet": quiet,
        "place": lambda at: f"{(at - start) / (end - start):.2%}",
        "extent": lambda a, b: f"{(b - a) / (end - start):.2%}",
    }


def _report_panel(request: PageRequest) -> str | None:
    report = _report(request.ledger, request.run)
    return request.render("report", report=report) if report else None


def _report(ledger: Ledger, run: RunRecord) -> reports.Report | None:
    """Return a run's report, unless it is too large for a page."""
    stage = stage_of(ledger, run, REPORT) if "job" in run else None
    if not stage or not inspection.previews(ledger, run["id"], stage)[0].whole:
        return None
    report = reports.of(ledger, run["id"])
    # A Markdown report ends with a comment that identifies its run, which would be shown as text.
    return report and replace(report, text=re.sub(r" <!-- \w+ -->\n$", "", report.text))


PAGES = [Page("/jobs/{name}", show, act)]
PANELS = [
    Panel("home", "", _jobs_panel, 10),
    Panel("run", "", _range_panel, 10),
    Panel("run", "", _report_panel, 30),
]
