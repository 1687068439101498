"""`GET /healthz` on loopback: 200 while a worker and a scheduler are running, and else 503."""

from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

from duly.errors import Unavailable, UsageError
from duly.ledger import Ledger
from duly.operations import status


class Endpoint(HTTPServer):
    def __init__(self, ledger: Ledger, port: int) -> None:
        self.ledger = ledger
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise UsageError(
                f"Port {port} cannot be used: {error.strerror}. Choose another."
            ) from None

    def answer(self, seconds: float) -> None:
        """Answer one request, if one comes in that time."""
        self.timeout = seconds
        self.handle_request()


class _Handler(BaseHTTPRequestHandler):
    server: Endpoint
    timeout = 1

    def do_GET(self) -> None:
        try:
            ready = self.path == "/healthz" and status.status(self.server.ledger).ready
        except Unavailable:
            ready = False
        trouble = (
            HTTPStatus.SERVICE_UNAVAILABLE if self.path == "/healthz" else HTTPStatus.NOT_FOUND
        )
        self.send_response(HTTPStatus.OK if ready else trouble)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        """Probes come too often to log."""
