"""The tables, and searching them, on both kinds of database."""

import json
import random
import re
import signal
import sqlite3
from contextlib import closing
from datetime import datetime

import psycopg
import pytest
from celery import group
from celery.backends.cache import CacheBackend
from click.testing import CliRunner

from duly import approval, each, flow, record_spend, step
from duly.budgets import costs
from duly.celery import backend
from duly.celery.backend import result_of
from duly.cli import runs as cli
from duly.errors import HistoryUnavailable, Skip
from duly.history import Cursor, Search, database, store
from duly.history.rows import microseconds
from duly.ledger import Ledger, saving
from duly.ledger.retention import RetentionService
from duly.operations import inbox


def sql(kit, query):
    return [tuple(row) for row in kit.ledger.store.database().query(query)]


@pytest.fixture
def work(kit):
    @step(name="act")
    def act(how):
        if how == "skip":
            raise Skip("nothing new")
        if how == "wait":
            return approval("Go?")
        if how != "ok":
            raise ValueError(how)
        return how

    return act


def test_runs_steps_calls_and_tags_are_ordinary_rows(kit, either_database, retain, work):
    @step(name="buy")
    def buy(n):
        record_spend(0.25, "speech")
        return group(work.si("ok"), work.si("no\0 'good' ü"))

    kit.now = kit.now.fromisoformat("2027-03-01T09:00:00Z")
    flow("shop", each(buy.s())).apply_async([[1]], task_id="a", tags={"customer": "c-12"})
    assert retain(0) == 1

    [(*row, created, ended)] = sql(
        kit, "SELECT id, name, state, error, cost_usd, created_at, ended_at FROM runs"
    )
    assert row == ["a", "shop", "failed", "ValueError: no\ufffd 'good' ü", 0.25]
    assert (
        microseconds(created) // 1000 == microseconds(ended) // 1000 == kit.now.timestamp() * 1000
    )
    steps = "SELECT name, state, attempts FROM steps WHERE run_id = 'a' AND name = 'act' ORDER BY 2"
    assert sql(kit, steps) == [("act", "failed", 1), ("act", "succeeded", 1)]
    assert sql(kit, "SELECT run_id, model, cost_usd FROM model_calls") == [("a", "speech", 0.25)]
    assert sql(kit, "SELECT run_id, name, value FROM tags") == [("a", "customer", "c-12")]

    kit.retry("a")
    retain(0)
    assert sql(kit, "SELECT count(*) FROM runs") == sql(kit, "SELECT count(*) FROM tags") == [(1,)]
    assert sql(kit, steps) == [("act", "failed", 2), ("act", "succeeded", 1)]


def test_a_search_finds_each_run_once_and_in_order_wherever_it_is(
    kit, either_database, retain, work
):
    """Some are only in history, some in both places, some only in Redis, and some are retried."""
    chance, flows = random.Random(1), [flow(name, work.s()) for name in ("a", "b")]
    made, history = [], kit.ledger.history
    for stage in ("8d", 0, None):
        for _ in range(25):
            how = chance.choice(["ok", "skip", "wait", "Disk 100% full", "disk_gÖne"])
            tags = {"t": chance.choice("xy"), "u": chance.choice("xy")}
            run = chance.choice(flows).apply_async(
                [how], task_id=f"{chance.choice('aB-é')}{len(made)}", tags=tags
            )
            made.append(run.id)
            kit.advance(chance.choice([0, 0, 1]))
        if stage is not None:
            retain(stage)
    kit.replace(work, lambda how: approval("Now?"))
    for run in [x for x in history.records(made) if x["state"] == "failed"][::4]:
        kit.retry(run["id"])
    everything = list(history.runs())
    assert sorted(x["id"] for x in everything) == sorted(made)
    assert [x["created"] for x in everything] == sorted(
        (x["created"] for x in everything), reverse=True
    )
    errors = {x["id"]: kit.show(x["id"], settle=False).error or "" for x in everything}
    times, matched = [None, *(x["created"] / 1000 for x in everything[::20])], 0
    for _ in range(150):
        wanted = Search(
            chance.choice([None, None, "a"]),
            chance.choice([None, None, None, "failed", "succeeded", "waiting", "skipped"]),
            chance.choice([0, chance.choice(times) or 0]),
            chance.choice([None, chance.choice(times)]),
            chance.choice([(), (), [("t", "x")], [("t", "y"), ("u", "x")]]),
            chance.choice([None, None, None, "DISK", "0% f", "k_", "öN", "\0", "\udcff"]),
        )
        expected = [
            x["id"]
            for x in everything
            if wanted.name in (None, x["name"])
            and wanted.state in (None, x["state"])
            and wanted.since <= x["created"] / 1000 < (wanted.until or 1e12)
            and x["tags"].items() >= set(wanted.tags)
            and (wanted.error or "").lower() in errors[x["id"]].lower()
        ]
        found, at = [], Cursor()
        while at:
            ids, at = history.page(wanted, at, 7)
            found += ids
        assert found == expected, wanted
        matched += bool(found)
    assert matched > 50
    assert history.ended_since("skipped", 0) == sum(x["state"] == "skipped" for x in everything)
    newest = [x["id"] for x in everything if x["name"] == "a"][:30]
    assert {x["id"] for x in history.newest(["a"], 100)["a"]} >= set(newest)


