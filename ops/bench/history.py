"""Times a history of a million runs, in SQLite and in Postgres. It exits with 1 if a target is missed.

fill   writes copies of real runs, over 30 days: 25 names, 1,000 customers, one run in 20 failed,
       and one in 10 with a model call
save   has a real worker do the quickest workloads of `make bench` while nothing is saved, and then
       times the saving of each
load   has one client start one-step runs as fast as it can, while they are saved and leave Redis
read   searches, looks up and adds up
backup times the pause that a backup causes
prune  deletes 20,000 of the oldest runs, as `keep` does

With --folder, and --url for Postgres, the data stays, so that the parts can be run one by one.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, closing, redirect_stdout
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from duly.backups import snapshots
from duly.budgets import costs
from duly.celery.flows import find_flow
from duly.config.snapshot import current_snapshot
from duly.history import Cursor, Search, StoredRun, store
from duly.ledger import erasing, keys, saving, scans
from duly.operations import runs
from duly.operations.deployment import Deployment
from duly.testing.kit import Kit
from support import Server, Site, kill_family, until
from support.postgres import Postgres

FLOWS = """
    @step
    def work(how: str) -> str:
        if how == "paid":
            record_spend(0.01, "local/tiny")
        if how == "failed":
            raise ConnectionError("The upstream service at 192.0.2.7 did not answer within 30 seconds")
        return how

    single = flow("single", work.s())
    chain = flow("chain", work.s() | work.s() | work.s())
    wide = flow("wide", each(work.s()))
    sleeper = flow("sleeper", sleep("1d") | work.s())
"""
CLIENT = """
import workers
from flows.main import single
while True:
    for _ in range(200):
        last = single.delay("plain")
    last.get()
