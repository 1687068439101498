"""One job or flow: its slots, its trends and its definition."""

from starlette.responses import Response

from duly.errors import UsageError
from duly.jobs.job import flow_names
from duly.operations.history import inspection, runs
from duly.operations.history.parameters import parameters
from duly.operations.schedule import jobs, scheduling, trends
from duly.operations.schedule.definitions import definition
from duly.operations.upkeep import costs
from duly.web.dashboard import charts, forms
from duly.web.dashboard.rendering import job_url, run_url
from duly.web.dashboard.visits import Visit

_SLOTS, _POINTS = 25, 60


def show(visit: Visit) -> Response:
    deployment, ledger, name = visit.deployment, visit.ledger, visit.request.path_params["name"]
    catalogue, clock = deployment.catalogue, visit.clock
    job, view = catalogue.jobs.get(name), next(iter(jobs.overview(deployment, name)), None)
    trend, fault = trends.trends(ledger, [name], _POINTS)[name], catalogue.faulty_jobs.get(name)
    if not (view or fault or trend.points):
        catalogue.get(name)  # which says that there is none
    ids, onward = runs.page(ledger, runs.Filter(name), visit.cursor(), _SLOTS)
    records = ledger.browser.records(ids)
    lost = jobs.unrecorded(ledger, job) if job and "before" not in visit.query else []
    worked = [(x, clock.text(x.at), run_url(x.run)) for x in trend.points if x.seconds is not None]
    succeeded = [x.run for x in trend.points if x.outcome == "succeeded"][:-6:-1]
    reports = ((x["id"], inspection.report(ledger, x)) for x in ledger.browser.records(succeeded))
    reported, report = next((pair for pair in reports if pair[1]), (None, None))
    runnable = bool(job or (name in flow_names() and not fault))
    return visit.page(
        "job",
        name=name,
        view=view,
        fault=fault,
        trend=trend,
        report=report,
        reported=reported,
        slots=[(slot, None) for slot in lost]
        + [(jobs.explain(ledger, x), trends.point(x)) for x in records],
        older=visit.onward(onward),
        lengths=charts.of_lengths(
            [charts.Bar(x.seconds or 0, at, x.outcome, url) for x, at, url in worked]
        ),
        costs=charts.of_costs(
            [charts.Bar(x.cost_usd or 0, at, x.outcome, url) for x, at, url in worked]
        ),
        upcoming=jobs.upcoming(job, clock.now, 4) if job and view and view.next_run_at else [],
        budgets=costs.budgets(deployment, name) if job else [],
        parameters=parameters(catalogue, name) if runnable else None,
        definition=definition(job) if job else {},
    )


def act(visit: Visit) -> Response:
    deployment, name = visit.deployment, visit.request.path_params["name"]
    match visit.form.get("do"):
        case "run":
            given = forms.given(parameters(deployment.catalogue, name), visit.form)
            return visit.redirect(run_url(runs.start(deployment, name, given)), f"Started {name}.")
        case "pause":
            scheduling.pause(deployment, [name])
            return visit.redirect(job_url(name), f"Paused {name}. Its slots are skipped.")
        case "resume":
            job = deployment.catalogue.get(name)
            if job.policy.imported and job.policy.paused:
                raise UsageError(
                    f"{name} was imported, and its original may still fire. `duly resume {name}` "
                    "checks that, on the host that it came from."
                )
            scheduling.resume(deployment, [job])
            deployment.reread()
            return visit.redirect(job_url(name), f"Resumed {name}.")
    raise UsageError("A job can be run, paused or resumed.")
