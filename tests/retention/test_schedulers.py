"""Several schedulers, with a disk each or one between them."""

from types import SimpleNamespace

import pytest

from duly import each, flow, step
from duly.archive import Archive
from duly.backups import backup
from duly.config.settings import Retention
from duly.config.workspace import Workspace
from duly.errors import DulyError
from duly.ledger import Ledger
from duly.ledger.retention import RetentionService


@pytest.fixture
def echo(kit):
    return step(lambda value: print("saw") or value, name="echo")


@pytest.fixture
def other(kit, tmp_path):
    """The ledger, as a scheduler with another disk has it."""
    return Ledger(kit.ledger.connection, Archive(tmp_path / "other"))


def moves(ledger, **policy):
    before = ledger.history.counts()["runs"]
    RetentionService(ledger).run_once(Retention(**policy))
    return before - ledger.history.counts()["runs"]


def test_history_stays_on_one_disk_while_its_scheduler_lives(kit, retain, echo, other, tmp_path):
    run = kit.run(flow("parent", flow("child", echo.s()).s()), "x" * 5000)
    kit.advance("8d")
    assert moves(kit.ledger) == 1  # a parent goes a round before its child, whose value it reads

    kit.advance("23h")
    assert (moves(other), moves(kit.ledger)) == (0, 1)

    assert kit.show(run).output == "x" * 5000
    with pytest.raises(DulyError, match=f"archive is at .*:{kit.ledger.archive.folder}"):
        backup.backup(SimpleNamespace(ledger=other, workspace=Workspace(tmp_path)), tmp_path)


@pytest.mark.parametrize(("silence", "policy"), [("25h", {}), ("6m", {"memory": "1kB"})])
def test_another_disk_takes_over_after_a_day_or_soon_when_memory_is_short(
    kit, retain, echo, other, silence, policy
):
    kit.run(echo, 1)
    kit.advance("2h")
    kit.run(echo, 2)
    assert retain("167h") == 1
    kit.advance(silence)
    assert moves(other, **policy) == 1


def test_a_scheduler_that_cannot_write_lets_another_take_over(kit, retain, echo, other):
    kit.run(echo, 1)
    kit.ledger.archive.folder.touch()
    retain()
    assert retain("25h") == 1
    assert moves(other) == 1


@pytest.mark.parametrize(
    ("items", "commands", "whole"), [(1, 1, False), (1, 2, True), (200, 1, False), (200, 2, False)]
)
def test_a_run_that_another_deletes_as_it_is_read_leaves_no_partial_copy(
    kit, retain, echo, monkeypatch, items, commands, whole
):
    run, connection = kit.run(flow("all", each(echo.s())), [0] * items), kit.ledger.connection
    kit.advance("8d")
    send, reads = connection.send, []

    def one_by_one(batch):
        for command in batch:
            yield from send([command])
            if str(command[1:2]).endswith(f":{run.id}',)") and len(reads) < commands:
                reads.append(command)
                if len(reads) == commands:
                    send([("DEL", f"duly:run:{run.id}", f"duly:log:{run.id}")])

    fields = connection.call("HLEN", f"duly:run:{run.id}")
    monkeypatch.setattr(connection, "send", lambda batch: list(one_by_one(batch)))
    moves(kit.ledger)

    copy = kit.ledger.archive.get(run.id)
    assert len(reads) == commands
    assert (copy and (len(copy.fields), len(copy.log))) == ((fields, items) if whole else None)