"""
HERE = Path(__file__).absolute()
DAYS, NAMES, CUSTOMERS = 30, 25, 1000
PARTS = ("fill", "save", "load", "read", "backup", "prune")
missed = []


def report(what, value, unit, most=None):
    verdict = "" if most is None else f"{most} {unit}" + ", MISSED" * (value > most)
    missed.extend([what] * (most is not None and value > most))
    print(f"| {what} | {value:,.{0 if value > 100 else 1}f} {unit} | {verdict} |", flush=True)


def run_id(number):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, str(number)))


def fill(site, deployment, options):
    ledger, models = deployment.ledger, {}
    with Kit(url=site.server.url) as kit:
        for how in ("plain", "paid", "failed"):
            found = scans.fields(ledger.connection, keys.RUN + kit.run("single", how).id)
            models[how] = {name: text.decode() for name, text in found.items()}
    database, start = ledger.store.database(), (time.time() - DAYS * 86_400) * 1000
    have = database.query("SELECT count(*) FROM runs WHERE name >= 'job' AND name < 'joc'")[0][0]
    for first in range(have, options.runs, 10_000):
        rows = saving.rows_from(ledger)
        for n in range(first, min(first + 10_000, options.runs)):
            chance, at = random.Random(n), int(start + n / options.runs * (DAYS - 1) * 86_400_000)
            how = chance.choices(list(models), (17, 2, 1))[0]
            fields = dict(models[how])
            own = {
                "name": f"job{chance.randrange(NAMES)}",
                "created": at,
                "started": at,
                "ended": at + 9,
            }
            own["tags"] = {"customer": f"c-{chance.randrange(CUSTOMERS)}"}
            for name in ("run", *(x for x in fields if x.startswith("charge:"))):
                fields[name] = json.dumps(
                    json.loads(fields[name]) | (own if name == "run" else {"at": at})
                )
            rows.add(StoredRun(run_id(n), fields, [], at * 1000))
        with database.writing():
            store.write(database, rows)
    if options.url:
        database.query("VACUUM ANALYZE")  # as autovacuum would have, over a month


def cpu(processes):
    return sum(sum(x.cpu_times()[:4]) for x in processes)


def save(site, deployment, options):
    ledger, redis = deployment.ledger, [psutil.Process(site.server.process.pid)]
    for what, name, given, runs_of_it, count in [
        ("One-step runs", "single", "plain", 5000, 5000),
        ("Three-step runs", "chain", "plain", 5000, 5000),
        ("Items of an `each` of 10,000", "wide", ["plain"] * 10_000, 3, 30_000),
    ]:
        flow, worker = find_flow(deployment.engine, name), site.worker()
        with ledger.store.database().writing(idle_seconds=600):
            flow.delay(given).get()
            began, before = time.monotonic(), cpu(redis)
            [flow.delay(given) for _ in range(runs_of_it)][-1].get()
            until(lambda: not ledger.connection.call("EXISTS", keys.OPEN))
            done = count / (time.monotonic() - began)
            kill_family(worker)
        began, used = time.monotonic(), time.process_time()
        while saving.save(ledger):
            pass
        saved = count / (time.monotonic() - began)
        missed.extend([what] * (saved < done))
        print(f"| {what} saved a second | {saved:,.0f} | {done:,.0f}, as they are done |")
        report("Redis's CPU for each, until it is saved", (cpu(redis) - before) / count * 1e6, "µs")
        report(
            "The saving process's CPU for each", (time.process_time() - used) / count * 1e6, "µs"
        )


def load(site, deployment, options):
    ledger, history = deployment.ledger, deployment.ledger.history
    site.write("client.py", CLIENT)
    site.write("policies/retention.toml", '[retention]\nmemory = "16MiB"\nat_least = "1s"')
    rows = partial(ledger.store.database().query, "SELECT count(*) FROM runs WHERE name = 'single'")

    def ended():
        return rows()[0][0] + ledger.connection.call("ZCARD", keys.UNSAVED)

    beat, worker, client = site.beat(), site.worker(), site.spawn("client")
    until(lambda: history.beat_is_running() and ledger.connection.call("EXISTS", keys.UNSAVED))
    redis, lags, sizes = [psutil.Process(site.server.process.pid)], [], []
    before, began, used = ended(), time.monotonic(), cpu(redis)
    while time.monotonic() < began + options.seconds:
        time.sleep(0.25)
        oldest = ledger.connection.call("ZRANGE", keys.UNSAVED, 0, 0, "WITHSCORES")
        lags.append(history.now() - float(oldest[1]) / 1000 if oldest else 0)
        sizes.append(int(history.server("memory")["used_memory"]) / 2**20)
    seconds, used, count = time.monotonic() - began, cpu(redis) - used, ended() - before
    report("Runs a second, while they are saved and leave Redis", count / seconds, "")
    report("Redis's CPU for each, from its start until it leaves", used / count * 1e6, "µs")
    report("The longest that one waited to be saved", max(lags), "s", 5)
    third = len(sizes) // 3
    report("Redis's peak in the middle third", early := max(sizes[third:-third]), "MiB")
    report("And in the last third", max(sizes[-third:]), "MiB", round(1.1 * early))
    for process in (client, worker, beat):
        kill_family(process)


def read(site, deployment, options):
    ledger, chance, now = deployment.ledger, random.Random(1), time.time()

    def timed(what, work, most):
        seconds = []
        for _ in range(21):
            began = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - began)
        report(
            f"{what} (slowest {max(seconds) * 1000:,.0f} ms)",
            statistics.median(seconds) * 1000,
            "ms",
            most,
        )

    def page(wanted, found):
        assert len(ledger.history.records(ledger.history.page(wanted(), Cursor(), 50)[0])) in found

    def tag():
        return [("customer", f"c-{chance.randrange(CUSTOMERS)}")]

    def name():
        return f"job{chance.randrange(NAMES)}"

    for what, wanted, found in [
        ("all", Search, [50]),
        ("a name", lambda: Search(name()), [50]),
        ("a name and a state", lambda: Search(name(), "failed"), [50]),
        ("a state, a week ago", lambda: Search(state="failed", until=now - 7 * 86_400), [50]),
        ("a tag", lambda: Search(tags=tag()), [50]),
        ("a tag, a name and a state", lambda: Search(name(), "failed", tags=tag()), range(50)),
        ("a tag and a state", lambda: Search(state="failed", tags=tag()), range(51)),
        ("a tag and an error", lambda: Search(tags=tag(), error="no such words"), [0]),
        ("a name and an error", lambda: Search(name(), error="no such words"), [0]),
        ("a state and an error", lambda: Search(state="failed", error="no such words"), [0]),
        ("a common error", lambda: Search(error="did not ANSWER"), [50]),
        ("an error that no run has", lambda: Search(error="no such words"), [0]),
    ]:
        timed(f"A page of {what}", partial(page, wanted, found), 50)
    timed(
        "A run with its steps",
        lambda: runs.show(ledger, run_id(chance.randrange(options.runs // 10, options.runs))),
        50,
    )
    line = json.dumps({"usd": 10**9, "calls": 100})
    for back in range(2 * DAYS):
        key = f"{keys.COSTS}{datetime.now(UTC).date() - timedelta(back)}"
        ledger.connection.pipeline(
            [("HSET", key, f"job{n} local/tiny", line) for n in range(NAMES)]
        )
    timed("A month's costs", lambda: costs.costs(deployment, DAYS), 200)
    timed("A month's costs of a tag", lambda: costs.costs(deployment, DAYS, tag()).spenders[0], 200)
    database = ledger.store.database()
    query = "SELECT model, sum(cost_usd) FROM model_calls GROUP BY model"
    timed("A month's calls, added up in SQL", partial(database.query, query), 200)
    size = (
        database.query("SELECT pg_database_size(current_database())")[0][0]
        if options.url
        else database.path.stat().st_size
    )
    report("Disk for each run", size / database.query("SELECT count(*) FROM runs")[0][0], "bytes")


def backup(site, deployment, options):
    connection = deployment.ledger.connection
    find_flow(deployment.engine, "sleeper").delay_many([{"how": "plain"}] * 20_000)
    connection.call("SLOWLOG", "RESET")
    snapshots.take(connection, site.root / "snapshot")
    longest = max(entry[2] for entry in connection.call("SLOWLOG", "GET", -1))
    report("A backup's pause, with 20,000 open runs", longest / 1000, "ms")


def prune(site, deployment, options):
    site.write("policies/retention.toml", 'retention.keep = "1d"')
    count = partial(deployment.ledger.store.database().query, "SELECT count(*) FROM runs")
    config, before, began = current_snapshot(deployment.workspace), count()[0][0], time.monotonic()
    list(islice(erasing.prune(deployment.ledger, config), 100))
    seconds = time.monotonic() - began
    report("Runs deleted a second", (before - count()[0][0]) / seconds, "")


def close(site):
    with redirect_stdout(None):  # it prints the logs
        site.close()


def measure(options):
    print(f"\n| {'Postgres' if options.url else 'SQLite'} | Measured | Target |\n|---|--:|--:|")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback((server := Server(scratch / "redis")).kill)
        site = Site(scratch / "site", server)
        stack.callback(close, site)
        if options.folder and not options.url:
            shutil.rmtree(site.root / ".duly")
            (site.root / ".duly").symlink_to(Path(options.folder).absolute())
        (site.root / "workspace.toml").write_text('id = "bench"')
        site.flows(FLOWS)
        site.env["DULY_HISTORY_URL"] = options.url or ""
        os.environ.update(site.env)
        os.chdir(site.root)
        (deployment := Deployment()).engine.activate()
        for part in options.parts:
            globals()[part](site, deployment, options)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=float, default=45, help="of load")
    parser.add_argument("--folder", help="keeps the SQLite file")
    parser.add_argument("--url", help="of a Postgres database, which is then the only one measured")
    options = parser.parse_args()
    measure(options)
    if options.url or options.folder:
        return bool(missed)
    with closing(Postgres(durable=True)) as postgres:  # in a new process, as each has one app
        command = [sys.executable, HERE, *sys.argv[1:], "--url", postgres.new_database()]
        return subprocess.run(command, cwd=HERE.parent).returncode or bool(missed)


if __name__ == "__main__":
    sys.exit(main())
