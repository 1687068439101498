"""OpenTelemetry: one trace for each run, sent over OTLP when the run ends."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar, Token
from functools import lru_cache
from itertools import islice

import requests
from celery import signals
from opentelemetry import context, trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from duly.errors import InvalidValue, NotFound
from duly.ledger import Ledger
from duly.ledger.feeds import FeedEvent
from duly.telemetry import ids
from duly.telemetry.relay import NotSent
from duly.telemetry.spans import Span, Spans
from duly.telemetry.subscribers import Subscriber
from duly.worker.attempt import current

_BATCH = 512
_BAD_DATA = (400, 413)  # the same spans would be refused again, and hold up all the later ones
_SCOPE = InstrumentationScope("duly")
_attached: ContextVar[Token[context.Context] | None] = ContextVar("duly_trace", default=None)


class TraceReporter:
    subscriber: Subscriber = "traces"

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._status = ledger, 0
        # The exporter does not say why it has failed, so the collector's status is noted here.
        session = requests.Session()
        session.hooks["response"].append(self._note_status)
        has_own = any(re.fullmatch(r"OTEL_\w+_CREDENTIAL_PROVIDER", name) for name in os.environ)
        self._exporter = OTLPSpanExporter(session=None if has_own else session)
        self._sampler = TracerProvider(shutdown_on_exit=False).sampler  # by OTEL_TRACES_SAMPLER
        given = os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
        named = "OTEL_SERVICE_NAME" in os.environ or SERVICE_NAME in given
        self._resource = Resource.create({} if named else {SERVICE_NAME: "duly"})
        signals.task_prerun.connect(self._enter_step)
        signals.task_postrun.connect(self._leave_step)

    def report(self, events: list[FeedEvent]) -> None:
        spans = (span for run in events for span in self._known_spans(run))
        while batch := list(islice(spans, _BATCH)):
            self._status = 0
            if self._exporter.export(batch) is not SpanExportResult.SUCCESS:
                if self._status in _BAD_DATA:
                    raise InvalidValue(f"The collector answered {self._status} to a run's spans.")
                raise NotSent("the collector did not take them")

    def _note_status(self, response: requests.Response, **_: object) -> None:
        self._status = response.status_code

    def _known_spans(self, run: FeedEvent) -> Iterator[ReadableSpan]:
        with suppress(NotFound):  # it has been deleted from history, with its graph
            yield from self._spans(run)

    def _spans(self, run: FeedEvent) -> Iterator[ReadableSpan]:
        trace_id = ids.trace_id(run["run"], run["created"])
        for span in Spans(self._ledger, run) if self._is_sampled(trace_id, run["name"]) else ():
            yield ReadableSpan(
                span.name,
                _context(trace_id, span.id),
                parent=_context(trace_id, span.parent) if span.parent else None,
                resource=self._resource,
                attributes={"duly.job": run["name"], "duly.run": run["run"], **span.attributes},
                events=_events(span),
                links=[trace.Link(_context(*link)) for link in span.links],
                status=trace.Status(trace.StatusCode["ERROR" if span.error else "UNSET"]),
                start_time=span.start * 10**6,
                end_time=span.end * 10**6,
                instrumentation_scope=_SCOPE,
            )

    def _is_sampled(self, trace_id: str, name: str) -> bool:
        outcome = self._sampler.should_sample(context.Context(), int(trace_id, 16), name)
        return outcome.decision is Decision.RECORD_AND_SAMPLE

    def _enter_step(self, **_: object) -> None:
        """The spans that a step's code makes become children of its attempt's span."""
        if attempt := current.get():
            claim = attempt.claim
            trace_id = _trace_of(attempt.context.ledger, claim.run)
            span = ids.attempt_span_id(claim.run, claim.address, claim.attempt)
            parent = trace.NonRecordingSpan(
                _context(trace_id, span, self._is_sampled(trace_id, claim.name))
            )
            _attached.set(context.attach(trace.set_span_in_context(parent)))

    def _leave_step(self, **_: object) -> None:
        if token := _attached.get():
            _attached.set(None)
            context.detach(token)


@lru_cache(maxsize=1024)
def _trace_of(ledger: Ledger, run: str) -> str:
    return ids.trace_id(run, ledger.history.records([run])[0]["created"])


def _context(trace_id: str, span: str, sampled: bool = True) -> trace.SpanContext:
    return trace.SpanContext(int(trace_id, 16), int(span, 16), False, trace.TraceFlags(sampled))


def _events(span: Span) -> list[Event]:
    if not (span.error and span.parent):
        return []
    attributes = {"exception.type": span.error.type, "exception.message": span.error.message}
    return [Event("exception", attributes, span.end * 10**6)]
