"""A ledger knows whose it is, and takes work only on a server that will keep it."""

import shutil
import threading

import pytest

from duly.ledger import Connection, Ledger
from support import Site, until

SEVEN = 'main = flow("main", step(lambda n=7: (hold("go"), n)[1], name="seven").s())'


@pytest.fixture
def other(tmp_path, server):
    other = Site(tmp_path / "other", server)
    yield other
    other.close()


def test_a_second_workspace_is_refused_and_told_how_to_say_that_it_is_the_first(site, other):
    site.duly("runs")
    for said in (other.duly("runs", status=2).stderr, other.celery("worker", status=1).stderr):
        assert "belongs to another workspace" in said
    other.write("workspace.toml", said.partition("put ")[2].partition(" in its")[0])
    assert other.json("runs") == []


@pytest.mark.parametrize("twin", ["has no id", "is a copy"])
def test_a_scheduler_does_not_replace_jobs_of_which_it_has_none(site, other, twin):
    site.write("beat/jobs.toml", '[orders]\nevery = "1h"\ncommand = "true"')
    other.write("beat/jobs.toml", '[posts]\nevery = "1h"\ncommand = "true"')
    (other.root / "workspace.toml").unlink()
    if twin == "is a copy":
        shutil.copy(site.root / "workspace.toml", other.root)
    site.beat()
    until(site.ledger.history.beat_is_running)
    assert "jobs of another workspace, such as 'orders'" in other.duly("up", status=2).stderr
    assert other.beat().wait(60) != 0
    assert list(site.ledger.jobs.published()) == ["orders"]
    other.env["DULY_ACCEPT_RISK"] = "replace-jobs"
    other.beat()
    until(lambda: list(site.ledger.jobs.published()) == ["posts"])


@pytest.mark.parametrize("left", [".duly", "workspace.toml"])
def test_a_workspace_that_has_lost_its_url_starts_no_private_ledger_unasked(site, left):
    site.flows(SEVEN)
    site.duly("run", "main")
    shutil.rmtree(site.root / ".duly") if left != ".duly" else (
        site.root / "workspace.toml"
    ).unlink()
    site.env["DULY_REDIS_URL"] = ""
    for command in (["up"], ["run", "main"]):
        assert "DULY_REDIS_URL is not set" in site.duly(*command, status=2).stderr
    assert not (site.root / ".duly/data").exists()
    site.env["DULY_REDIS_URL"] = "private"
    assert site.json("runs") == []


@pytest.mark.parametrize(
    ("setting", "risk"),
    [("appendonly no", "no-persistence"), ("maxmemory-policy volatile-lru", "eviction")],
)
def test_a_server_that_can_lose_work_is_refused_until_it_is_mended_or_accepted(site, setting, risk):
    site.flows(SEVEN)
    site.ledger.connection.call("CONFIG", "SET", *setting.split())
    said = site.duly("run", "main", status=2).stderr
    assert f"DULY_ACCEPT_RISK={risk}" in said and site.json("runs") == []
    assert said == site.duly("up", status=2).stderr == site.celery("worker", status=1).stderr
    site.env["DULY_ACCEPT_RISK"] = risk
    site.duly("run", "main")
    del site.env["DULY_ACCEPT_RISK"]
    site.ledger.connection.call(*said.split("`")[1].split())
    site.duly("run", "main")


def test_a_run_of_the_same_id_in_another_database_does_not_answer(site, other, server):
    other.env["DULY_REDIS_URL"] = url = f"{server.url[:-1]}1"
    other.ledger, heard = Ledger(Connection(url)), {}
    for n, each in enumerate((site, other)):
        each.flows(SEVEN)
        each.duly("run", "main", "--input", n, "--idempotency-key", "daily")
        each.worker("-c1")
    waiting = threading.Thread(target=lambda: heard.update(site.ledger.runs.wait("daily", 60)))
    waiting.start()
    until(lambda: site.ledger.connection.call("PUBSUB", "CHANNELS", "duly:done*"))
    other.release("go")
    assert other.wait("daily").output == 1
    site.release("go")
    waiting.join()
    assert heard["output"] == "0"
