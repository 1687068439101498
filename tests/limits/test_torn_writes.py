"""After a power cut the private server drops the write that was torn, and only that."""

import pytest

from duly.server import aof


def command(*words):
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%s\r\n" % (len(x), x) for x in words)


GOOD = (
    b"#TS:1\r\n"
    + command(b"RESTORE", b"duly:a", b"0", b"\0" * 600)
    + command(b"SET", b"b", b"\0" * 9)
)
GOOD += command(b"HSET", b"duly:state:" + b"\0" * 600, b"\0" * 600, b"1")
LAST = command(b"HSET", b"duly:run:x", b"run", b"x" * 9000)
TORN = {
    "zeros at the end": b"\0" * 4096,
    "half a command": LAST[:100] + b"\0" * 4096,
    "a hole before a whole command": b"\0" * 4096 + b"#TS:2\r\n" + LAST,
    "a hole over a command's start": b"\0" * 30 + LAST[30:],
    "a hole inside a value": LAST[:100] + b"\0" * 4096 + LAST[4196:] + LAST,
}


def mended(tmp_path, data):
    (folder := tmp_path / "appendonlydir").mkdir()
    (file := folder / "appendonly.aof.1.incr.aof").write_bytes(data)
    aof.repair(folder)
    return file.read_bytes()


@pytest.mark.parametrize("tear", TORN)
def test_the_torn_write_is_cut_off(tmp_path, tear):
    assert mended(tmp_path, GOOD + TORN[tear]) == GOOD


@pytest.mark.parametrize("rest", [LAST, b"\0" * 99 + b"#TS:2\r\n" + LAST + b"#TS:3\r\n" + LAST])
def test_what_was_acknowledged_is_never_cut(tmp_path, rest):
    assert mended(tmp_path, GOOD + rest) == GOOD + rest


def test_the_private_server_starts_after_a_hole_and_has_its_runs(private_site):
    site = private_site
    site.flows('main = flow("main", step(lambda: 7, name="seven").s())')
    run = site.json("run", "main", "--follow")["id"]
    site.python("-c", "from duly.operations.deployment import *; Deployment().leave_server()")
    (file,) = site.root.glob(".duly/data/appendonlydir/*.incr.aof")
    with file.open("ab") as log:
        log.write(TORN["a hole before a whole command"])
    assert site.json("show", run)["output"] == 7
    assert (site.root / ".duly/data/torn-write").read_bytes().endswith(LAST)