def test_the_command_searches_between_dates(kit, retain, work, monkeypatch):
    monkeypatch.setattr(cli, "deployment", lambda: kit)
    for day in (1, 2, 3):
        kit.now = datetime(2030, 3, day, 12).astimezone()
        work.apply_async(["ok"], task_id=f"day-{day}")
        retain(0)

    def found(*options):
        result = CliRunner().invoke(cli.list_runs, options)
        return result.exit_code, re.findall(r"day-(\d)", result.output)

    assert found("--since", "2030-03-02") == (0, ["3", "2"])
    assert found("--since", "2030-03-01T12:01", "--until", "1h") == (0, ["2"])
    assert found("--until", "2030-03-02") == (0, ["1"])
    assert found("--since", "2030-02-30") == found("--since", "0001-01-01") == (2, [])


def test_costs_by_tag_count_children_and_open_runs_once(home, either_database, retain):
    pay = step(lambda usd: record_spend(usd, "speech") or usd, name="pay")
    outer = flow("outer", flow("inner", pay.s()).s())
    asks = flow("asks", pay.s() | approval("Go?"))
    for customer in ("c-1", "c-2"):
        outer.apply_async([1], tags={"customer": customer})
    retain("1d", after=0)
    outer.apply_async([2], tags={"customer": "c-1"})
    asks.apply_async([4], tags={"customer": "c-1"})
    for _ in range(2):
        home.kit.settle()
        report = costs.costs(home.deployment, 7, [("customer", "c-1")])
        assert [(x.name, x.cost_usd, x.runs) for x in report.spenders] == [
            ("asks", 4, 1),
            ("outer", 3, 2),
        ]
        assert [x.cost_usd for x in report.days[-2:]] == [1, 6]
        retain(0)


def test_a_run_that_changes_as_it_is_saved_is_saved_again(kit, retain, work, monkeypatch):
    run, write = kit.run(work, "broken"), store.write
    kit.replace(work, lambda how: "mended")

    def retry_meanwhile(*arguments):
        write(*arguments)
        kit.advance(1)
        kit.retry(run)

    with monkeypatch.context() as patch:
        patch.setattr(store, "write", retry_meanwhile)
        saving.save(kit.ledger)
    assert sql(kit, "SELECT state FROM runs") == [("failed",)]
    assert (retain(), kit.show(run).output) == (0, "mended")


def test_a_run_that_the_database_has_lost_is_saved_again_and_not_trimmed(kit, retain, work):
    run = kit.run(work, "ok")
    retain(0)
    sql(kit, "DELETE FROM runs")
    assert retain() == 1
    assert (retain("2m"), kit.show(run).output) == (0, "ok")


@pytest.mark.parametrize("either_database", ["postgres"], indirect=True)
@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_while_postgres_is_down_runs_wait_with_one_alert_and_none_is_pending(
    kit, either_database, retain, work, postgres, fault, monkeypatch, caplog
):
    old = kit.run(work, "ok")
    assert retain() == 0
    plain = backend._backend_class(CacheBackend)(
        app=kit.engine.app, engine=lambda: kit.engine, all_runs=lambda: False, url="memory://"
    )
    with monkeypatch.context() as patch:
        patch.setattr("duly.history.postgres._ANSWER_SECONDS", 0.1)
        postgres.kill() if fault == "killed" else postgres.signal(signal.SIGSTOP)
        kit.ledger.location.url += "?connect_timeout=2"
        try:
            new = kit.run(work, "ok")
            assert (retain("1m"), result_of(kit.engine, new.id).get()) == (1, "ok")
            if fault == "killed":
                assert retain() == 1
                with pytest.raises(HistoryUnavailable, match=r"postgresql://127\.0\.0\.1"):
                    plain.get_task_meta(old.id)
                assert plain.get_task_meta("a-plain-task")["status"] == "PENDING"
            [alert] = inbox.items(kit.ledger)
        finally:
            postgres.signal(signal.SIGCONT)
            postgres.connect().close()
    assert "waiting in Redis" in alert.question
    assert (
        kit.ledger.location.url.split(":")[2].partition("@")[0] not in alert.question + caplog.text
    )
    assert (retain(), inbox.items(kit.ledger)) == (0, [])
    assert sql(kit, "SELECT count(*), count(DISTINCT id) FROM runs") == [(2, 2)]


