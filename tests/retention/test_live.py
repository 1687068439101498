"""Processes that die, and the files that they leave."""

import os

from duly import step
from duly.config.workspace import Workspace
from duly.history.database import SQLite
from duly.ledger import Connection, keys
from duly.operations import runs
from duly.server.private import PrivateServer
from duly.worker import processes
from support import alive, until

ECHO = """
    @step
    def echo(text: str) -> str:
        print("saw", text)
        return text

    flow("echo", echo.s())
"""


def die(*_):
    os._exit(9)


def test_a_process_that_dies_at_each_point_of_saving_loses_and_doubles_no_run(kit, retain):
    echo = step(lambda text: print("saw", text) or text, name="echo")
    ids = [echo.delay(str(n)).id for n in range(30)]
    kit.settle()
    kit.advance("8d")
    insert, run = SQLite.insert, Connection.run

    def at_script(name):
        return Connection, "run", lambda *x: die() if x[1].name == name else run(*x)

    for point in (
        (SQLite, "insert", lambda *x: (insert(*x), die())),
        at_script("saved"),
        at_script("trim"),
    ):
        doomed = processes.fork(lambda point=point: (setattr(*point), retain(0)))
        assert os.waitstatus_to_exitcode(os.waitpid(doomed, 0)[1]) == 9
        assert kit.ledger.history.counts()["runs"] == 30

    assert retain(0) == 0

    listed = runs.recent(kit.ledger, runs.Filter(), 100, full=True)
    assert {run.id: run.output for run in listed} == {x: str(n) for n, x in enumerate(ids)}
    assert (len(listed), {run.archived for run in listed}) == (30, {True})
    assert [line[-1] for line in kit.ledger.history.log(ids[7])] == ["saw 7"]
    assert kit.ledger.store.database().query("SELECT count(*) FROM steps") == [(30,)]


def test_the_private_server_comes_back_from_a_torn_final_write(tmp_path):
    server, data = PrivateServer(Workspace(tmp_path)), tmp_path / ".duly/data"
    Connection(server.url, prepare=server.ensure).call("SET", "kept", 1)
    for tail in (b"*3\r\n$4\r\nHSET\r\n$9\r\nduly:m", b"*3\r\n$4\r\nHS" + bytes(70_000)):
        server.leave()
        until(lambda: not alive((data / "server.lock").read_text()))
        with max(data.glob("appendonlydir/*.incr.aof")).open("ab") as file:
            file.write(tail)

        assert Connection(server.url, prepare=server.ensure).call("GET", "kept") == b"1"
    server.leave()


def test_an_older_duly_refuses_a_newer_ledger_and_leaves_it_untouched(site):
    site.flows(ECHO)
    site.write("beat/jobs.toml", "[often]\nevery = '1s'\ncommand = 'true'")
    connection = site.ledger.connection
    connection.call("HSET", keys.META, "format", keys.FORMAT + 1)
    changes = site.ledger.history.server()["rdb_changes_since_last_save"]

    started = [site.spawn("celery", "-A", "workers", x) for x in ("worker", "beat")]
    started += [site.spawn("duly", *x) for x in (["run", "echo", "--input", '"a"'], ["backup"])]

    for process in started:
        assert process.wait(60) != 0
        assert "Upgrade duly" in process.log.read_text()
    assert site.ledger.history.server()["rdb_changes_since_last_save"] == changes
