"""The archive and the backup that a release has written open whole, in either kind of history."""

import os
import signal
import tarfile
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from formats import stored_history

from duly.backups import restore, snapshots
from duly.config.workspace import Workspace
from duly.history import Search, format_1_archive, store
from duly.ledger import Connection, Ledger, keys, migration
from duly.ledger.retention import RetentionService
from duly.server import scratch
from duly.worker import processes

BACKUP = Path(__file__).with_name("format_1_backup.tar.gz")


@pytest.fixture(params=["sqlite", "postgres"])
def either_database(request, monkeypatch):
    url = request.param == "postgres" and request.getfixturevalue("postgres").new_database()
    monkeypatch.setenv("DULY_HISTORY_URL", url or "")


def check(kit):
    kit.now, history = stored_history.STORED_AT + timedelta(hours=3), kit.ledger.history
    stored_history.define()
    RetentionService(kit.ledger).save()
    query = kit.ledger.store.database().query
    counts = query("SELECT name, count(*) FROM runs GROUP BY 1 ORDER BY 1")
    assert counts == [("inner", 4), ("outer", 4), ("wide", 1)]
    assert query("SELECT count(*), sum(cost_usd) FROM model_calls") == [(4, 1)]
    assert query("SELECT count(*) FROM steps WHERE run_id = 'wide' AND name = 'echo'") == [(300,)]
    assert [x["id"] for x in history.search(Search(error="not yet"))] == ["recent", "failed"]
    assert len([*history.log("wide")]) == 300
    for run in ("failed", "recent"):
        kit.retry(run)
    outputs = {"large": "é" * 3000, "retried": "b" * 3000, "failed": "c" * 3000, "recent": "c"}
    outputs |= {"wide": list(range(300)), "open": "later"}
    assert {run: kit.show(run).output for run in outputs} == outputs
    assert len([*history.runs("inner")]) == 4  # no retry has started a child again


def test_a_backup_is_restored_with_its_archive(kit, either_database, tmp_path):
    kit.ledger.location.root = tmp_path
    restore.restore(SimpleNamespace(ledger=kit.ledger, workspace=Workspace(tmp_path)), BACKUP)
    kit.ledger.notices.clear(keys.HOLD)
    check(kit)


def test_an_upgrade_that_is_killed_at_each_stage_loses_and_doubles_nothing(
    kit, server, either_database, tmp_path
):
    with tarfile.open(BACKUP) as tar:
        tar.extractall(tmp_path / ".duly", filter="data")
    with scratch.serving(tmp_path / ".duly/ledger.rdb", 0) as url:
        old, here = Connection(url), Connection(server.url)
        old.checks_format = here.checks_format = False
        kit.ledger.connection.call("PING")  # connected before, so that it migrates nothing itself
        snapshots.replace(old, here)
    files = {x: x.read_bytes() for x in tmp_path.glob(".duly/archive/*")}

    def start_and_die(owner, name, after):
        real, calls = getattr(owner, name), []

        def dying(*arguments):
            calls.append(real(*arguments))
            if len(calls) == after:
                os.kill(os.getpid(), signal.SIGKILL)

        setattr(owner, name, dying)
        RetentionService(Ledger.at(server.url, tmp_path)).save()

    for point in (
        (migration._Migration, "_convert_run", 2),  # amid the ledger
        (store, "write", 1),  # in the first file's transaction
        (format_1_archive, "_import", 2),  # before the second is noted as done
        (store, "write", 2),  # as the runs that were in Redis are saved
    ):
        doomed = processes.fork(lambda point=point: start_and_die(*point))
        assert os.waitstatus_to_exitcode(os.waitpid(doomed, 0)[1]) == -signal.SIGKILL
        here.call("DEL", "duly:migration")  # as its expiry would

    kit.ledger.location.root = tmp_path
    check(kit)
    assert {x: x.read_bytes() for x in tmp_path.glob(".duly/archive/*")} == files


def test_damage_in_a_file_of_the_archive_costs_only_the_runs_at_that_place(kit, tmp_path, caplog):
    with tarfile.open(BACKUP) as tar:
        data = tar.extractfile("archive/2027-01-02.jsonl.gz").read()
    (folder := tmp_path / ".duly/archive").mkdir(parents=True)
    (folder / "a.jsonl.gz").write_bytes(data[:40] + bytes(20) + data[60:] + data[:50])
    kit.ledger.location.root = tmp_path
    assert 0 < len([*kit.ledger.history.runs()]) < 7
    assert caplog.text.count("is damaged at byte") >= 2
