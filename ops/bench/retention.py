"""Shows whether memory stays flat over many runs: `retention.py [--runs N] [--memory SIZE]`.

A real worker and scheduler run a steady mix under retention. It prints the memory of the server,
the worker and the scheduler as the runs go by, checks that every run is in Redis or in the archive,
and exits with 1 if a run is missing or memory has grown since the window filled.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from duly.archive import Archive
from duly.ledger import Connection, Ledger
from support import Server, Site, family, until

FLOWS = """
    @step
    def fetch(n: int) -> dict:
        return {"n": n, "text": "x" * (5000 if n % 50 == 0 else 50)}

    @step
    def count(doc: dict) -> int:
        if doc["n"] % 10 == 0:
            print("counting", doc["n"])
        if doc["n"] % 200 == 1:
            raise ValueError(doc["n"])
        return doc["n"]

    @step
    def plan(n: int):
        return fetch.s(n) | count.s()

    plain = flow("plain", fetch.s() | count.s())
"""
# One run in 500 returns a canvas of its own. The client holds back while 2,000 runs are open.
CLIENT = """
import sys
from flows.main import *
from duly.celery import registry
import workers
history = current_engine().ledger.history
with open("ids", "w", buffering=1) as ids:
    for n in range(int(sys.argv[1])):
        run = (plan if n % 500 == 0 else plain).delay(n)
        if n % 100 == 0:
            print(n, run.id, file=ids)
            while history.counts()["open"] > 2000:
                time.sleep(0.02)
"""
GROWTH, SLACK = 0.10, 2  # flat is within a tenth, or 2 MiB
PARTS = ("Redis", "worker", "scheduler")


def resident(process):
    return sum(member.memory_full_info().uss for member in family(process)) / 2**20


def cpu(process):
    return sum(psutil.Process(process.pid).cpu_times()[:2])


def measure(site, total, memory):
    site.flows(FLOWS)
    site.write("client.py", CLIENT)
    site.write("policies/retention.toml", f'[retention]\nmemory = "{memory}"\nat_least = "1s"')
    ledger = Ledger(Connection(site.server.url), Archive.under(site.root))
    worker, beat = site.worker(), site.beat()
    client, began = site.spawn("client", total), time.monotonic()
    samples, shown = [], 0
    print("| Runs | In Redis | Redis, MiB | Worker, MiB | Scheduler, MiB |\n|---|---|---|---|---|")
    while client.poll() is None:
        time.sleep(0.5)
        ids = site.root / "ids"
        done = 100 * ids.read_bytes().count(b"\n") if ids.exists() else 0
        used = int(ledger.history.server("memory")["used_memory"]) / 2**20
        here, sizes = ledger.history.counts()["runs"], (used, resident(worker), resident(beat))
        if any(ledger.archive.folder.glob("*.gz")):  # the window is full
            samples.append(sizes)
        if done >= shown + total / 10:
            shown += total / 10
            print(f"| {done:,} | {here:,} |", *(f"{x:.1f} |" for x in sizes), flush=True)
    if client.returncode:
        sys.exit(client.log.read_text())
    until(lambda: not ledger.history.counts()["open"], 600)
    print(f"\n{total:,} runs in {time.monotonic() - began:.0f} s.", end=" ")
    print(f"The scheduler used {cpu(beat):.1f} s of CPU.")
    beat.kill()
    beat.wait()
    return all([is_whole(site, ledger, total), is_flat(samples)])


def is_whole(site, ledger, total):
    archived = sum(map(len, ledger.archive.ids()))
    here = [run["id"] for run in site.ledger.history.runs()]  # this one has no archive
    found = archived + len(here) - len(ledger.archive.summaries(here))
    lines = [line.split() for line in (site.root / "ids").read_text().splitlines()]
    chosen, began = random.Random(0).sample(lines, min(200, len(lines))), time.perf_counter()
    right = sum(
        ledger.values.read(run, ledger.runs.get(run)["output"]) == int(n) for n, run in chosen
    )
    each = (time.perf_counter() - began) / len(chosen) * 1000
    disk = sum(path.stat().st_size for path in ledger.archive.folder.iterdir())
    print(
        f"{found:,} are kept, {archived:,} in the archive, at {disk / max(1, archived):.0f} bytes each."
    )
    print(f"{right} of {len(chosen)} looked up by id have the right output, in {each:.1f} ms each.")
    return found == total and right == len(chosen)


def is_flat(samples):
    if len(samples) < 12:
        print("The window was hardly full. Give more --runs, or less --memory.")
        return False
    quarter, flat = len(samples) // 4, True
    for name, sizes in zip(PARTS, zip(*samples, strict=True), strict=True):
        early, late = statistics.median(sizes[:quarter]), statistics.median(sizes[-quarter:])
        holds = late - early <= max(SLACK, GROWTH * early)
        verdict = "flat" if holds else "GROWING"
        print(f"{name}: {early:.1f} MiB, then {late:.1f}, at most {max(sizes):.1f}: {verdict}.")
        flat &= holds
    return flat


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--memory", default="256MiB", help="the [retention] setting")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        site = Site(Path(folder, "site"), Server(Path(folder, "redis")))
        try:
            return 0 if measure(site, given.runs, given.memory) else 1
        finally:
            with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
                site.close()
            site.server.kill()


if __name__ == "__main__":
    sys.exit(main())
