"""A full server or disk refuses new work, finishes what it has accepted, and recovers."""

import os
import shutil
import subprocess

import pytest

from duly import each, flow, step
from duly.errors import Full
from duly.ledger import Ledger, Link
from duly.server import PrivateServer
from duly.workspace import Workspace
from support import Site, alive, until


def test_a_full_server_refuses_new_runs_and_finishes_large_accepted_ones(kit):
    @step
    def grow(n):
        return [str(n) * 5000] * 3

    @step
    def canvas(texts):
        return flow("child", each(size.s())).s(texts)

    size = step(lambda text: len(text), name="size")
    work = flow("work", grow.s() | canvas.s())
    accepted, link = work.delay(1), kit.ledger.link
    link.patience = 0
    link.call("CONFIG", "SET", "maxmemory", 1)

    for given in (2, "x" * 5000):
        with pytest.raises(Full, match="is full, and takes no new work"):
            work.delay(given)
    assert accepted.get() == [5000] * 3

    assert kit.ledger.history.counts()["runs"] == 2
    link.call("CONFIG", "SET", "maxmemory", 0)
    assert work.delay(2).get() == [5000] * 3


def test_no_commit_refers_to_a_value_that_a_full_server_refused(kit, monkeypatch):
    big = step(lambda: "x" * 5000, name="big")
    run, link = big.delay().id, kit.ledger.link
    link.patience = 0
    link.call("CONFIG", "SET", "maxmemory", 1)
    monkeypatch.setattr(Link, "_insisting", Link.send)
    with pytest.raises(Full):
        kit.settle()
    assert kit.ledger.runs.get(run)["state"] == "running"


def test_a_scheduler_that_starts_on_a_full_server_makes_room(site):
    site.flows("big = flow('big', step(lambda: os.urandom(500_000).hex(), name='noise').s())")
    site.write("policies/retention.toml", '[retention]\nat_least = "0s"')
    site.worker()
    code = "import workers, flows.main as m; print(*(m.big.delay().id for _ in range(10)))"
    ids = site.python("-c", code).stdout.split()
    outputs = [site.wait(run).output for run in ids]
    used = int(site.ledger.history.server()["used_memory"])
    site.ledger.link.call("CONFIG", "SET", "maxmemory", used - 2_000_000)

    site.beat()

    until(site.ledger.history.beat_is_running)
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
    site.flows("""
        @step
        def slow(gate: str) -> str:
            hold(gate)
            return gate * 5000

        flow("slow", slow.s())
    """)
    link = Link(f"unix://{socket_of(site)}", prepare=lambda: None)
    site.ledger = Ledger(link)
    try:
        site.up("--port", 0)
        first, second = site.call("slow", "a"), site.call("slow", "b")
        filler = (small_disk / "filler").open("wb", buffering=0)

        filler.write(bytes(shutil.disk_usage(small_disk).free - 2 * 2**20))
        until(lambda: link.call("CONFIG", "GET", "maxmemory")[1] == b"1")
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
    finally:
        site.close()


def socket_of(site):
    return PrivateServer(Workspace(site.root)).socket
