"""Links that sign a browser in to the dashboard. Whoever can reach the ledger can make one."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from duly.config.workspace import Workspace
from duly.errors import DulyError, Unavailable, UsageError
from duly.operations.audit import login_name
from duly.operations.deployment import Deployment
from duly.web import address
from duly.web.sessions import Sessions

LINK_SECONDS, SESSION_SECONDS = 15 * 60, 30 * 86_400
WEB_URL = "DULY_WEB_URL"
"""The dashboard's address behind a proxy."""


@dataclass
class SignIn:
    url: str
    expires_in: int = LINK_SECONDS


def declared_url(workspace: Workspace) -> str | None:
    """Return the address by which people reach the dashboard through a proxy, if there is one."""
    workspace.load_env()
    url = os.environ.get(WEB_URL, "").strip()
    return _origin(url, WEB_URL) if url else None


def link(deployment: Deployment, url: str | None = None, person: str | None = None) -> SignIn:
    """Return a link that works once, and not for long. Decisions are recorded under `person`."""
    workspace = deployment.workspace
    base = _origin(url, "--url") if url else declared_url(workspace) or address.find(workspace)
    if not base:
        raise DulyError(
            "No web process of this workspace is running on this host. Start `duly up`, or give "
            "the address of one that runs elsewhere with --url or DULY_WEB_URL."
        )
    ticket = Sessions(deployment.ledger.connection).issue(person or login_name(), LINK_SECONDS)
    return SignIn(f"{base}/sign-in?ticket={ticket}")


def invitation(deployment: Deployment) -> str:
    """Return how to sign in, for `duly up` to print. A link goes only to a terminal, never to a log."""
    if sys.stdout.isatty():
        with suppress(Unavailable):  # a full server must not keep the workers from starting
            return f"{link(deployment).url} (works once, for {LINK_SECONDS // 60} minutes)"
    return "`duly dashboard` prints a link to sign in"


def _origin(url: str, source: str) -> str:
    try:
        parts = urlsplit(url)
        bare = not (parts.path.strip("/") or parts.query or parts.fragment or parts.username)
        if parts.scheme in ("http", "https") and parts.hostname and bare and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc.lower()}"
    except ValueError:
        pass
    raise UsageError(
        f"{source} is {url!r}. Give a scheme and a host with no path, as in https://duly.example.com."
    )
