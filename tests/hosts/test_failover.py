"""A primary is lost under load, with real Sentinels, passwords and TLS."""

import signal
from urllib.parse import quote

import pytest

from duly.errors import Unavailable, UsageError
from duly.ledger import Connection, Ledger
from hosts.servers import PASSWORD, SENTINEL_PASSWORD, certify
from support import free_port, until

FLOWS = """
    from workers import app

    app.conf.broker_transport_options = {"visibility_timeout": 600}

    @step
    def first(n: int) -> int:
        mark("first", n)
        return n

    @step(lock="x")
    def second(n: int) -> int:
        mark("second", f"{n} {current_run().lock_token}")
        time.sleep(0.03)
        return n

    @shared_task
    def plain():
        return "plain"

    both = flow("both", first.s() | second.s())
"""
CALLER = """
from flows.main import both, mark, plain
results = [both.delay(n) for n in range(100)]
mark("accepted")
assert [result.get(120) for result in results] == list(range(100))
assert plain.delay().get(60) == "plain"
"""


@pytest.mark.long
def test_a_failover_loses_no_run_step_or_slot_when_writes_wait_for_a_replica(
    farm, private_site, tmp_path
):
    site, tls = private_site, certify(tmp_path)
    primary, *_ = farm.replicated(2, tls)
    watchers = farm.sentinels(primary, tls)
    ports = [free_port(), *(watcher.port for watcher in watchers)]
    places = ",".join(f"127.0.0.1:{port}" for port in ports)  # the first is down
    trusting = f"rediss+sentinel://{farm.login}{places}/main/2?ssl_ca_certs={tls[0]}&replicas=1"
    url = site.env["DULY_REDIS_URL"] = f"{trusting}&sentinel_password={quote(SENTINEL_PASSWORD)}"
    for wrong, error, advice in [
        (trusting, UsageError, "sentinel_password"),
        (url.replace("/main/", "/other/"), Unavailable, "primary named 'other'"),
        (url.replace(f"ssl_ca_certs={tls[0]}&", ""), UsageError, "is not trusted"),
        (
            f"rediss://:{quote(SENTINEL_PASSWORD)}@127.0.0.1:{ports[1]}?ssl_ca_certs={tls[0]}",
            UsageError,
            "is a Sentinel",
        ),
    ]:
        with pytest.raises(error, match=advice):
            Connection(wrong, retry_for=0).call("PING")
    site.ledger = Ledger(Connection(url, retry_for=60))
    site.flows(FLOWS)
    site.write("caller.py", CALLER)
    site.write("beat/jobs.toml", '[tick]\nevery = "1s"\ncommand = "true"\ncatch_up = "all"')
    beat, worker = site.beat(), site.worker("-c", "2")
    until(lambda: site.runs("tick"))
    caller = site.spawn("caller")
    until(lambda: site.marks("accepted") or caller.poll() is not None)

    primary.process.send_signal(signal.SIGSTOP)  # as a lost host does, it closes no connection
    until(lambda: watchers[0].client.sentinel_master("main")["port"] != primary.port, 90)
    assert len(site.marks("second")) < 100
    site.ledger = Ledger(Connection(url, retry_for=60))
    promoted = site.ledger.history.now()
    assert caller.wait(120) == 0, caller.log.read_text()

    assert sorted(int(n) for *_, n in site.marks("first")) == list(range(100))
    tokens = [int(detail.split()[1]) for *_, detail in site.marks("second")]
    assert tokens == sorted(set(tokens))
    until(lambda: site.runs("tick")[-1].slot.timestamp() > promoted)
    slots = sorted(int(run.slot.timestamp()) for run in site.runs("tick"))
    assert slots == list(range(slots[0], slots[-1] + 1))
    assert (beat.poll(), worker.poll()) == (None, None)
    shown = beat.log.read_text() + worker.log.read_text() + site.duly("status").stdout
    for secret in (PASSWORD, SENTINEL_PASSWORD):
        assert secret not in shown and quote(secret, safe="") not in shown
