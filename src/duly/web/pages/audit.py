"""Who changed what."""

from itertools import islice

from starlette.responses import Response

from duly.operations import audit
from duly.web.dashboard import PageRequest

_PAGE = 50


def show(request: PageRequest) -> Response:
    name, by, action = (request.query.get(x, "").strip() or None for x in ("name", "by", "action"))
    first = request.number("from")
    found = list(
        islice(audit.search(request.deployment, name, by, action), first, first + _PAGE + 1)
    )
    return request.page(
        "audit",
        changes=found[:_PAGE],
        is_filtered=bool(name or by or action),
        newer=first and request.here(**{"from": max(0, first - _PAGE) or None}),
        older=found[_PAGE:] and request.here(**{"from": first + _PAGE}),
    )
