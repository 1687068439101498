import re
import shutil
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from duly import flow, record_spend, sleep, step
from duly.config.settings import Retention
from duly.ledger import keys
from duly.ledger.retention import RetentionService
from duly.telemetry import exporter
from duly.web import health
from duly.web.app import Site

OPS = Path(__file__).parents[2] / "ops"


def client(post, part=exporter, host="127.0.0.1"):
    return TestClient(part.build(Site(post, host, 8040)), "http://127.0.0.1:8040")


def scrape(post):
    response = client(post).get("/metrics")
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    families = text_string_to_metric_families(response.text)
    return {
        " ".join([sample.name, *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


def test_runs_are_counted_from_zero_and_still_count_when_they_have_left_redis(post):
    @step
    def buy(*_) -> None:
        record_spend(0.25, "speech")

    flow("slow", buy.s() | sleep("2m"))
    post.publish("""
        good = { every = "1h", flow = "slow" }
        bad = { every = "1h", command = "exit 3" }
    """)
    assert scrape(post)["duly_runs_total bad failed"] == 0
    post.tick("07:00")
    assert scrape(post)["duly_runs_open"] == 1
    post.kit.advance("10m")
    found, seven = scrape(post), post.kit.now.timestamp() - 600
    expected = {
        "duly_runs_total bad failed": 1,
        "duly_runs_total bad missed": 2,
        "duly_runs_total good succeeded": 1,
        "duly_step_failures_total bad": 1,
        "duly_run_duration_seconds_bucket 60 good": 0,
        "duly_run_duration_seconds_bucket 300 good": 1,
        "duly_run_duration_seconds_count good": 1,
        "duly_run_duration_seconds_sum good": 120,
        "duly_last_success_timestamp_seconds good": seven + 120,
        "duly_last_success_timestamp_seconds bad": 0,
        "duly_last_failure_timestamp_seconds bad": seven,
        "duly_next_slot_timestamp_seconds good": seven + 3600,
        "duly_spend_dollars day": 0.25,
        "duly_budget_dollars day": 25,
    }
    assert {name: found[name] for name in expected} == expected
    post.ledger.location.root = post.root
    RetentionService(post.ledger).save()
    RetentionService(post.ledger).maintain(Retention(after=0))
    assert post.ledger.history.counts()["runs"] == 0
    found = scrape(post)
    assert {name: found[name] for name in expected} == expected


def test_a_job_on_a_hook_is_counted_from_zero_without_loading_the_users_code(post):
    assert "duly_runs_total work failed" not in scrape(post)
    post.write("beat/jobs.toml", 'work = { on = "builds", flow = "not-loaded" }')
    assert scrape(post)["duly_runs_total work failed"] == 0


def test_a_full_server_can_be_scraped(post):
    post.ledger.connection.call("CONFIG", "SET", "maxmemory", 1)
    assert scrape(post)["duly_ledger_up"] == 1


def test_work_that_no_worker_can_take_is_shown_by_its_queue(post):
    @step(queue="gpu")
    def render() -> None: ...

    render.delay()
    post.kit.advance(0)
    post.ledger.connection.call("DEL", keys.LEASES)
    render.delay(), render.delay()
    found = scrape(post)
    assert found["duly_steps_ready gpu"] == found["duly_steps_unserved gpu"] == 2


def test_an_outage_is_answered_and_not_waited_out(post, server):
    probe = client(post, health)
    assert (probe.get("/healthz").status_code, probe.post("/healthz").status_code) == (503, 405)
    assert "no scheduler" in probe.get("/healthz").text
    server.kill()
    assert probe.get("/healthz").text == "no ledger\n"
    assert scrape(post) == {"duly_ledger_up": 0}
    server.start()


def test_metrics_need_the_token_from_anywhere_but_this_host(post, monkeypatch):
    def status(host="127.0.0.1", **headers):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return client(post, host=host).get("/metrics", headers=named).status_code

    assert (status(), status(Host="localhost:8040")) == (200, 200)
    assert {status("0.0.0.0"), status(Host="example.com"), status(X_Forwarded_For="::1")} == {401}
    monkeypatch.setenv("DULY_METRICS_TOKEN", "let-me-in")
    assert (status(), status(Authorization="Bearer wrong")) == (401, 401)
    assert status("0.0.0.0", Authorization="Bearer let-me-in") == 200


def test_the_alert_rules_and_the_manual_name_the_metrics_that_there_are(post):
    served = set(re.findall(r"# TYPE (\w+)", client(post).get("/metrics").text))
    used = set(re.findall(r"duly_\w+", (OPS / "alerts.yml").read_text()))
    assert used and used <= served
    assert set(re.findall(r"duly_\w+", (OPS.parent / "docs/monitoring.md").read_text())) == served


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_accepts_the_metrics_and_the_alerts_fire_as_they_should(post):
    post.publish('job = { every = "1h", command = "true" }')
    scrape(post), post.tick("05:00")
    text = client(post).get("/metrics").text
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    subprocess.run(["promtool", "test", "rules", OPS / "alerts.test.yml"], check=True)
