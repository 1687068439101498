"""Retention in a real scheduler, and the private server's files."""

import pytest

from duly.ledger import keys
from support import alive, until

ECHO = """
    @step
    def echo(text: str) -> str:
        print("saw", text)
        return text

    flow("echo", echo.s())
"""
# Each scheduler that imports this dies at the next point of moving a batch.
SABOTAGE = """
    import os, sys
    from pathlib import Path
    from duly.archive import files, writer
    from duly.ledger import archiving

    def die(*_):
        os._exit(9)

    def tear(file, lines):
        file.write(files.START + b"\\\\x04\\\\xff\\\\xed")
        file.flush()
        die()

    point = os.environ.get("DIE_AT")
    if point == "writing":
        files.write_member = tear
    elif point == "indexing":
        writer.Writer._record = die
    elif point == "deleting":
        archiving.Archiver._trim = die
""".replace("\\\\", "\\")


def test_a_scheduler_that_dies_at_each_point_of_archiving_loses_no_run(site):
    site.flows(ECHO)
    site.write("flows/sabotage.py", SABOTAGE)
    site.write("policies/retention.toml", '[retention]\nafter = "0s"')
    site.worker()
    code = "import workers, flows.main as m; print(*(m.echo.delay(str(n)).id for n in range(30)))"
    ids = site.python("-c", code).stdout.split()
    until(lambda: not site.ledger.history.counts()["open"])
    for point in ("writing", "indexing", "deleting"):
        site.env["DIE_AT"] = point
        assert site.beat().wait(60) == 9
        assert site.ledger.history.counts()["runs"] == 30
        site.ledger.link.call("DEL", "redbeat::lock")  # only to spare the wait
    del site.env["DIE_AT"]

    site.beat()

    until(lambda: not site.ledger.history.counts()["runs"])
    listed = site.json("runs", "--limit", 100)
    assert {run["id"]: run["output"] for run in listed} == {x: str(n) for n, x in enumerate(ids)}
    assert (len(listed), {run["archived"] for run in listed}) == (30, {True})
    assert "saw 7" in site.duly("logs", ids[7]).stdout
    assert site.celery("result", ids[7]).stdout.strip() == "7"


@pytest.mark.parametrize(
    "tail", [b"*3\r\n$4\r\nHSET\r\n$9\r\nduly:m", b"*3\r\n$4\r\nHS" + bytes(70_000)]
)
def test_the_private_server_comes_back_from_a_torn_final_write(private_site, tail):
    data = private_site.root / ".duly/data"
    private_site.flows(ECHO)
    run = private_site.call("echo", "kept")
    until(lambda: not alive((data / "server.lock").read_text()))
    with max(data.glob("appendonlydir/*.incr.aof")).open("ab") as file:
        file.write(tail)

    assert private_site.json("show", run)["input"] == "kept"


def test_an_older_duly_refuses_a_newer_ledger_and_leaves_it_untouched(site):
    site.flows(ECHO)
    site.write("beat/jobs.toml", "[often]\nevery = '1s'\ncommand = 'true'")
    link = site.ledger.link
    link.call("HSET", keys.META, "format", keys.FORMAT + 1)
    changes = site.ledger.history.server()["rdb_changes_since_last_save"]

    started = [site.spawn("celery", "-A", "workers", x) for x in ("worker", "beat")]
    started += [site.spawn("duly", *x) for x in (["run", "echo", "--input", '"a"'], ["backup"])]

    for process in started:
        assert process.wait(60) != 0
        assert "Upgrade duly" in process.log.read_text()
    assert site.ledger.history.server()["rdb_changes_since_last_save"] == changes
