"""What a release has stored opens under this code, and its unfinished runs go on."""

import json
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partialmethod
from pathlib import Path

import pytest
import redis
from formats import stored_jobs, stored_program

from duly.errors import DulyError, Unavailable
from duly.ledger import Ledger, keys, migration, repairs
from duly.schedule.entries import Entries
from duly.testing.kit import Kit
from support import until

HERE = Path(__file__).parent


def load(server, name):
    client = redis.Redis.from_url(server.url, protocol=2)
    for command in json.loads((HERE / name).read_text("utf-8")):
        client.execute_command(*command)
    return client


def contents(client):
    read = {b"hash": client.hgetall, b"set": client.smembers, b"string": client.get}
    read[b"zset"] = lambda key: client.zrange(key, 0, -1, withscores=True)
    return {key: read.get(client.type(key), client.dump)(key) for key in client.scan_iter()}


def start(server, root):
    """Connect as the first process of this version does."""
    ledger = Ledger.at(server.url, root)
    ledger.connection.retry_for = 0
    return ledger.history.counts()


def finish_flows(kit):
    kit.now = stored_program.STORED_AT
    flows = stored_program.define()
    assert repairs.inspect(kit.ledger.connection, 60) == ({}, True)
    assert kit.show("ended", settle=False).output == 1
    assert "no account" in kit.show("failed", settle=False).error
    for _ in range(10):  # a lease runs out only while other workers are heard
        kit.advance(1)
    kit.emit("paid", 4)
    kit.approve("asks")
    kit.retry("failed")
    outputs = {"sleeps": 4, "asks": 4, "waits": 8, "fans": 12, "joins": 20, "large": 3000}
    outputs |= {"running": 2, "parked": 4, "queued": 2, "retrying": ["receipt", "before"]}
    assert {run: kit.show(run).output for run in outputs} == outputs
    assert (kit.show("failed").output[0], stored_program.PAID) == ("receipt", [])
    assert flows["counts"].apply_async(task_id="ended").get() == 1
    assert kit.ledger.connection.call("ZCARD", keys.OPEN) == 0


def test_the_runs_of_format_1_finish(kit, server, tmp_path):
    load(server, "format_1.json")
    assert start(server, tmp_path) == {"runs": 12, "open": 10, "inbox": 1}
    finish_flows(kit)


def test_jobs_keep_their_slots_tries_limits_followers_and_archive(server, tmp_path, monkeypatch):
    load(server, "format_1_jobs.json")
    stored_jobs.write_files(tmp_path)
    (archive := tmp_path / ".duly/archive").mkdir(parents=True)
    shutil.copy(HERE / "format_1.jsonl.gz", archive)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("duly.celery.engine.Engine.current", None)
    start(server, tmp_path)
    with Kit(url=server.url) as kit:
        kit.ledger.location.root = tmp_path
        kit.now = (first := stored_jobs.FIRST_SLOT) + timedelta(minutes=3)
        stored_jobs.define()
        assert repairs.inspect(kit.ledger.connection, 60) == ({}, True)

        kit.advance("1h")  # the second try fails, and the third is three hours later
        flaky = "flaky@2027-01-01T00:00:00Z"
        waiting = kit.ledger.history.step(flaky, "0")
        assert waiting["reason"] == "waiting for try 3 of 4"
        assert waiting["due"] - waiting["ended"] == 3 * 3_600_000
        (tmp_path / "mended").touch()
        assert kit.show(flaky).output == kit.show("then@2027-01-01T00:00:00Z").output == "done\n"

        # One an hour, in the order in which they came to wait.
        runs = ["first", "limited", "slow@2027-01-01T00:00:00Z", "slow@2027-01-01T00:01:00Z"]
        ends = [kit.ledger.runs.get(run)["ended"] for run in runs]
        assert [end - ends[0] for end in ends] == [hours * 3_600_000 for hours in range(4)]

        assert kit.show("archived").state == "failed"
        assert kit.retry("archived").output == "again\n"

        # The entries that the old scheduler published fire without being published again.
        kit.now = first + timedelta(days=1, seconds=1)
        entries = Entries(kit.ledger, stored_jobs.REDBEAT)
        _, now, due, _ = entries.timetable.look(10)
        entries.fire(due, now)
        assert kit.show("then@2027-01-02T00:00:00Z").output == "done\n"
        assert kit.ledger.runs.get("flaky@2027-01-02T00:00:00Z")["retry"]["tries"] == 4


