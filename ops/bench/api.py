"""Measure how many runs one web process starts over the HTTP API, and print one JSON line.

    python ops/bench/api.py [--runs 20000] [--connections 64]

Each request has its token checked and an idempotency key. Its run and its audit record are fsynced
before the answer. No worker runs.
"""

import argparse
import asyncio
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator

import uvloop

from events import serving


async def start(port: int, token: str, keys: Iterator[str]) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for key in keys:
        body = json.dumps({"name": "probe", "input": {"event": {"sent": 0, "text": "x" * 200}}})
        writer.write(
            f"POST /api/v1/runs HTTP/1.1\r\nHost: bench\r\nAuthorization: Bearer {token}\r\n"
            f"Idempotency-Key: {key}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        head = await reader.readuntil(b"\r\n\r\n")
        reply = await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
        if not head.startswith(b"HTTP/1.1 201"):
            raise RuntimeError(head + reply)
    writer.close()


async def measure(runs: int, connections: int) -> dict[str, int]:
    with serving("web") as (web, port, folder):

        def duly(words: str) -> str:
            command = [sys.executable, "-m", "duly", *words.split()]
            return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout

        token = duly("token create bench --scope run").strip()
        await start(port, token, iter(["warm"]))
        keys, began, before = map(str, range(runs)), time.perf_counter(), sum(web.cpu_times()[:2])
        await asyncio.gather(*(start(port, token, keys) for _ in range(connections)))
        seconds, cpu = time.perf_counter() - began, sum(web.cpu_times()[:2]) - before
        stored = json.loads(duly("status --json"))["runs"]
    if stored != runs + 1:
        raise RuntimeError(f"{runs + 1} starts were acknowledged, and there are {stored} runs")
    return {"started_per_second": round(runs / seconds), "web_cpu_us": round(cpu / runs * 1e6)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for option, default in {"runs": 20_000, "connections": 64}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    given = parser.parse_args()
    found = uvloop.run(measure(given.runs, given.connections))
    print(json.dumps(found | {"load": round(os.getloadavg()[0], 1), "cores": os.cpu_count()}))
