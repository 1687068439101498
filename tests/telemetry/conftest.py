import gzip
import json
import os
import re
import textwrap
from datetime import UTC, datetime
from types import SimpleNamespace
from zoneinfo import available_timezones

import pytest
from cronsim import CronSim
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from sentry_sdk.envelope import Envelope

from duly.config.workspace import Workspace
from duly.jobs.publisher import Publisher
from duly.jobs.registry import JobRegistry
from duly.schedule.entries import Entries
from duly.telemetry import app
from duly.telemetry.relay import Relay
from support.provider import Loopback

_ZONES = available_timezones() - {"Factory", "localtime"}


@pytest.fixture(autouse=True)
def _no_real_receivers(monkeypatch):
    for name in [x for x in os.environ if x.startswith(("SENTRY_", "OTEL_", "DULY_METRICS"))]:
        monkeypatch.delenv(name)


class Receiver(Loopback):
    """Takes Sentry's envelopes, and spans over OTLP."""

    def __init__(self):
        super().__init__(self._respond)
        self.events, self.check_ins, self.spans, self.raw, self.status = [], [], [], b"", 200
        self.most_bytes = 20 * 2**20  # of spans in one request, by the Collector's default
        self.dsn = self.url.replace("://", "://public@") + "/1"

    def _respond(self, handler, body):
        if self.status != 200:
            return self.status, {}, b""
        body = gzip.decompress(body) if handler.headers["content-encoding"] == "gzip" else body
        self.raw += body
        if handler.path == "/v1/traces":
            if handler.headers["content-type"] != "application/x-protobuf":
                return 415, {}, b""
            if len(body) > self.most_bytes:
                return 400, {}, b""
            [batch] = ExportTraceServiceRequest.FromString(body).resource_spans
            self.service = _values(batch.resource.attributes)["service.name"]
            self.spans += [_span(span) for scope in batch.scope_spans for span in scope.spans]
            return 200, {"content-type": "application/x-protobuf"}, b""
        assert handler.path == "/api/1/envelope/"
        if "sentry_key=public" not in handler.headers.get("x-sentry-auth", ""):
            return 401, {}, {"detail": "missing authorization information"}
        for item in Envelope.deserialize(body).items:
            kinds = {"event": self.events, "check_in": self.check_ins}
            # Sentry answers 200 first, and only then drops a check-in that it cannot take.
            if item.type != "check_in" or _is_valid(json.loads(item.get_bytes())):
                kinds.get(item.type, []).append(json.loads(item.get_bytes()))
        return 200, {}, {}


def _is_valid(check_in):
    """Apply the rules of Sentry's monitors/validators.py."""
    config = check_in["monitor_config"]
    kind, value = config["schedule"]["type"], config["schedule"]["value"]
    return (
        re.fullmatch(r"[a-z0-9_-]{1,50}", check_in["monitor_slug"])
        and re.fullmatch(r"[0-9a-f]{32}", check_in["check_in_id"])
        and check_in["status"] in ("in_progress", "ok", "error")
        and 0 <= (check_in.get("duration") or 0) * 1000 < 2**31
        and 1 <= config["checkin_margin"] <= 40_320
        and 1 <= config["max_runtime"] <= 10_080
        and config["timezone"] in _ZONES
        and (
            len(value.split()) == 5 and CronSim(value, datetime.now(UTC))
            if kind == "crontab"
            else isinstance(value, int) and value > 0
        )
    )


def _values(attributes):
    return {x.key: getattr(x.value, x.value.WhichOneof("value")) for x in attributes}


def _span(span):
    assert (len(span.trace_id), len(span.span_id)) == (16, 8) and any(span.span_id)
    assert 0 < span.start_time_unix_nano <= span.end_time_unix_nano
    return SimpleNamespace(
        name=span.name.rpartition(".")[2],
        trace=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex() or None,
        seconds=(span.end_time_unix_nano - span.start_time_unix_nano) / 1e9,
        failed=span.status.code == span.status.STATUS_CODE_ERROR,
        about=_values(span.attributes),
        errors=[_values(event.attributes) for event in span.events],
        links=[(link.trace_id.hex(), link.span_id.hex()) for link in span.links],
    )


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


class Post:
    """A workspace on the test kit, whose scheduler and relays are driven by hand."""

    def __init__(self, kit, root):
        self.kit, self.root, self.ledger = kit, root, kit.ledger
        self.workspace = kit.engine.workspace = Workspace(root)
        redbeat = SimpleNamespace(key_prefix="redbeat:", schedule_key="redbeat::schedule")
        self.clock, self.relays = Entries(kit.engine.ledger, redbeat), []
        kit.now = datetime.fromisoformat("2027-02-03T04:00Z")
        self.write("policies/zone.toml", 'tz = "UTC"')

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(textwrap.dedent(text))

    def publish(self, jobs):
        self.write("beat/jobs.toml", jobs)
        Publisher(self.kit.engine, self.clock).publish(JobRegistry.read(self.kit.engine))

    def tick(self, at):
        self.kit.now = datetime.fromisoformat(f"2027-02-03T{at}Z")
        while (seen := self.clock.timetable.look(1000))[2]:
            self.clock.fire(seen[2], seen[1])
        self.kit.advance(0)

    def watch(self):
        self.relays = [Relay(self.ledger, x) for x in app.reporters(self.kit.engine)]

    def send(self):
        for relay in self.relays:
            relay.drain()


@pytest.fixture
def post(kit, tmp_path):
    (tmp_path / "post").mkdir()
    return Post(kit, tmp_path / "post")
