"""What one step, message or module does wrong stops nothing else."""

import base64
import json
import sys
from pathlib import Path

import pytest

from duly import step
from duly.errors import LedgerFault
from duly.operations import inbox
from support import until

FINE = """
    @step
    def fine() -> int:
        return os.getpid()

    @shared_task(name="plain")
    def plain():
        mark("plain")

    flow("fine", fine.s())
"""


def test_a_step_that_floods_eats_memory_crashes_or_returns_too_much_fails_alone(site):
    site.env["DULY_MAX_STEP_MEMORY_BYTES"] = str(250 * 2**20)
    site.flows("""
        import ctypes, sys

        @step(time_limit=1)
        def flood():
            while True:
                print("x" * 100_000)

        @step(max_crashes=1)
        def eat():
            eaten = []
            while len(eaten) < 100:
                eaten.append(b"x" * 2**22)
                time.sleep(0.005)
            hold("never")

        @step
        def ask_too_much():
            return bytearray(2**60)

        @step(max_crashes=1)
        def crash():
            ctypes.string_at(0)

        @step
        def leave():
            sys.exit(3)

        @step
        def huge():
            return "x" * 17 * 2**20

        @step
        def deep():
            value = []
            for _ in range(100_000):
                value = [value]
            return value

        @step
        def unspeakable():
            class Odd(Exception):
                def __str__(self):
                    raise TypeError
            raise Odd(object())

        @step
        def bystander():
            mark("bystander")
            hold("go")
    """)
    reasons = {
        "flood": "TimeLimitExceeded",
        "eat": "raise DULY_MAX_STEP_MEMORY_BYTES",
        "ask_too_much": "MemoryError",
        "crash": "SIGSEGV",
        "leave": "SystemExit",
        "huge": "raise DULY_MAX_VALUE_BYTES",
        "deep": "The output of",
        "unspeakable": "Odd",
    }
    site.worker("-c", "3")
    code = (
        "import sys, workers, flows.main as m; print(*(vars(m)[x].delay() for x in sys.argv[1:]))"
    )
    bystander, *ids = site.python("-c", code, "bystander", *reasons).stdout.split()

    for run, reason in zip(ids, reasons.values(), strict=True):
        assert reason in site.wait(run, "failed").error

    assert site.ledger.connection.call("MEMORY", "USAGE", f"duly:log:{ids[0]}") < 3 * 2**20
    ((pid, _, _),) = site.marks("bystander")
    if sys.platform == "linux":
        scores = [int(Path(f"/proc/{x}/oom_score_adj").read_text()) for x in (pid, "self")]
        assert scores[0] == min(1000, scores[1] + 500)
    site.release("go")
    assert site.wait(bystander).steps[0].attempts == 1


def test_corrupt_messages_and_modules_stop_neither_the_worker_nor_its_tasks(site):
    site.flows(FINE)
    site.write("flows/syntax.py", "def broken(:")
    site.write("flows/script.py", "import sys\nsys.exit('usage: script FILE')")
    site.write("flows/recursive.py", "(f := lambda: f())()")
    (site.root / "flows/binary.py").write_bytes(bytes(range(256)))
    worker = site.worker()
    envelope = {
        "body": base64.b64encode(b"{not json").decode(),
        "content-type": "application/json",
        "content-encoding": "utf-8",
        "headers": {"task": "plain", "id": "1"},
        "properties": {"body_encoding": "base64", "delivery_tag": "1", "delivery_info": {}},
    }
    corrupt = [b"\xff\xfe", b"{not json", b"[]", b"{}", b'{"properties": 1}', json.dumps(envelope)]
    corrupt += [json.dumps(envelope | change) for change in ({"body": "%"}, {"headers": 7})]

    site.ledger.connection.call("LPUSH", "celery", *corrupt)

    site.call("plain")
    until(lambda: site.marks("plain") or worker.poll() is not None)
    assert worker.poll() is None
    site.wait(site.call("fine"))
    for name in ("syntax", "script", "recursive", "binary"):
        assert f"flows/{name}.py" in worker.log.read_text()


def test_up_leaves_out_a_module_that_hangs_or_crashes_python_until_it_changes(site):
    site.env["DULY_MAX_IMPORT_SECONDS"] = "2"
    site.write("flows/crash.py", "import ctypes\nctypes.string_at(0)")
    site.write("flows/hang.py", "import time\ntime.sleep(3600)")
    site.write("beat/jobs.toml", "[fine]\nevery = '1s'\ncommand = 'true'")

    site.up("--port", 0, "--no-reload")

    until(lambda: "succeeded" in [run.state for run in site.runs()])
    site.write("flows/crash.py", "")
    (said,) = site.duly("list", status=2).stderr.splitlines()
    assert "flows/hang.py did not load: it took over 2 s" in said


def test_a_damaged_entry_or_record_holds_up_no_other_step_of_its_ready_queue(kit):
    echo, connection = step(lambda n: n, name="echo"), kit.ledger.connection
    before, damaged, after = (echo.delay(n) for n in range(3))
    (ready_queue,) = connection.call("KEYS", "duly:ready:*")
    connection.call("ZADD", ready_queue, 0, "rubbish")
    connection.call("HSET", f"duly:run:{damaged.id}", "step:0", "{not json")

    assert (before.get(), after.get()) == (0, 2)

    assert [item.run for item in inbox.items(kit.ledger) if item.name == "echo"] == [damaged.id]
    with pytest.raises(LedgerFault, match="its step at 0 is damaged"):
        damaged.get()
