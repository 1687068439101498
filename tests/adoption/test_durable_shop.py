"""A Django shop with the usual packages, on real workers. Only one line knows of duly, but for its flows."""

import json
import sqlite3
from contextlib import closing
from importlib.util import find_spec

import pytest

from adoption import projects
from adoption.projects import ask
from support import kill_family, until

FILES = {
    "proj/__init__.py": "from .celery import app as celery_app",
    "proj/settings.py": """
        import os

        INSTALLED_APPS = ["shop", "django_celery_beat", "django_celery_results"]
        # A transaction that reads before it writes would fail at once, whatever the timeout.
        waits = {"timeout": 30, "transaction_mode": "IMMEDIATE"}
        DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db", "OPTIONS": waits}}
        CELERY_BROKER_URL = os.environ["BROKER"]
        CELERY_RESULT_BACKEND, CELERY_RESULT_EXTENDED = "django-db", True
        CELERY_BEAT_SCHEDULER = "django_celery_beat.schedulers:DatabaseScheduler"
        CELERY_BEAT_SCHEDULE = {"stock-take": {"task": "shop.tasks.take_stock", "schedule": 1}}
        CELERY_BEAT_SCHEDULE["audit"] = {"task": "audit", "schedule": 1}
    """,
    "proj/celery.py": """
        import os

        from celery import Celery

        os.environ.setdefault("DJANGO_SETTINGS_MODULE", "proj.settings")
        app = Celery("proj")
        app.config_from_object("django.conf:settings", namespace="CELERY")
        app.autodiscover_tasks()
        if os.environ["DURABLE"]:
            __import__("duly").adopt(app, durable=True)
    """,
    "shop/__init__.py": "",
    "shop/models.py": """
        from django.db import models

        class Event(models.Model):
            order, name = models.IntegerField(), models.TextField()
    """,
    "shop/tasks.py": """
        import os, time

        from celery import chord, shared_task

        from shop.models import Event

        def record(order, name):
            Event.objects.get_or_create(order=order, name=name)

        def hold(name):
            while not os.path.exists(name):
                time.sleep(0.02)

        @shared_task(bind=True, autoretry_for=(ConnectionError,), default_retry_delay=0.2)
        def charge(self, order):
            if not self.request.retries:
                raise ConnectionError("the bank is busy")
            record(order, "paid")

        @shared_task
        def pack(order, item):
            record(order, f"packing {item}")
            hold("boxes")
            return item

        @shared_task
        def ship(items, order):
            record(order, f"shipped {items}")

        @shared_task
        def take_stock():
            record(0, "stock taken")

        def place(order):
            return (charge.si(order) | chord([pack.si(order, x) for x in (1, 2)], ship.s(order))).delay()
    """,
    "shop/extras.py": """
        import json, os

        import sentry_sdk
        from celery import shared_task
        from celery_progress.backend import ProgressRecorder
        from celery_singleton import Singleton
        from sentry_sdk.integrations.celery import CeleryIntegration

        from shop.tasks import hold

        def keep(file, value):
            with open(file, "a") as lines:
                lines.write(json.dumps(value) + "\\n")

        class Kept(sentry_sdk.transport.Transport):
            def capture_envelope(self, envelope):
                if event := envelope.get_event():
                    keep("sentry", [event["tags"], event["contexts"]["trace"]["trace_id"]])

        # By itself it would import every library that it knows, which takes seconds.
        only = {"integrations": [CeleryIntegration()], "auto_enabling_integrations": False}
        sentry_sdk.init("http://key@127.0.0.1/1", transport=Kept, traces_sample_rate=1, **only)

        if os.environ["TRACES"]:
            from opentelemetry import trace
            from opentelemetry.instrumentation.celery import CeleryInstrumentor
            from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

            class Spans(SpanProcessor):
                def on_end(self, span):
                    keep("spans", [span.name, span.context.trace_id])

            trace.set_tracer_provider(provider := TracerProvider())
            provider.add_span_processor(Spans())
            CeleryInstrumentor().instrument(skip_dep_check=True)

        @shared_task(bind=True, base=Singleton)
        def export(self):
            print("exporting")
            ProgressRecorder(self).set_progress(40, 100)
            hold("seen")

        @shared_task
        def fail():
            raise LookupError("no such " + "item")
    """,
    "shop/flows.py": """
        import threading

        import sentry_sdk
        from celery import group, shared_task
        from duly import flow, step

        from shop.extras import export, keep
        from shop.tasks import take_stock

        @shared_task
        def visit(*_):
            trace = sentry_sdk.get_traceparent().partition("-")[0]
            (thread := threading.Thread(target=keep, args=["visits", trace])).start()
            thread.join()  # Sentry and duly both wrap it

        @step
        def leave(_):
            return "left"

        tour = flow("tour", visit.s() | group(visit.s(), visit.s()) | visit.s() | leave.s())
        download = flow("download", export.s())
        flow("audit", take_stock.s())
    """,
    "shell.py": """
        import time

        import django, proj

        django.setup()
        from shop.tasks import *
    """,
}
EXTRAS = "shop.extras,shop.flows"
HAS_INSTRUMENTATION = bool(find_spec("opentelemetry.instrumentation"))


@pytest.fixture(scope="module")
def site(shared_site):
    site = projects.clear(shared_site)
    site.env |= {"DURABLE": "yes", "TRACES": "yes" * HAS_INSTRUMENTATION}
    for name, text in FILES.items():
        site.write(name, text)
    site.python("-m", "django", "migrate", "--run-syncdb", "--settings", "proj.settings")
    return site


def query(site, sql):
    with closing(sqlite3.connect(site.root / "db", timeout=30)) as db:
        return db.execute(sql).fetchall()


