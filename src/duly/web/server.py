"""Runs the web process until a signal."""

import socket
from collections.abc import Callable
from contextlib import nullcontext, suppress

import uvicorn

from duly.errors import Unavailable
from duly.operations.deployment import Deployment
from duly.secrets import log_records
from duly.web import address
from duly.web.app import App, Site


def run(
    deployment: Deployment,
    say: Callable[[str], None],
    host: str,
    port: int | None,
    inherited: int | None = None,
    *,
    hooks_only: bool = False,
) -> None:
    """`inherited` is the descriptor of a listening socket, to use in place of `host` and `port`."""
    with suppress(Unavailable):  # it waits for a server that is down, but refuses a wrong one
        deployment.ledger.connection.clone(retry_for=0, timeout=2).call("PING")
    if inherited is not None:
        _server(deployment, listener := socket.socket(fileno=inherited), hooks_only).run([listener])
        return
    listener = address.listen(
        host, port, fixed=hooks_only or address.needs_fixed_port(deployment.workspace)
    )
    url, server = address.url_of(listener), _server(deployment, listener, hooks_only)
    with nullcontext() if hooks_only else address.announced(deployment.workspace, url):
        say(f"ready: {url}")
        server.run([listener])


def _server(deployment: Deployment, listener: socket.socket, hooks_only: bool) -> uvicorn.Server:
    log_records.redact_all()
    host, port = listener.getsockname()[:2]
    config = uvicorn.Config(
        App(Site(deployment, host, port, hooks_only)),
        loop="auto",  # uvloop, if it is installed
        http="httptools",
        ws="none",
        lifespan="off",
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_keep_alive=75,  # longer than a proxy's own, or it would reuse a closed connection
        timeout_graceful_shutdown=3,
    )
    return uvicorn.Server(config)
