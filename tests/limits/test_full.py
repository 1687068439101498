"""A full server or disk refuses new work, finishes what it has accepted, and recovers."""

import os
import shutil
import subprocess

import pytest

from duly import each, flow, step
from duly.config.workspace import Workspace
from duly.errors import Full
from duly.ledger import Connection, Ledger, keys
from duly.server import capacity
from duly.server.private import PrivateServer
from support import Site, alive, kill_family, until


def test_a_full_server_refuses_new_runs_and_finishes_large_accepted_ones(kit):
    @step
    def grow(n):
        return [str(n) * 5000] * 3

    @step
    def canvas(texts):
        return flow("child", each(size.s())).s(texts)

    size = step(lambda text: len(text), name="size")
    work = flow("work", grow.s() | canvas.s())
    accepted, connection = work.delay(1), kit.ledger.connection
    connection.retry_for = 0
    connection.call("CONFIG", "SET", "maxmemory", 1)

    for given in (2, "x" * 5000):
        with pytest.raises(Full, match="is full, and takes no new work"):
            work.delay(given)
    assert accepted.get() == [5000] * 3

    assert kit.ledger.history.counts()["runs"] == 2
    connection.call("CONFIG", "SET", "maxmemory", 0)
    assert work.delay(2).get() == [5000] * 3


def test_no_commit_refers_to_a_value_that_a_full_server_refused(kit, monkeypatch):
    big = step(lambda: "x" * 5000, name="big")
    run, connection = big.delay().id, kit.ledger.connection
    connection.retry_for = 0
    connection.call("CONFIG", "SET", "maxmemory", 1)
    monkeypatch.setattr(Connection, "_send_even_if_full", Connection.send)
    with pytest.raises(Full):
        kit.settle()
    assert kit.ledger.runs.get(run)["state"] == "running"


@pytest.mark.parametrize("process", ["beat", "worker"])
def test_a_new_version_that_starts_on_a_full_server_makes_room(site, process):
    site.flows("big = flow('big', step(lambda: os.urandom(500_000).hex(), name='noise').s())")
    worker = site.worker()
    code = "import workers, flows.main as m; print(*(m.big.delay().id for _ in range(10)))"
    ids = site.python("-c", code).stdout.split()
    outputs = [site.wait(run).output for run in ids]
    kill_family(worker)
    site.write("policies/retention.toml", '[retention]\nat_least = "0s"')
    site.ledger.connection.call("FUNCTION", "FLUSH")
    used = int(site.ledger.history.server()["used_memory"])
    site.ledger.connection.call("CONFIG", "SET", "maxmemory", used - 2_000_000)

    site.spawn("celery", "-A", "workers", process)

    until(lambda: site.ledger.history.counts()["runs"] < 7)
    assert site.json("show", ids[0])["output"] == outputs[0]
    site.duly("run", "big")


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user cannot mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_refuses_new_runs_and_loses_nothing(small_disk):
    site = Site(small_disk / "site")
    site.env["DULY_MIN_FREE_BYTES"] = str(4 * 2**20)
    site.env["DULY_MAX_SERVER_MEMORY_BYTES"] = "50000000"
    site.flows("""
        @step
        def slow(gate: str) -> str:
            hold(gate)
            return gate * 5000

        flow("slow", slow.s())
    """)
    connection = Connection(f"unix://{socket_of(site)}", prepare=lambda: None)
    site.ledger = Ledger(connection)
    try:
        site.up("--port", 0)
        first, second = site.call("slow", "a"), site.call("slow", "b")
        assert int(connection.call("CONFIG", "GET", "maxmemory")[1]) == 50_000_000
        filler = (small_disk / "filler").open("wb", buffering=0)

        filler.write(bytes(shutil.disk_usage(small_disk).free - 2 * 2**20))
        until(lambda: connection.call("CONFIG", "GET", "maxmemory")[1] == b"1")
        refusal = site.duly("run", "slow", "--input", '"c"', status=1).stderr
        assert "The disk of" in refusal
        assert "is full" in refusal
        site.release("a")
        assert site.wait(first).output == "a" * 5000

        server = (site.root / ".duly/data/server.lock").read_text()
        filler.write(bytes(2**22))  # as much as fits
        site.release("b")
        until(lambda: not alive(server))

        filler.close()
        os.remove(filler.name)
        assert site.wait(second).output == "b" * 5000
        site.duly("run", "slow", "--input", '"a"', "--follow")
        assert len(site.runs()) == 3
        assert int(connection.call("CONFIG", "GET", "maxmemory")[1]) == 50_000_000
    finally:
        site.close()


def socket_of(site):
    return PrivateServer(Workspace(site.root)).socket


def test_the_disks_reserve_grows_with_the_open_runs(private_site):
    server = PrivateServer(Workspace(private_site.root))
    connection = Connection(server.url, prepare=server.ensure)
    try:
        assert int(connection.call("CONFIG", "GET", "maxmemory")[1]) == capacity.default_memory()
        idle = capacity.disk_reserve(str(server.socket), 1000)
        connection.call("ZADD", keys.OPEN, *(x for n in range(1000) for x in (0, n)))
        assert 1000 < idle < capacity.disk_reserve(str(server.socket), 1000) - 8_000_000
    finally:
        server.leave()