def test_a_host_without_the_history_says_so_and_starts_no_second_one(
    kit, either_database, retain, work, tmp_path, monkeypatch
):
    old = kit.run(work, "ok")
    retain()
    (root := tmp_path / "other").mkdir()
    other = Ledger(kit.ledger.connection, root)
    if either_database == "sqlite":  # from another folder of this host, the file is found
        assert Ledger(kit.ledger.connection, root).runs.get(old.id)["state"] == "succeeded"
        (tmp_path / ".duly").rename(tmp_path / "another disk")
    new = kit.run(work, "ok")

    assert not RetentionService(other).save()
    assert (other.runs.get(new.id)["state"], inbox.items(other), [*root.iterdir()]) == (
        "succeeded",
        [],
        [],
    )
    fix = "duly move --history" if either_database == "sqlite" else "Set DULY_HISTORY_URL"
    with pytest.raises(HistoryUnavailable, match=fix):
        other.runs.find(old.id)

    monkeypatch.setenv("DULY_ACCEPT_RISK", "new-history")
    assert RetentionService(other).save()
    assert [x["id"] for x in other.history.runs()] == [new.id]


def test_a_workspace_that_moves_takes_its_history_along(kit, retain, work, tmp_path):
    run = kit.run(work, "ok")
    retain()
    (moved := tmp_path / "moved").mkdir()
    (tmp_path / ".duly").rename(moved / ".duly")
    for root in (moved, None):
        assert Ledger(kit.ledger.connection, root).runs.get(run.id)["state"] == "succeeded"
    assert (moved / ".duly/history.sqlite").stat().st_mode & 0o077 == 0


def test_a_database_of_another_workspace_or_a_wrong_url_is_refused(kit, postgres, tmp_path):
    url = postgres.new_database()

    def history(name, url):
        (root := tmp_path / name).mkdir()
        (root / "workspace.toml").write_text(f'id = "{name}"')
        kit.ledger.connection.call("FLUSHDB")
        (ledger := Ledger(kit.ledger.connection, root)).location.url = url
        return ledger.store.database()

    with psycopg.connect(url, autocommit=True) as application:
        application.execute("CREATE TABLE tags (name text); CREATE SCHEMA own")
    with pytest.raises(HistoryUnavailable, match=r'"tags" already exists\. Give duly a database'):
        history("crowded", url)
    history("first", url := f"{url}?options=-csearch_path%3Down")
    for name, given, message in [
        ("second", url, "another workspace"),
        ("typo", "mysql://me:hunter2@host/db", "not a Postgres URL"),
        ("password", url.replace("duly:", "duly:hunter2"), "password authentication failed"),
    ]:
        with pytest.raises(HistoryUnavailable, match=message) as refusal:
            history(name, given)
        assert "hunter2" not in str(refusal.value)


def test_a_migration_is_applied_once_and_whole_and_a_newer_schema_is_refused(
    kit, either_database, retain, work, tmp_path, monkeypatch
):
    history, first = kit.ledger.store.database(), database._MIGRATIONS
    (later := tmp_path / "migrations").mkdir()
    (later / "1_tables.sql").write_text((first / "1_tables.sql").read_text())
    monkeypatch.setattr(database, "_MIGRATIONS", later)
    (later / "2_more.sql").write_text("ALTER TABLE runs ADD more text;\nNOT SQL;\n")
    with pytest.raises(HistoryUnavailable, match="syntax error"):
        history.migrate()
    (later / "2_more.sql").write_text("ALTER TABLE runs ADD more text;\n")
    assert history.migrate()["version"] == history.migrate()["version"] == "2"
    monkeypatch.setattr(database, "_MIGRATIONS", first)
    with pytest.raises(HistoryUnavailable, match="Upgrade duly"):
        history.migrate()


def test_fields_that_this_code_does_not_know_survive_and_come_back_for_a_retry(
    kit, retain, work, tmp_path
):
    run, connection = kit.run(work, "broken"), kit.ledger.connection
    connection.call(
        "HSET", f"duly:run:{run.id}", "novel:1", json.dumps([1]), "other", "é" * 2**20, "z", "1"
    )
    before = connection.call("HMGET", f"duly:run:{run.id}", "novel:1", "other", "z")
    assert retain() == 0
    with closing(sqlite3.connect(tmp_path / ".duly/history.sqlite")) as file:
        assert file.execute("SELECT date(ended_at) FROM runs").fetchall() == [
            (str(run.ended_at.date()),)
        ]
    kit.retry(run)
    assert connection.call("HMGET", f"duly:run:{run.id}", "novel:1", "other", "z") == before
