"""Runs that a release has left unfinished go on under this code."""

import json
from pathlib import Path

from formats import stored_program

from duly.ledger import keys, repairs


def test_the_runs_of_format_1_finish(kit):
    for command in json.loads(Path(__file__).with_name("format_1.json").read_text("utf-8")):
        kit.ledger.link.call(*command)
    kit.now = stored_program.STORED_AT
    flows = stored_program.define()
    assert repairs.inspect(kit.ledger.link, 60) == ({}, True)
    assert kit.show("ended", settle=False).output == 1
    assert "no account" in kit.show("failed", settle=False).error
    for _ in range(10):  # a lease runs out only while other workers are heard
        kit.advance(1)
    kit.emit("paid", 4)
    kit.approve("asks")
    kit.retry("failed")
    outputs = {"sleeps": 4, "asks": 4, "waits": 8, "fans": 12, "joins": 20, "large": 3000}
    outputs |= {"running": 2, "parked": 4, "queued": 2, "retrying": ["receipt", "before"]}
    assert {run: kit.show(run).output for run in outputs} == outputs
    assert (kit.show("failed").output[0], stored_program.PAID) == ("receipt", [])
    assert flows["counts"].apply_async(task_id="ended").get() == 1
    assert kit.ledger.link.call("ZCARD", keys.OPEN) == 0
