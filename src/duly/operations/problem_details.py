"""An error as programs get it from `--json`, the API and MCP: RFC 9457's problem details."""

from dataclasses import dataclass
from http import HTTPStatus

from duly import errors
from duly.secrets import redact

# The first that fits counts.
_STATUSES = {
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.Stale: 409,
    errors.Forbidden: 403,
    errors.PluginError: 500,
    errors.UsageError: 422,
    errors.LedgerFault: 500,
    errors.Unavailable: 503,
    errors.DulyError: 409,  # as when a run is not in the state for it
}


@dataclass(kw_only=True)
class ProblemDetails:
    """`detail` says what is wrong and how to fix it. `field` is the argument at fault, if one is."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    field: str | None


def problem(status: int, detail: str, field: str | None = None) -> ProblemDetails:
    # A message may quote what it refuses, which need not be valid Unicode.
    detail, field = (redact(x).encode(errors="replace").decode() for x in (detail, field or ""))
    return ProblemDetails(
        title=HTTPStatus(status).phrase, status=status, detail=detail, field=field or None
    )


def problem_of(error: errors.DulyError) -> ProblemDetails:
    status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    return problem(status, str(error), error.field)
