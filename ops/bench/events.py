"""Measure webhooks end to end, with default settings, and print one JSON line.

    python ops/bench/events.py [--events 20000] [--connections 64] [--samples 200]

admitted_per_second  by one web process, each event stored with its run and fsynced before its answer
first_step_ms        from writing a request to the first line of the run's step, on an idle system
"""

import argparse
import asyncio
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import uvloop

FILES = {
    "flows/probe.py": """
import time
from duly import flow, step

@step
def lag(event: dict) -> float:
    return time.time() - event["sent"]

probe = flow("probe", lag.s())
""",
    "policies/hooks.toml": '[hooks.bench]\nsecret = "benchmark"',
    "beat/jobs.toml": '[bench]\non = "bench"\nflow = "probe"\nbacklog = 10_000_000',
}


@contextmanager
def serving(command: str) -> Iterator[tuple[psutil.Popen, int, Path]]:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in FILES.items():
            (path := Path(folder, name)).parent.mkdir()
            path.write_text(text)
        arguments = [sys.executable, "-u", "-m", "duly", command, "--port", "0"]
        process = psutil.Popen(arguments, cwd=folder, stdout=subprocess.PIPE, text=True)
        try:
            said = ""
            while "ready" not in said:
                said += process.stdout.readline() or sys.exit(f"duly {command} stopped: {said}")
            yield process, int(re.findall(r"http://[\d.]+:(\d+)", said)[0]), Path(folder)
        finally:
            process.terminate()
            process.wait()
            time.sleep(1)  # the private server stops after its last user


async def send(port: int, ids: Iterator[str], pause: float = 0) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for id in ids:
        if pause:
            await asyncio.sleep(pause)
        body = json.dumps({"id": id, "sent": time.time(), "status": "failed", "text": "x" * 200})
        writer.write(
            f"POST /hooks/bench HTTP/1.1\r\nHost: bench\r\nAuthorization: Bearer benchmark\r\n"
            f"Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        head = await reader.readuntil(b"\r\n\r\n")
        reply = await reader.readexactly(int(re.findall(rb"content-length: (\d+)", head)[0]))
        if b'"admitted"' not in reply:
            raise RuntimeError(head + reply)
    writer.close()


def runs(folder: Path, most: int) -> list[dict]:
    command = [sys.executable, "-m", "duly", "runs", "--json", "--limit", str(most)]
    return json.loads(subprocess.check_output(command, cwd=folder))


async def throughput(events: int, connections: int) -> dict[str, float]:
    with serving("web") as (web, port, folder):
        await send(port, iter(["warm"]))
        ids, start, before = map(str, range(events)), time.perf_counter(), sum(web.cpu_times()[:2])
        await asyncio.gather(*(send(port, ids) for _ in range(connections)))
        seconds, cpu = time.perf_counter() - start, sum(web.cpu_times()[:2]) - before
        status = [sys.executable, "-m", "duly", "status", "--json"]
        stored = json.loads(subprocess.run(status, cwd=folder, capture_output=True).stdout)["runs"]
    if stored != events + 1:
        raise RuntimeError(f"{events + 1} events were acknowledged, and there are {stored} runs")
    return {"admitted_per_second": round(events / seconds), "web_cpu_us": round(cpu / events * 1e6)}


async def latency(samples: int) -> dict[str, dict[str, float]]:
    with serving("up") as (_, port, folder):
        await send(port, iter(["warm"]))
        await send(port, map(str, range(samples)), pause=0.05)
        await asyncio.sleep(1)
        lags = [run["output"] * 1000 for run in runs(folder, samples)]
    cuts = statistics.quantiles(lags, n=100)
    return {"first_step_ms": {"p50": round(cuts[49], 2), "p95": round(cuts[94], 2)}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for option, default in {"events": 20_000, "connections": 64, "samples": 200}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    given = parser.parse_args()
    found = uvloop.run(throughput(given.events, given.connections))
    found |= uvloop.run(latency(given.samples))
    print(json.dumps(found | {"load": round(os.getloadavg()[0], 1), "cores": os.cpu_count()}))
