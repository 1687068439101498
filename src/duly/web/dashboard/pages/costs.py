"""What was spent, against which budgets, and what looks wrong."""

from starlette.responses import Response

from duly.operations.upkeep import costs
from duly.web.dashboard import charts
from duly.web.dashboard.visits import Visit

_PAGE = 50


def show(visit: Visit) -> Response:
    deployment, first = visit.deployment, visit.number("from")
    report = costs.costs(deployment, visit.number("days", 7, most=200) or 1)
    spenders, jobs = report.spenders[first : first + _PAGE], deployment.catalogue.jobs
    bars = [
        charts.Bar(x.known_usd, f"{x.day:%a} {x.day.day} {x.day:%b}", "spent") for x in report.days
    ]
    return visit.page(
        "costs",
        report=report,
        chart=charts.of_costs(bars),
        spenders=spenders,
        paging=(first, _PAGE, len(report.spenders)),
        budgets={x.name: costs.budgets(deployment, x.name) for x in spenders if x.name in jobs},
    )
