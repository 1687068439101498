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

from duly.config.snapshot import current_snapshot
from duly.errors import UsageError
from duly.jobs.loader import job_files
from duly.telemetry.metrics import Metrics
from duly.web.app import Site
from duly.web.health import with_short_timeout

TOKEN = "DULY_METRICS_TOKEN"
"""The bearer token for `/metrics`, which otherwise answers only on loopback."""
_PROXIED = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
_REFUSAL = "Set DULY_METRICS_TOKEN for duly, and send it as `Authorization: Bearer TOKEN`.\n"


def build(site: Site) -> ASGIApp:
    ledger, workspace = with_short_timeout(site.deployment.ledger), site.deployment.workspace
    workspace.load_env()
    token = os.environ.get(TOKEN, "").strip()

    def answer(request: Request) -> Response:
        if not (_has_token(request, token) if token else _is_local(request, site)):
            return PlainTextResponse(_REFUSAL, 401, {"www-authenticate": "Bearer"})
        settings, triggered = None, []
        with suppress(UsageError):
            config = current_snapshot(workspace)  # a scrape must not import the user's code
            settings, policies = config.settings, job_files(config).policies
            triggered = [name for name, policy in policies.items() if policy.trigger]
        text = generate_latest(Metrics(ledger, settings, triggered))
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return Route("/metrics", answer).handle


def _has_token(request: Request, token: str) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), token.encode())


def _is_local(request: Request, site: Site) -> bool:
    """The peer's address proves nothing: a reverse proxy and DNS rebinding both come from loopback."""
    try:
        name = request.url.hostname or ""
        is_local_name = name == "localhost" or ip_address(name).is_loopback
    except ValueError:
        return False
    proxied = any(header in request.headers for header in _PROXIED)
    return ip_address(site.host).is_loopback and is_local_name and not proxied