def events(site, prefix):
    return sorted(query(site, f"select `order`, name from shop_event where name like '{prefix}%'"))


def lines(site, name):
    path = site.root / name
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def start(site, *flags):
    quick = "--without-mingle", "--without-gossip", "-l", "INFO"
    return site.spawn("celery", "-A", "proj", "worker", "-c2", *quick, *flags)


def kill_while_packing(site, orders):
    (site.root / "boxes").unlink(missing_ok=True)
    before = len(events(site, "packing"))
    worker = start(site)
    ask(site, f"answer = [place(order).id for order in {orders}]", "shell")
    until(lambda: len(events(site, "packing")) == before + 2)
    kill_family(worker)
    site.release("boxes")


def test_kill_9_loses_orders_without_the_line_and_none_with_it(site):
    site.env["DURABLE"] = ""
    kill_while_packing(site, [1, 2])
    worker = start(site)
    ask(site, "answer = place(3).get(60, interval=0.05)", "shell")
    kill_family(worker)
    assert len(events(site, "shipped")) < 3

    site.env["DURABLE"] = "yes"
    kill_while_packing(site, [11, 12, 13])
    start(site, "--include", EXTRAS)
    until(lambda: len([x for x in site.runs("shop.tasks.pack") if x.state == "waiting"]) == 2)
    for item in site.json("-A", "proj", "inbox"):
        site.duly("-A", "proj", "approve", item["run"])
    until(lambda: {(n, "shipped [1, 2]") for n in (11, 12, 13)} <= set(events(site, "shipped")))
    assert sorted(x.input[1] for x in site.runs("shop.tasks.ship") if x.input[1] > 10) == [
        11,
        12,
        13,
    ]


@pytest.fixture
def worker(site):
    """The last one of the test above, unless this is run alone."""
    site.release("boxes")
    running = [x for x in site.processes if x.poll() is None and EXTRAS in x.args]
    return running[0] if running else start(site, "--include", EXTRAS)


def test_the_usual_packages_work(site, worker):
    beat = site.beat("proj")
    code = """
        import contextlib, sentry_sdk
        from celery_progress.backend import Progress
        from opentelemetry import trace
        from shop.extras import export, fail

        first, second = export.delay(), export.delay()
        while first.state != "PROGRESS":
            time.sleep(0.02)
        answer = {"same": first.id == second.id, "progress": Progress(first).get_info()["progress"]}
        open("seen", "w").close()
        with sentry_sdk.start_span(name="request") as span:
            failed, answer["sentry"] = fail.delay(), span.trace_id
        with trace.get_tracer("shop").start_as_current_span("request") as span:
            order, answer["trace"] = place(20), span.get_span_context().trace_id
        order.get(60, interval=0.05), failed.get(60, interval=0.05, propagate=False)
        answer |= {"order": order.id, "failed": failed.id}
    """
    seen = ask(site, code, "shell")
    assert (seen["same"], seen["progress"]["percent"]) == (True, 40)
    rows = "select task_name, status from django_celery_results_taskresult where task_id = '{}'"
    assert query(site, rows.format(seen["order"])) == [("shop.tasks.ship", "SUCCESS")]
    ((tags, trace),) = until(lambda: lines(site, "sentry"))
    assert (tags["celery_task_id"], trace) == (seen["failed"], seen["sentry"])
    until(lambda: "LookupError: no such item" in worker.log.read_text())
    assert "exporting" in worker.log.read_text()
    until(lambda: [x for x in site.runs("shop.tasks.take_stock") if x.state == "succeeded"])
    until(lambda: [x for x in site.runs("audit") if x.state == "succeeded"])
    kill_family(beat)
    if not HAS_INSTRUMENTATION:
        pytest.skip("all but OpenTelemetry's instrumentation, which `make test` installs")
    until(lambda: ["run/shop.tasks.ship", seen["trace"]] in lines(site, "spans"))
    ran = [
        name for name, trace in lines(site, "spans") if trace == seen["trace"] and "run/" in name
    ]
    assert sorted(x.rpartition(".")[2] for x in ran) == ["charge", "charge", "pack", "pack", "ship"]


def test_the_usual_packages_work_with_flows(site, worker):
    (site.root / "seen").unlink(missing_ok=True)
    code = """
        import sentry_sdk
        from celery_progress.backend import Progress
        from opentelemetry import trace
        from shop.flows import download, tour

        first, second = download.delay(), download.delay()
        while first.state != "PROGRESS":
            time.sleep(0.02)
        answer = {"same": first.id == second.id, "progress": Progress(first).get_info()["progress"]}
        open("seen", "w").close()
        with trace.get_tracer("shop").start_as_current_span("request") as span:
            with sentry_sdk.start_span(name="request") as other:
                (result := tour.delay()).get(60)
        answer |= {"run": result.id, "sentry": other.trace_id, "trace": span.get_span_context().trace_id}
    """
    seen = ask(site, code, "shell")
    assert (seen["same"], seen["progress"]["percent"]) == (True, 40)
    assert lines(site, "visits") == [seen["sentry"]] * 4
    rows = "select task_name, result from django_celery_results_taskresult where task_id like '{}%'"
    expected = [("shop.flows.visit", "null")] * 4 + [("tour", '"left"')]
    assert sorted(query(site, rows.format(seen["run"]))) == expected
    if not HAS_INSTRUMENTATION:
        pytest.skip("all but OpenTelemetry's instrumentation, which `make test` installs")
    spans = [x for x in lines(site, "spans") if "shop.flows" in x[0]]
    assert {trace for _, trace in spans} == {seen["trace"]}
    assert [name for name, _ in spans if "run/" in name][3:] == [
        "run/shop.flows.visit",
        "run/shop.flows.leave",
    ]
