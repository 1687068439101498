"""Workers on separate hosts, with wrong clocks, that join, leave and are cut off under load."""

import signal
import tempfile
from collections import Counter
from contextlib import closing

import pytest

from duly.jobs import reports
from duly.ledger import Connection, Ledger
from duly.ledger.work import long_lease
from duly.operations import status
from hosts.network import SERVER, Network, what_is_lacking
from support import alive, family, kill_family, until
from support.postgres import Postgres

pytestmark = pytest.mark.skipif(bool(what_is_lacking()), reason=str(what_is_lacking()))

FLOWS = """
    import socket

    @step
    def make(n: int) -> str:
        mark("make", n)
        time.sleep(0.05)
        return str(n).ljust(100_000)

    @step
    def measure(text: str) -> list[int]:
        return [int(text), len(text)]

    @step(queue="stuck")
    def plain() -> str:
        mark("plain", os.getpid())
        if socket.gethostname() == "ahead":
            hold("go")
        return socket.gethostname()

    @step(queue="stuck", lock="x")
    def locked() -> str:
        mark("locked")
        if socket.gethostname() == "ahead":
            subprocess.run(["sleep", "600"])
        return socket.gethostname()

    load = flow("load", make.s() | sleep(1) | measure.s())
"""
CALLER = """
from flows.main import load, locked, plain, time
plain.apply_async(task_id="plain"), locked.apply_async(task_id="locked")
for n in range(150):
    load.apply_async([n], task_id=f"load-{n}")
    time.sleep(0.1)
"""
WORKER = ("celery", "-A", "workers", "worker", "--without-mingle", "--without-gossip")


@pytest.fixture
def network(tmp_path, private_site):
    network = Network(tmp_path, private_site)
    try:
        with tempfile.TemporaryDirectory() as short:
            private_site.env["DULY_REDIS_URL"] = url = network.serve(f"{short}/redis")
            private_site.ledger = Ledger(Connection(url))
            with closing(Postgres(host=SERVER, within=network.at_hub)) as postgres:
                network.history_url = url = postgres.new_database()
                local = postgres.url(url.rpartition("/")[2], local=True)
                private_site.env["DULY_HISTORY_URL"] = private_site.ledger.location.url = local
                yield network
    finally:
        network.close()


@pytest.mark.long
def test_hosts_come_and_go_and_one_that_is_cut_off_stops_its_lock_holder(network, private_site):
    site, ledger = private_site, private_site.ledger
    site.flows(FLOWS)
    site.write("caller.py", CALLER)
    site.write("beat/jobs.toml", '[tick]\nevery = "2s"\ncommand = "hostname"\ncatch_up = "all"')

    def workers():
        return {worker.name.partition("@")[2] for worker in status.workers(ledger)}

    network.join("clock", "celery", "-A", "workers", "beat", skew="-2d")
    ahead = network.join("ahead", *WORKER, "-c", "3", "-Q", "celery,stuck", skew="+3h")
    caller = site.spawn("caller")
    until(lambda: all(network.marks("ahead", name) for name in ("plain", "locked", "make")), 90)
    [holder] = until(
        lambda: [x for x in family(ahead) if alive(x.pid) and x.cmdline()[:1] == ["sleep"]]
    )
    network.join("behind", *WORKER, "-c", "2", "-Q", "celery,stuck", skew="-3h")
    leaver = network.join("leaver", *WORKER, "-c", "1")
    until(lambda: workers() == {"ahead", "behind", "leaver"}, 90)

    cut = ledger.history.now()
    network.cut("ahead")
    assert site.wait("plain").output == "behind"
    (network.disks / "ahead/go").touch()  # its own result is late, and must never count
    [worker] = [x for x in family(leaver) if x.ppid() == family(leaver)[1].pid]
    worker.send_signal(signal.SIGTERM)
    assert leaver.wait(60) == 0
    lost = network.join("lost", *WORKER, "-c", "1")
    until(lambda: "lost" in workers())
    kill_family(lost)

    until(lambda: not alive(holder.pid) or network.marks("behind", "locked"), 60)
    assert not alive(holder.pid) and not network.marks("behind", "locked")
    assert site.wait("locked").output == "behind"
    assert ledger.history.now() - cut > long_lease() - 1
    network.heal("ahead")
    until(lambda: workers() == {"ahead", "behind"})

    assert caller.wait(60) == 0
    assert [site.wait(f"load-{n}").output for n in range(150)] == [[n, 100_000] for n in range(150)]
    assert site.show("plain").output == "behind"
    hosts = ("ahead", "behind", "leaver", "lost")
    made = Counter(n for host in hosts for n in network.marks(host, "make"))
    assert (
        made.total() - 150 <= 2
    )  # at most one in hand where a host was cut off, and one where lost
    ticks = site.runs("tick")
    slots = sorted(int(run.slot.timestamp()) for run in ticks)
    assert slots == list(range(slots[0], slots[-1] + 1, 2))
    assert cut < slots[-1] <= ledger.history.now()
    done = next(run for run in ticks if run.state == "succeeded")
    assert done.output.strip() in reports.of(ledger, done.id).text
    assert not (site.root / "reports").exists()
