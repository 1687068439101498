"""Scenarios of everyday use. Each yields labels and results; see scenarios.py."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import httpx2
import psutil

from at_scale import client
from support import family, until

CHAIN = """
    warm = step(lambda: 0, name="warm")

    @step
    def note(doc: dict) -> dict:
        mark("in")
        return doc

    main = flow("main", note.s() | note.s() | note.s())
"""


def seconds(site, *command, repeats=7):
    """Return the median time of an installed command, from its start to its exit."""
    program, times = Path(sys.executable).with_name(command[0]), []
    for _ in range(repeats):
        began = time.perf_counter()
        subprocess.run(
            [program, *command[1:]], cwd=site.root, env=site.env, check=True, capture_output=True
        )
        times.append(time.perf_counter() - began)
    return median(times)


def starting(site):
    site.flows(CHAIN)
    site.write("beat/jobs.toml", '[daily]\ncron = "0 6 * * *"\ncommand = "true"\n')
    del site.env["DULY_REDIS_URL"]  # the private server is part of what is measured
    yield "`duly --help`", f"{seconds(site, 'duly', '--help') * 1000:.0f} ms"
    began = time.perf_counter()
    up = site.spawn("duly", "up", "--port", "0")
    site.python("-c", "from flows.main import *; main.delay({}).get()")
    yield "From `duly up` to the first result", f"{time.perf_counter() - began:.2f} s"
    until(lambda: "ready" in up.log.read_text())
    with httpx2.Client(trust_env=False, follow_redirects=True) as browser:
        browser.get(site.json("dashboard")["url"]).raise_for_status()
    time.sleep(5)
    server = [p for p in psutil.process_iter(["cwd"]) if "/.duly" in (p.info["cwd"] or "")]
    members = {*family(up), *(p for p in server if p.info["cwd"].startswith(str(site.root)))}
    before = sum(sum(member.cpu_times()[:2]) for member in members)
    time.sleep(30)
    share = (sum(sum(member.cpu_times()[:2]) for member in members) - before) / 30
    memory = sum(member.memory_full_info().pss for member in members) / 2**20
    yield (
        "Idle `duly up`, server and dashboard included",
        f"{memory:.0f} MiB, {share:.1%} of a core",
    )
    call = seconds(site, "celery", "-A", "workers", "call", "main", "--args", "[{}]")
    run = seconds(site, "duly", "run", "main", "--input", '{"doc": {}}', "--follow")
    yield "`celery call`; `duly run --follow`", f"{call:.2f} s; {run:.2f} s"


def command_job(site):
    site.write("beat/jobs.toml", '[say]\ncommand = "echo hello"\noverlap = "allow"\n')
    site.worker()
    for _ in range(40):
        site.duly("run", "say")
        time.sleep(0.1)
    took = median((run.ended_at - run.created_at).total_seconds() for run in site.runs("say"))
    began = time.perf_counter()
    for _ in range(40):
        subprocess.run(["/bin/sh", "-c", "echo hello"], capture_output=True, check=True)
    own = (time.perf_counter() - began) / 40
    yield (
        "A command job's time beyond its own process, report included",
        f"{(took - own) * 1000:.1f} ms",
    )


def run_memory(site):
    site.flows(CHAIN)
    site.worker()

    def used():
        client(site, "[run.get() for run in [main.delay({'id': n}) for n in range(5000)]]")
        info = site.ledger.connection.call("INFO", "memory").decode()
        return int(info.partition("used_memory:")[2].split()[0])

    before = used()
    yield "Redis memory for a finished three-step run", f"{(used() - before) / 5000:,.0f} bytes"


def importing(site):
    times = []
    for count in (1000, 10_000):
        lines = (f"{n % 60} {n % 24} * * * /opt/tasks/t{count}-{n}.sh\n" for n in range(count))
        site.write(f"{count}.crontab", "".join(lines))
        times.append(seconds(site, "duly", "import", f"{count}.crontab", repeats=1))
        for path in site.root.glob("beat/*.toml"):
            path.unlink()
    yield "`duly import` of 1,000 and of 10,000 lines", "{:.1f} s, {:.1f} s".format(*times)


def backing_up(site):
    site.flows(CHAIN)
    stored = 0
    for count in (10_000, 100_000):
        worker = site.worker()
        for _ in range((count - stored) // 10_000):
            client(site, "[run.get() for run in [main.delay({'id': n}) for n in range(10_000)]]")
        stored = count
        times = [seconds(site, "duly", "backup", f"{count}.tar", repeats=1)]
        worker.terminate()
        worker.wait()
        times.append(seconds(site, "duly", "restore", f"{count}.tar", "--replace", repeats=1))
        yield f"`backup` and `restore` of {count:,} runs", "{:.1f} s, {:.1f} s".format(*times)


SCENARIOS = [starting, command_job, run_memory, importing, backing_up]
