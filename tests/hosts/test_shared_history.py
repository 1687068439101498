"""Hosts with no disk in common, one Redis and one Postgres."""

import json
import tempfile
from contextlib import closing

import pytest

from duly.ledger import Connection, Ledger
from hosts.network import SERVER, Network, what_is_lacking
from support import until
from support.postgres import Postgres

pytestmark = pytest.mark.skipif(bool(what_is_lacking()), reason=str(what_is_lacking()))

HOSTS = ("one", "two", "three")
FLOWS = """
    import socket

    @step
    def where() -> str:
        print("at", socket.gethostname())
        return socket.gethostname().ljust(5000)
"""
# Each host runs one run in a worker of its own, and reads them all once they have left Redis.
HOST = f"""
import json, socket, subprocess, sys, time
from workers import app
from flows.main import mark, where

name, history = socket.gethostname(), app.engine.ledger.history
flags = f"-A workers worker -c 1 -Q {{name}} --without-mingle --without-gossip"
worker = subprocess.Popen([sys.executable, "-m", "celery", *flags.split()])
mark("started", where.apply_async(queue=name).id)
while len(ids := [x["id"] for x in history.runs() if "archived" in x]) < {len(HOSTS)}:
    time.sleep(0.2)
read = {{x: [app.AsyncResult(x).get().strip(), [*history.log(x)][0][-1]] for x in ids}}
mark("read", json.dumps(read))
worker.wait()
"""


@pytest.mark.long
def test_each_of_three_hosts_reads_every_run(tmp_path, private_site):
    site = private_site
    site.flows(FLOWS)
    site.write("host.py", HOST)
    site.write("policies/retention.toml", '[retention]\nafter = "0s"')
    with closing(Network(tmp_path, site)) as network, tempfile.TemporaryDirectory() as short:
        ledger = Ledger(Connection(network.serve(f"{short}/redis")))
        with closing(Postgres(host=SERVER, within=network.at_hub)) as postgres:
            network.history_url = postgres.new_database()
            for host in HOSTS:
                network.join(host, "host")
            read = [json.loads(until(lambda x=x: network.marks(x, "read"), 150)[0]) for x in HOSTS]

        assert read == [{network.marks(x, "started")[0]: [x, f"at {x}"] for x in HOSTS}] * 3
        assert ledger.history.counts()["runs"] == 0
        assert list(network.disks.glob("*/.duly/history*")) == []
