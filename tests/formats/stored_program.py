"""Flows whose unfinished runs are in `format_1.json`, and the script that stored them.

It was run with commit 3cbd07a of duly, and an empty server:

    python - redis://127.0.0.1:PORT < stored_program.py > format_1.json
"""

import json
import sys
from datetime import UTC, datetime

from celery import group

from duly import approval, current_run, each, flow, sleep, step, wait_for
from duly.ledger import work
from duly.testing.kit import Kit

STORED_AT = datetime(2027, 1, 1, tzinfo=UTC)
PAID, BROKEN = [], []


def define():
    @step(name="double", concurrency=1)
    def double(number: int) -> int:
        return 2 * number

    @step(name="total")
    def total(numbers: list[int]) -> int:
        return sum(numbers)

    @step(name="pay", autoretry_for=(ConnectionError,), default_retry_delay=3600, lock="bank")
    def pay(amount: int) -> list:
        receipt = current_run().once(f"pay {amount}", lambda: PAID.append(amount) or "receipt")
        note = current_run().checkpoint("note", lambda: "before" if BROKEN else "after")
        if BROKEN:
            raise ConnectionError if amount == 1 else KeyError("no account")
        return [receipt, note]

    @step(name="count")
    def count() -> int:
        state = current_run().state
        state["runs"] = state.get("runs", 0) + 1
        return state["runs"]

    size = step(lambda text: len(text), name="size")
    flows = [
        flow("sleeps", double.s() | sleep("2h") | double.s()),
        flow("asks", approval("Go?") | double.s()),
        flow("waits", wait_for("paid") | double.s()),
        flow("fans", each(sleep("1h") | double.s(), limit=2) | total.s()),
        flow("joins", group(double.s(), sleep("1h") | double.s()) | total.s()),
        flow("large", sleep("1h") | size.s()),
        flow("pays", pay.s()),
        flow("counts", count.s()),
        flow("single", double.s(), concurrency=1),
    ]
    return {each.name: each for each in flows}


def store(kit):
    flows, kit.now = define(), STORED_AT
    BROKEN.append(True)
    given = {"sleeps": 1, "asks": 2, "waits": 0, "fans": [1, 2, 3], "joins": 5}
    for name, value in (given | {"large": "é" * 3000}).items():
        flows[name].apply_async([value], task_id=name)
    flows["pays"].apply_async([1], task_id="retrying")
    flows["pays"].apply_async([2], task_id="failed")
    flows["counts"].apply_async(task_id="ended")
    kit.advance(0)
    for number, name in enumerate(("running", "parked")):
        flows["single"].apply_async([number + 1], task_id=name)
    dead = work.Desk(kit.ledger.link, kit.ledger.values, "dead#1", ["celery|double"])
    dead.enlist({"host": "gone", "pid": 1})
    assert [claim.run for claim in dead.exchange([], capacity=1)] == ["running"]
    flows["counts"].apply_async(task_id="queued")


def commands(link):
    """Yield the commands that would write every key again."""
    for key in sorted(link.call("KEYS", "*")):
        kind = link.call("TYPE", key).decode()
        if kind == "stream":
            for entry, fields in link.call("XRANGE", key, "-", "+"):
                yield ["XADD", *(part.decode() for part in (key, entry, *fields))]
            continue
        write, read = {
            "string": ("SET", ["MGET", key]),
            "hash": ("HSET", ["HGETALL", key]),
            "list": ("RPUSH", ["LRANGE", key, 0, -1]),
            "set": ("SADD", ["SMEMBERS", key]),
            "zset": ("ZADD", ["ZRANGE", key, 0, -1, "WITHSCORES"]),
        }[kind]
        parts = [part.decode() for part in link.call(*read)]
        yield [write, key.decode(), *(parts[::-1] if write == "ZADD" else parts)]


if __name__ == "__main__":
    with Kit(url=sys.argv[1]) as kit:
        store(kit)
        lines = (json.dumps(x, ensure_ascii=False) for x in commands(kit.ledger.link))
        print("[\n" + ",\n".join(lines) + "\n]")
