"""Times the calls that an application makes, at the usual size and at ten times that.

    client.py [calls] [fair] [schedules] [--backlog 100000]

It exits with 1 if one tenant's backlog delays another's run by a second.
"""

import argparse
import asyncio
import os
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from statistics import median

import psutil

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from duly import schedules
from duly.celery.app import load
from duly.ledger import keys
from support import Server, Site, kill_family, until

FLOWS = """
    @step
    def echo(tenant: str) -> str:
        return tenant

    @step
    def work(tenant: str) -> str:
        time.sleep(0.002)
        return tenant

    @step
    def slow(tenant: str) -> None:
        time.sleep(30 * (tenant == "large"))

    @step(concurrency=2)
    def limited(tenant: str) -> str:
        return work(tenant)

    @step
    def talk(count: int, pause: float = 0) -> None:
        for _ in range(count):
            current_run().publish(time.time())
            pause and time.sleep(pause)

    plain = flow("plain", echo.s())
    FAIR = {
        "in a queue": flow("queued", work.s(), fair="{tenant}"),
        "at a flow's limit": flow("limits", work.s(), fair="{tenant}", concurrency=2),
        "at a step's limit": flow("calls", limited.s(), fair="{tenant}"),
        "behind steps of 30 s": flow("slow", slow.s(), fair="{tenant}"),
    }
"""


@contextmanager
def timed(what):
    began = time.perf_counter()
    yield
    print(f"{what}: {(time.perf_counter() - began) * 1000:,.1f} ms", flush=True)


def latencies(call, count):
    found = []
    for number in range(count):
        began = time.perf_counter()
        call(number)
        found.append((time.perf_counter() - began) * 1000)
    return found


def calls(site, flows, _):
    plain, runner = flows.plain, asyncio.Runner()
    site.worker()

    async def round_trip():
        return await (await plain.adelay("a")).aget()

    async def together(calls):
        return await asyncio.gather(*calls)

    for name, call in {
        "delay and get": lambda _: plain.delay("a").get(),
        "adelay and aget": lambda _: runner.run(round_trip()),
        "delay_many of one, and get": lambda _: plain.delay_many(["a"])[0].get(),
    }.items():
        print(f"{name}, p50: {median(latencies(call, 300)):.2f} ms")
    for count in (1000, 10_000):
        with timed(f"{count:,} coroutines at once, each with adelay and aget"):
            assert runner.run(together(round_trip() for _ in range(count))) == ["a"] * count
        with timed(f"{count:,} values, published and streamed"):
            assert sum(x.kind == "value" for x in flows.talk.delay(count).stream()) == count
    print(f"Threads: {threading.active_count()}")
    lags = [
        time.time() - x.value for x in flows.talk.delay(100, 0.01).stream() if x.kind == "value"
    ]
    print(f"From publish to its reader, p50: {median(lags) * 1000:.0f} ms")
    kill_family(site.processes[-1])
    for count in (1000, 10_000):
        with timed(f"{count:,} calls of delay"):
            latencies(lambda _: plain.delay("a"), count)
        with timed(f"{count:,} calls of adelay at once"):
            runner.run(together(plain.adelay("a") for _ in range(count)))
        with timed(f"delay_many of {count:,}"):
            plain.delay_many(["a"] * count)


def fair(site, flows, options):
    for where, flow in flows.FAIR.items():
        site.ledger.connection.call("FLUSHDB")
        with timed(f"delay_many of {options.backlog:,}"):
            last = flow.delay_many(["large"] * options.backlog)[-1]
        site.worker()
        time.sleep(2)  # for its pool to grow
        took = latencies(lambda n, flow=flow: flow.delay(f"small-{n}").get(60), 10)
        print(f"Another tenant's run {where}: p50 {median(took):.0f} ms, most {max(took):.0f} ms")
        assert not last.ready(), "the backlog has run out"
        options.missed |= max(took) >= 1000
        kill_family(site.processes[-1])


def jobs(site, _, __):
    connection = site.ledger.connection
    connection.call("FLUSHDB")

    def put(number):
        cron, given = f"{number % 60} 8 1 7 *", {"tenant": f"c-{number}"}
        schedules.put(f"digest-{number}", flow="plain", cron=cron, tz="Asia/Tokyo", input=given)

    def wait_for(count):
        until(lambda: connection.call("HLEN", keys.JOBS) == count, 100)

    for count in (1000, 10_000):
        connection.call("FLUSHDB")
        with timed(f"{count:,} calls of schedules.put"):
            latencies(put, count)
        with timed("  schedules.list"):
            assert len(schedules.list()) == count
        with timed("  a new scheduler, until all are published"):
            site.beat()
            wait_for(count)
        until(lambda count=count: connection.call("HLEN", "duly:health") == count)
        scheduler = psutil.Process(site.processes[-1].pid)
        time.sleep(1)
        before = sum(scheduler.cpu_times()[:2])
        took = latencies(lambda n, count=count: (put(count + n), wait_for(count + n + 1)), 10)
        cpu = (sum(scheduler.cpu_times()[:2]) - before) * 100
        print(f"  one more, until it is published: {median(took):.0f} ms, {cpu:.0f} ms of its CPU")
        with timed("  duly why"):
            site.duly("why", "digest-7")
        with timed("  schedules.remove"):
            schedules.remove("digest-7")
        kill_family(site.processes[-1])


def main():
    parts = {"calls": calls, "fair": fair, "schedules": jobs}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--backlog", type=int, default=100_000)
    options = parser.parse_args(namespace=argparse.Namespace(missed=False))
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder) / "redis")
        site = Site(Path(folder) / "site", server)
        try:
            site.flows(FLOWS)
            os.chdir(site.root)
            os.environ["DULY_REDIS_URL"] = server.url
            load()
            for part in options.parts:
                parts[part](site, import_module("flows.main"), options)
        finally:
            site.close()
            server.kill()
    return options.missed


if __name__ == "__main__":
    sys.exit(main())
