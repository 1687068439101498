"""What was spent, against which budgets, and what looks wrong."""

from starlette.responses import Response

from duly.budgets import caps, costs
from duly.jobs.current import job_registry
from duly.web.dashboard import Page, PageRequest, Panel, charts

_PAGE = 50


def show(request: PageRequest) -> Response:
    deployment, first = request.deployment, request.number("from")
    report = costs.costs(deployment, request.number("days", 7, most=200) or 1)
    spenders, jobs = report.spenders[first : first + _PAGE], job_registry(deployment).jobs
    bars = [
        charts.Bar(x.known_usd, f"{x.day:%a} {x.day.day} {x.day:%b}", "spent") for x in report.days
    ]
    return request.page(
        "costs",
        report=report,
        capped=list(caps.reached(deployment)),
        chart=charts.of_costs(bars),
        spenders=spenders,
        paging=(first, _PAGE, len(report.spenders)),
        budgets={x.name: costs.budgets(deployment, x.name) for x in spenders if x.name in jobs},
    )


def _job_panel(request: PageRequest) -> str | None:
    is_job = request.job in job_registry(request.deployment).jobs
    budgets = costs.budgets(request.deployment, request.job) if is_job else []
    return request.render("budget", budgets=budgets) if budgets else None


PAGES = [Page("/costs", show, nav="Costs", order=40)]
PANELS = [Panel("job", "Budget", _job_panel, 10)]
