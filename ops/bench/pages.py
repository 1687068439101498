"""Times every page of the dashboard, and the commands that read, on a large ledger.

    pages.py [--runs 200000] [--items 100000] [--jobs 10000] [--repeats 9] [--archive]

A few real runs are copied until there are enough. For each page it prints the median time to answer,
the web process's CPU time, and the longest Redis command. It exits with 1 if a page takes 100 ms or
holds Redis for 10 ms, or if a command takes 400 ms with 25 jobs. Commands are also timed with all jobs.
"""

import argparse
import json
import os
import re
import resource
import sys
import tempfile
import time
from contextlib import redirect_stdout
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path
from statistics import median

import httpx2
import psutil

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from duly.config.settings import Retention
from duly.jobs import scheduling
from duly.ledger import Ledger, keys
from duly.ledger.retention import RetentionService
from duly.operations.deployment import Deployment
from duly.testing.kit import Kit
from support import Server, Site, until

FLOWS = """
    @step
    def fetch(how: str = "succeeded") -> str:
        print("fetching")
        if how == "skipped":
            raise Skip("nothing new")
        assert how != "failed"
        return "# Done"

    @step
    def check(item: int) -> int:
        return item

    flow("plain", fetch.s())
    flow("wide", each(check.s()))
    flow("draft", fetch.s() | approval("Send it?"))
"""
SECRET = "the-secret-of-the-benchmarks-hook"
SPENDERS, DAYS, DRAFTS, EVENTS, SPAN = 50, 180, 1000, 300, 6 * 86_400_000
FEW_JOBS = 25
CLOCKS = ("{n} 6 * * *", "{n} * * * *", "*/5 * * * *", "{n} 9 * * 1-5")
PAGES = [
    "/",
    "/?span=week",
    "/?q=job00&from=40",
    "/jobs/job00000",
    "/runs",
    "/runs?state=failed",
    "/runs?state=succeeded&since=1d",
    "/runs?name=job00000&state=failed",
    "/runs?name=job00000&state=cancelled",
    "/runs?name=job00000&state=running",
    "/runs?state=running",
    "/runs/failed",
    "/runs/wide",
    "/runs/wide?items:0=50&step=1.60",
    "/runs/wide?troubled:0=0",
    "/inbox",
    "/costs",
    "/costs?days=90",
    "/events",
    "/workers",
]
COMMANDS = [
    "list",
    "runs",
    "runs job00000 --state cancelled",
    "show failed",
    "show wide",
    "costs",
]


def send(ledger, commands):
    commands = iter(commands)
    while batch := list(islice(commands, 2000)):
        ledger.connection.pipeline(batch)


def copies(ledger, count, jobs):
    """Half belong to one job. One in 20 failed, and one in 5 was skipped."""
    models = {x: ledger.runs.get(x) for x in ("succeeded", "skipped", "failed")}
    for n in range(count):
        state = "failed" if n % 40 < 2 else "skipped" if n % 5 == 2 else "succeeded"
        name, run = f"job{(n // 2 % min(jobs, 200)) * (n % 2):05}", f"run-{n}"
        at = int(models[state]["created"] - SPAN + SPAN * n / count)
        times = {"name": name, "created": at, "started": at + 2, "ended": at + 900 + n % 700}
        yield "COPY", keys.RUN + state, keys.RUN + run
        yield "HSET", keys.RUN + run, "run", json.dumps(models[state] | times)
        yield "ZADD", keys.RUNS, at * 1000, run
        yield "ZADD", keys.RUNS_OF + name, at * 1000, run
        yield "ZADD", keys.UNSAVED, times["ended"], run


def widened(ledger, count):
    key, found = keys.RUN + "wide", ledger.history.fields("wide", "step", ["0", "1.0"])
    output = {"output": f"*{count}:0"}
    fan = found["0"] | output | dict.fromkeys(("count", "entered", "done"), count)
    yield (
        "HSET",
        key,
        "step:0",
        json.dumps(fan),
        "run",
        json.dumps(ledger.runs.get("wide") | output),
    )
    for n in range(count):
        yield "HSET", key, f"step:1.{n}", json.dumps(found["1.0"]), f"part:0:{n}", n


def spending():
    for back in range(DAYS):
        line = json.dumps({"usd": 10**8 + back, "tokens": 50_000, "calls": 24})
        key = f"{keys.COSTS}{datetime.now(UTC).date() - timedelta(back)}"
        for n in range(SPENDERS):
            yield "HSET", key, f"job{n:05} local/tiny", line, f"job{n:05}", '{"runs": 24}'


def write_jobs(site, count):
    jobs = (
        f'[job{n:05}]\nflow = "plain"\ncron = "{CLOCKS[n % 4].format(n=n % 60)}"\n'
        for n in range(count)
    )
    site.write("beat/jobs.toml", "".join(jobs) + '[on-build]\non = "builds"\ncommand = "cat"')


