"""`GET /metrics`, for Prometheus: open to this host alone, or to whoever has DULY_METRICS_TOKEN."""

import hmac
import os
from contextlib import suppress
from ipaddress import ip_address

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from duly.errors import UsageError
from duly.operations.processes.metrics import Metrics
from duly.policies.settings import read_settings
from duly.web.app import Site
from duly.web.health import impatient

_PROXIED = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
_REFUSAL = "Set DULY_METRICS_TOKEN for duly, and send it as `Authorization: Bearer TOKEN`.\n"


def build(site: Site) -> ASGIApp:
    ledger, workspace = impatient(site.deployment.ledger), site.deployment.workspace
    workspace.load_env()
    token = os.environ.get("DULY_METRICS_TOKEN", "").strip()

    def answer(request: Request) -> Response:
        if not (_bears(request, token) if token else _is_local(request, site)):
            return PlainTextResponse(_REFUSAL, 401, {"www-authenticate": "Bearer"})
        settings, on_hooks = None, []
        with suppress(UsageError):
            settings = read_settings(workspace)
            jobs = site.deployment.catalogue.jobs if settings.hooks else {}
            on_hooks = [name for name, job in jobs.items() if job.policy.on]
        text = generate_latest(Metrics(ledger, settings, on_hooks))
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return Route("/metrics", answer).handle


def _bears(request: Request, token: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), token.encode())


def _is_local(request: Request, site: Site) -> bool:
    """A proxy's requests come from this host too, and so do those of a web page's own domain."""
    try:
        name = request.url.hostname or ""
        named_so = name == "localhost" or ip_address(name).is_loopback
    except ValueError:
        return False
    proxied = any(header in request.headers for header in _PROXIED)
    return ip_address(site.host).is_loopback and named_so and not proxied
