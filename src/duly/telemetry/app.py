"""Reports to Sentry and OpenTelemetry, from a worker's main process.

Only the ledger knows that a failure is final, or that a step's process was killed. So the reports are
made from its records, and no step waits for them. Neither library is imported while it is off.
"""

import logging
import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from celery import signals

from duly.celery.engine import Engine
from duly.celery.extensions import AppExtension
from duly.telemetry.relay import Relay, Reporter

logger = logging.getLogger("duly")
SENTRY_DSN = "SENTRY_DSN"
"""Turns on reports to Sentry."""
ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
"""Turns on traces, with the extra `otel`."""


class Telemetry(AppExtension):
    def install(self, engine: Engine) -> None:
        def on_setup(instance: Any, **_: object) -> None:
            """By now the app has set up its own Sentry, if it does, and no step has been claimed."""
            if instance.app is engine.app and engine.has_ledger:
                for reporter in reporters(engine):
                    relay = Relay(engine.ledger, reporter)
                    signals.worker_ready.connect(relay.start, weak=False)
                    signals.worker_shutdown.connect(relay.finish, weak=False)

        signals.celeryd_after_setup.connect(on_setup, weak=False)


APP_EXTENSIONS = [Telemetry()]


def reporters(engine: Engine) -> Iterator[Reporter]:
    app_has_client = (
        "sentry_sdk" in sys.modules and sys.modules["sentry_sdk"].get_client().transport
    )
    if app_has_client or os.environ.get(SENTRY_DSN):
        from duly.telemetry import sentry

        yield from filter(None, [sentry.reporter(engine)])
    if _wants_traces():
        from duly.telemetry import traces

        yield traces.TraceReporter(engine.ledger)


def _wants_traces() -> bool:
    def otlp(name: str) -> str | None:
        return os.environ.get(name.replace("_OTLP_", "_OTLP_TRACES_")) or os.environ.get(name)

    disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    if not otlp(ENDPOINT) or disabled or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return False
    if otlp("OTEL_EXPORTER_OTLP_PROTOCOL") == "grpc":
        logger.warning("Runs are not traced: duly speaks OTLP over HTTP, and the protocol is grpc.")
        return False
    try:
        if find_spec("opentelemetry.exporter.otlp.proto.http"):
            return True
    except ModuleNotFoundError:
        pass
    logger.warning("Runs are not traced until the extra is installed: pip install 'duly[otel]'")
    return False