def fill(site, options):
    site.flows(FLOWS)
    site.write(".env", f"BUILDS_SECRET={SECRET}")
    site.write("policies/hooks.toml", '[hooks.builds]\nsecret = "${BUILDS_SECRET}"')
    write_jobs(site, options.jobs)
    os.chdir(site.root)
    os.environ["DULY_REDIS_URL"] = site.server.url
    (deployment := Deployment()).engine.activate()
    with Kit(url=site.server.url) as kit:
        deployment.engine = kit.engine
        for state in ("succeeded", "skipped", "failed"):
            scheduling.start(deployment, "job00000", {"how": state}, state)
            kit.settle()
        scheduling.start(deployment, "wide", list(range(20)), "wide")
        for _ in range(DRAFTS):
            scheduling.start(deployment, "draft")
        kit.settle()
    ledger = site.ledger
    send(ledger, copies(ledger, options.runs, options.jobs))
    send(ledger, widened(ledger, options.items))
    send(ledger, spending())
    service = RetentionService(Ledger.of(deployment.workspace))
    while service.save():
        pass
    if options.archive:
        while service.maintain(Retention(after=0, at_least=0)):
            pass
        print(f"{ledger.history.counts()['runs']:,} runs are left in Redis")


def longest_command(ledger):
    """Return, in milliseconds, the longest since the last call."""
    entries = ledger.connection.call("SLOWLOG", "GET", -1)
    ledger.connection.call("SLOWLOG", "RESET")
    return max((entry[2] for entry in entries), default=0) / 1000


def time_pages(site, repeats):
    web = site.spawn("duly", "web", "--port", "0")
    url = until(lambda: re.search(r"ready: (\S+)", web.log.read_text()), 120)[1]
    process, met = psutil.Process(web.pid), True
    with httpx2.Client(base_url=url, trust_env=False, timeout=120) as client:
        for n in range(EVENTS):
            headers = {"authorization": f"Bearer {SECRET}", "idempotency-key": str(n)}
            client.post("/hooks/builds", json={"n": n}, headers=headers).raise_for_status()
        client.get(site.json("dashboard")["url"])
        print(f"{'page':40}{'first':>9}{'median':>9}{'CPU':>9}{'Redis':>9}{'KiB':>6}")
        for page in PAGES:
            times, blocks = [], []
            for turn in range(repeats + 1):
                if turn == 1:
                    used = sum(process.cpu_times()[:2])
                longest_command(site.ledger)
                start = time.perf_counter()
                size = len(client.get(page).raise_for_status().content)
                times.append(1000 * (time.perf_counter() - start))
                blocks.append(longest_command(site.ledger))
            cpu = 1000 * (sum(process.cpu_times()[:2]) - used) / repeats
            figures = (times[0], median(times[1:]), cpu, median(blocks))
            print(f"{page:40}" + "".join(f"{x:9.1f}" for x in figures) + f"{size / 1024:6.0f}")
            met = met and figures[1] < 100 and figures[3] < 10
    return met


def time_command(site, command):
    longest_command(site.ledger)
    start, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    site.duly(*command.split())
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used
    return 1000 * (time.perf_counter() - start), 1000 * cpu, longest_command(site.ledger)


def time_commands(site, jobs, repeats):
    write_jobs(site, jobs)
    print(f"\n{f'command, with {jobs:,} jobs':49}{'median':>9}{'CPU':>9}{'Redis':>9}")
    met = True
    for command in COMMANDS:
        turns = [time_command(site, command) for _ in range(repeats)]
        figures = [median(x) for x in zip(*turns, strict=True)]
        print(f"duly {command:44}" + "".join(f"{x:9.1f}" for x in figures))
        met = met and figures[0] < 400
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name, default in {"runs": 200_000, "items": 100_000, "jobs": 10_000, "repeats": 9}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--archive", action="store_true", help="have the ended runs leave Redis")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder) / "redis")
        site = Site(Path(folder) / "site", server)
        site.env["DULY_ACCEPT_RISK"] = "no-persistence"  # it only times reads, and fills faster so
        try:
            site.ledger.connection.call(
                "CONFIG", "SET", "appendonly", "no", "slowlog-log-slower-than", 50
            )
            fill(site, options)
            print(
                f"{options.runs:,} runs, an each of {options.items:,}, {options.jobs:,} jobs; in ms"
            )
            met = time_pages(site, options.repeats)
            # As in an installed package, no start but the first compiles anything.
            site.env |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": f"{folder}/pyc"}
            met &= time_commands(site, FEW_JOBS, options.repeats)
            time_commands(site, options.jobs, min(3, options.repeats))
        finally:
            with redirect_stdout(None):
                site.close()
            server.kill()
    sys.exit(not met)


if __name__ == "__main__":
    main()