@pytest.mark.parametrize("fixture", ["format_1.json", "format_1_jobs.json"])
def test_a_migration_can_be_interrupted_at_any_write(server, tmp_path, monkeypatch, fixture):
    client, write, writes = load(server, fixture), migration._Migration._write, []

    def dying(self, commands, at):
        writes.append(commands)
        if len(writes) == at:
            raise KeyboardInterrupt
        write(self, commands)

    monkeypatch.setattr(migration._Migration, "_write", partialmethod(dying, at=0))
    start(server, tmp_path)
    migrated, count = contents(client), len(writes)
    assert count > 10
    for at in range(1, count + 1):
        client.flushdb()
        load(server, fixture)
        writes.clear()
        monkeypatch.setattr(migration._Migration, "_write", partialmethod(dying, at=at))
        with pytest.raises(KeyboardInterrupt):
            start(server, tmp_path)
        with pytest.raises(Unavailable, match="Another process"):
            start(server, tmp_path)
        client.delete("duly:migration")  # as its expiry would
        start(server, tmp_path)
        assert contents(client) == migrated


def test_processes_that_start_together_migrate_once(kit, server, tmp_path):
    load(server, "format_1.json")
    with ThreadPoolExecutor(6) as pool:
        counts = pool.map(lambda _: Ledger.at(server.url, tmp_path).history.counts(), range(6))
        assert [x["runs"] for x in counts] == [12] * 6
    finish_flows(kit)


def test_a_damaged_graph_does_not_stop_the_migration(kit, server, tmp_path, caplog):
    load(server, "format_1.json").hset(keys.GRAPH + "broken", "text", '[{"step')
    start(server, tmp_path)
    assert "duly:graph:broken is damaged" in caplog.text
    finish_flows(kit)


def test_a_process_waits_for_as_long_as_another_migrates(server, tmp_path):
    load(server, "format_1.json").set("duly:migration", "another's", px=500)
    ledger = Ledger.at(server.url, tmp_path)
    ledger.connection.retry_for = 0.3
    assert ledger.history.counts()["runs"] == 12


def test_an_old_worker_that_starts_during_the_copy_stops_the_migration(
    server, tmp_path, monkeypatch
):
    client = load(server, "format_1.json")
    starts = lambda *_: client.zadd(keys.LEASES, {"old#1": time.time() * 1000})  # noqa: E731
    monkeypatch.setattr(migration._Migration, "_save_copy", starts)
    with pytest.raises(Unavailable, match="older duly are still using it"):
        start(server, tmp_path)
    assert client.hget(keys.META, "format") == b"1"


def test_the_copy_brings_the_old_ledger_back(server, tmp_path):
    before = contents(client := load(server, "format_1_jobs.json"))
    start(server, tmp_path)
    copy = tmp_path / ".duly" / migration.COPY
    assert contents(client) != before and copy.stat().st_mode & 0o077 == 0
    pipe = ["redis-cli", "-u", server.url.replace("//:", "//default:"), "--pipe"]
    migrated = contents(client)
    refused = subprocess.run(pipe, input=copy.read_bytes(), capture_output=True, check=False)
    until(lambda: not client.exists("duly:migration"))  # the refusal sets it for a millisecond
    assert b"Use an empty one" in refused.stderr and contents(client) == migrated

    client.flushdb()
    subprocess.run(pipe, input=copy.read_bytes(), check=True, capture_output=True)
    assert client.hdel(keys.NOTICES, keys.HOLD) == client.zrem(keys.INBOX, "notice restored") == 1
    assert contents(client) == before


def test_nothing_changes_without_a_copy_or_while_old_workers_run(server, tmp_path, monkeypatch):
    before = contents(client := load(server, "format_1.json"))
    (tmp_path / ".duly").touch()
    with pytest.raises(DulyError, match="copy cannot be written"):
        start(server, tmp_path)
    assert contents(client) == before

    (tmp_path / ".duly").unlink()
    client.zadd(keys.LEASES, {"old#1": time.time() * 1000})
    monkeypatch.setattr(migration.time, "monotonic", iter(range(0, 10**6, 100)).__next__)
    with pytest.raises(Unavailable, match="older duly are still using it"):
        start(server, tmp_path)
    assert client.hget(keys.META, "format") == b"1"


def test_a_caller_of_format_1_that_is_still_connected_cannot_record_a_run(server, tmp_path):
    client = load(server, "format_1.json")
    start(server, tmp_path)
    for first_write in (("ZADD", "duly:runs", 1, "run"), ("HINCRBY", keys.META, "ticket", 1)):
        with pytest.raises(redis.ResponseError):
            client.execute_command(*first_write)


def test_a_full_server_is_migrated_and_its_runs_finish(kit, server, tmp_path):
    client = load(server, "format_1.json")
    client.config_set("maxmemory", 1)
    assert start(server, tmp_path) == {"runs": 12, "open": 10, "inbox": 1}
    kit.now = stored_program.STORED_AT
    stored_program.define()
    kit.advance(0)
    assert kit.show("queued", settle=False).output == 2
    assert client.function_list() == []
