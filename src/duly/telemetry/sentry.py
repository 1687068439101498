"""Sentry: an event for each final failure of a step, and a check-in around each slot's run."""

import logging
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import cast

import sentry_sdk
from sentry_sdk.client import BaseClient
from sentry_sdk.scope import add_global_event_processor
from sentry_sdk.transport import HttpTransport
from sentry_sdk.types import Event, Hint
from sentry_sdk.utils import BadDsn

from duly.celery.engine import Engine
from duly.config.schedules import Schedule
from duly.config.settings import Settings
from duly.config.snapshot import current_snapshot
from duly.errors import UsageError
from duly.jobs.settings import JobSettings
from duly.ledger import Ledger
from duly.ledger.feeds import FeedEvent
from duly.telemetry import ids, monitors
from duly.telemetry.errors import Error, read_error
from duly.telemetry.relay import NotSent
from duly.telemetry.settings import TelemetrySettings
from duly.telemetry.subscribers import Subscriber, Subscribers
from duly.worker.attempt import current

logger = logging.getLogger("duly")

_STATUSES = {"started": "in_progress", "succeeded": "ok", "skipped": "ok"}
_FLUSH_SECONDS, _STALE_SECONDS = 30, 600


class _Transport(HttpTransport):
    """The SDK tries each event once. This notes an outage, so that the relay can try again."""

    outage = False

    def on_dropped_event(self, _reason: str) -> None:
        self.outage |= _reason.startswith(("network", "status_5", "full_queue"))


def reporter(engine: Engine) -> "SentryReporter | None":
    """Use the app's own client if it has one. Otherwise make one with no integrations."""
    client = sentry_sdk.get_client()
    try:
        if not client.transport:
            client = sentry_sdk.Client(
                transport=_Transport, default_integrations=False, auto_enabling_integrations=False
            )
    except BadDsn:
        logger.error("SENTRY_DSN is not a DSN. Copy it from the project's Client Keys in Sentry.")
        return None
    try:
        workspace = engine.workspace  # whose flows may not be loaded yet
        settings = (current_snapshot(workspace) if workspace else engine.config).settings
    except UsageError as error:
        logger.error("Sentry gets failures but no check-ins until this is fixed: %s", error)
        settings = Settings.parse({"tz": "UTC", "sentry": {"crons": False}})
    add_global_event_processor(_drop_duplicate)  # which executors inherit
    return SentryReporter(engine.ledger, client, settings)


def _drop_duplicate(event: Event, hint: Hint) -> Event | None:
    """Sentry's Celery integration also reports an adopted task's failure, which would count twice."""
    in_flow = (attempt := current.get()) and not attempt.node.durable
    errors = event.get("exception", {}).get("values", ()) if in_flow else ()
    wrapped = any((x.get("mechanism") or {}).get("type") == "celery" for x in errors)
    return None if wrapped else event


class SentryReporter:
    subscriber: Subscriber = "sentry"

    def __init__(self, ledger: Ledger, client: BaseClient, settings: Settings) -> None:
        self._ledger, self._client, self._settings = ledger, client, settings
        self._scope = None
        if client is sentry_sdk.get_client():  # its tags apply, but not the worker's breadcrumbs
            self._scope = sentry_sdk.get_global_scope().fork()
            self._scope.update_from_scope(sentry_sdk.get_isolation_scope())
            self._scope.clear_breadcrumbs()

    def report(self, events: list[FeedEvent]) -> None:
        for event in events:
            report = self._failure(event) if "step" in event else self._check_in(event)
            if report:
                self._client.capture_event(report, scope=self._scope)
        self._client.flush(_FLUSH_SECONDS)
        if isinstance(transport := self._client.transport, _Transport) and transport.outage:
            transport.outage = False
            raise NotSent("Sentry did not take them")

    def _failure(self, event: FeedEvent) -> Event | None:
        run, attempt = event["run"], event.get("attempt", 0)
        error = read_error(self._ledger, run, event.get("error"))
        if self._ignores(error):
            return None
        trace = ids.trace_id(run, event["created"])
        exception = {"type": error.type, "module": error.module, "value": error.message}
        frames = {"stacktrace": {"frames": list(map(_frame, error.frames))}} if error.frames else {}
        details: dict[str, object] = {"address": event["address"], "attempts": attempt}
        if "slot" in event:
            details["slot"] = datetime.fromtimestamp(event["slot"], UTC).isoformat()
        return {
            "event_id": ids.digest(trace, event["address"], attempt, event.get("generation")),
            "timestamp": datetime.fromtimestamp(event["at"] / 1000, UTC),
            "level": "error",
            "logger": "duly",
            "transaction": event["step"],
            "server_name": cast("str", event.get("executor", "").rpartition("#")[0] or None),
            "tags": {"job": event["name"], "run": run, "step": event["step"]},
            # All commands fail in the same code, so Sentry would group every job's in one issue.
            "fingerprint": [
                event["name"],
                event["step"],
                "{{ default }}" if frames else error.type,
            ],
            "exception": {"values": [exception | frames]},
            "contexts": {
                "duly": details,
                "trace": {
                    "trace_id": trace,
                    "span_id": ids.attempt_span_id(run, event["address"], attempt),
                },
            },
        }

    def _ignores(self, error: Error) -> bool:
        """The SDK applies `ignore_errors` only to live exceptions."""
        kind = getattr(sys.modules.get(error.module), error.type, None)
        return any(
            ignored in (error.type, f"{error.module}.{error.type}")
            if isinstance(ignored, str)
            else isinstance(kind, type) and issubclass(kind, ignored)
            for ignored in self._client.options["ignore_errors"]
        )

    def _check_in(self, event: FeedEvent) -> Event | None:
        crons = self._settings.of(TelemetrySettings).sentry.crons
        if not crons or not (
            published := Subscribers(self._ledger.connection).clock(event["name"])
        ):
            return None
        schedule = Schedule.model_validate_json(published)
        config = monitors.config(schedule, self._settings.of(JobSettings).watchdog.late_after)
        # Sentry takes a check-in to be for the latest slot, and a backfill's is not.
        if not config or next(schedule.slots(event["slot"])) * 1000 <= event["created"]:
            return None
        # Nor is a late one. But a run that has checked in as started must still check in as ended.
        stale = self._ledger.history.now() - event["at"] / 1000 > _STALE_SECONDS
        if stale and (event["event"] == "started" or "started" not in event):
            return None
        trace = ids.trace_id(event["run"], event["created"])
        took = (event["at"] - event["started"]) / 1000 if "started" in event else None
        return {
            "type": "check_in",
            "check_in_id": trace,
            "monitor_slug": monitors.slug(event["name"]),
            "monitor_config": config,
            "status": _STATUSES.get(event["event"], "error"),
            "duration": took,
            "contexts": {"trace": {"trace_id": trace}},
        }


def _frame(frame: tuple[str, int, str]) -> dict[str, object]:
    """Leave out the line of source, which may hold a prompt."""
    path, here = Path(frame[0]), Path.cwd()
    library = path.is_relative_to(sys.prefix) or path.is_relative_to(sys.base_prefix)
    return {
        "abs_path": str(path),
        "filename": str(path.relative_to(here) if path.is_relative_to(here) else path),
        "lineno": frame[1],
        "function": frame[2],
        "in_app": not library,
    }
