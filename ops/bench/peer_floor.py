"""The floor: duly's Redis round trips in a bare loop, with no logic around them.

A call is one write, a step is one write that the worker waits for, and a fan-out commits a hundred
steps at a time. The last write announces the result.
"""

import uuid
from typing import Any

import hiredis
import redis
from pydantic_core import from_json, to_json

import rig
import steps

VERSION = ""
FSYNC = rig.option("fsync", "everysec", "always")
PORT = rig.port("redis")
BATCH = 100
connection = redis.Connection(host=rig.HOST, port=PORT, protocol=2, socket_timeout=None)


def trip(*commands: tuple[Any, ...]) -> Any:
    packed = b"".join(map(hiredis.pack_command, commands))
    connection.send_packed_command([packed], check_health=False)
    return [connection.read_response() for _ in commands][-1]


def serve() -> str:
    return rig.redis(PORT, FSYNC)


def work() -> None:
    rig.worker_ready()
    while True:
        run, names, value = from_json(trip(("BLPOP", "calls", 0))[1])
        if names == ["join"]:
            value = [steps.item(index) for index in range(value)]
            for first in range(0, len(value), BATCH):
                parts = enumerate(value[first : first + BATCH], first)
                trip(("HSET", run, *(x for index, item in parts for x in (index, to_json(item)))))
        for number, name in enumerate(names, 1):
            value = getattr(steps, name)(value)
            last = [("RPUSH", f"done:{run}", 1)] if number == len(names) else []
            trip(("HSET", run, "output" if last else number, to_json(value)), *last)


def connect() -> None:
    connection.connect()


def submit(names: list[str], value: Any) -> rig.Result:
    run = uuid.uuid4().hex
    trip(("RPUSH", "calls", to_json([run, names, value])))
    return lambda: from_json(trip(("BLPOP", f"done:{run}", 0), ("HGET", run, "output")))


def single(doc: steps.Doc) -> rig.Result:
    return submit(["fetch"], doc)


def chain(doc: steps.Doc) -> rig.Result:
    return submit(["fetch", "analyze", "recommend"], doc)


def long() -> rig.Result:
    return submit(["add_one"] * steps.LONG, 0)


def fanout(n: int) -> rig.Result:
    return submit(["join"], n)
