"""Scenarios of many runs, many jobs and faults. Each yields labels and results; see scenarios.py."""

import time

import psutil

from support import family, kill_family, until

JOBS = 10_000


def client(site, code):
    """Return the seconds that a Python client takes over `code`, once it is connected."""
    script = f"""
from flows.main import *
warm.delay().get()
began = time.perf_counter()
{code}
print(time.perf_counter() - began)
"""
    return float(site.python("-c", script).stdout)


def async_steps(site):
    site.flows("""
        @step
        async def warm(): ...

        @step(time_limit=30)
        async def call(n: int) -> int:
            await asyncio.sleep(2)
            return n

        fan = flow("fan", each(call.s()))
    """)
    site.worker()
    one = client(site, "fan.delay(list(range(500))).get()")
    yield "500 async steps of 2 s, in one run", f"{one:.2f} s"
    many = client(site, "[run.get() for run in [call.delay(n) for n in range(500)]]")
    yield "The same in 500 runs", f"{many:.2f} s"


def sleepers(site):
    site.flows('warm = step(lambda: 0, name="warm")\nnap = flow("nap", sleep("30d") | warm.si())')
    members = [*family(site.worker()), psutil.Process(site.server.process.pid)]

    def idle():
        before = sum(sum(member.cpu_times()[:2]) for member in members)
        time.sleep(20)
        return (sum(sum(member.cpu_times()[:2]) for member in members) - before) / 20

    empty = idle()
    client(site, "[nap.delay() for _ in range(10_000)]")
    yield (
        "CPU of an idle worker and its server: empty, then with 10,000 sleeping runs",
        (f"{empty:.1%}, {idle():.1%} of a core"),
    )


def large_each(site):
    site.flows("""
        warm = step(lambda: 0, name="warm")
        item = step(lambda n: n, name="item")
        fan = flow("fan", each(item.s()) | step(lambda items: len(items), name="count").s())
    """)
    site.worker()
    for count in (10_000, 100_000):
        seconds = client(site, f"fan.delay(list(range({count}))).get()")
        yield f"An `each` of {count:,} items", f"{seconds:.2f} s"
    site.python("-c", "from flows.main import *; fan.delay(list(range(200_000)))")
    time.sleep(1)
    wait = client(site, "[item.delay(0).get() for _ in range(20)]") / 20
    yield (
        "A one-step run while a huge `each` of the same step is under way",
        f"{wait * 1000:.0f} ms",
    )


def recovery(site):
    site.flows('main = flow("main", step(lambda: (mark("in"), hold("go")), name="slow").s())')
    site.worker(), site.worker()
    site.call("main")
    kills = {"the worker": lambda worker: worker.kill(), "all of its processes": kill_family}
    for count, (victim, kill) in enumerate(kills.items(), 1):
        until(lambda count=count: len(site.marks("in")) == count)
        worker, killed = site.owner(site.marks("in")[-1][0]), time.time()
        kill(worker)
        until(lambda count=count: len(site.marks("in")) > count)
        yield (
            f"From `kill -9` of {victim} to its step's new start",
            f"{site.marks('in')[-1][1] - killed:.2f} s",
        )
        site.worker()


def long_step(site):
    site.flows('main = flow("main", step(lambda: (mark("in"), time.sleep(180)), name="slow").s())')
    site.worker(), site.worker()
    site.wait(site.call("main"), timeout=240)
    yield "Starts of a three-minute step, with a second worker idle", str(len(site.marks("in")))


def write_jobs(site, schedule):
    site.flows('main = flow("main", step(lambda: mark(current_run().id), name="note").s())')
    tables = (f'[job{n}]\n{schedule(n)}\nflow = "main"\n' for n in range(JOBS))
    site.write("beat/jobs.toml", "".join(tables))


def punctuality(site):
    # Every job fires once in 1,000 s, ten of them in each second.
    write_jobs(site, lambda n: f'every = "1000s"\noffset = {n % 1000}')
    site.worker(), site.beat()
    until(site.ledger.history.beat_is_running, 120)
    began = time.time()
    time.sleep(30)
    runs = [run for run in site.ledger.history.runs(state="succeeded") if run["slot"] > began]
    starts = {
        line.split("\t")[0]: float(line.split("\t")[2]) for line in (site.root / "marks").open()
    }
    delays = sorted(starts[run["id"]] - run["slot"] for run in runs)
    p50, p99 = (delays[int(len(delays) * share)] * 1000 for share in (0.5, 0.99))
    yield (
        f"From a slot to its step's code, with {JOBS:,} jobs: p50, p99",
        f"{p50:.0f} ms, {p99:.0f} ms",
    )
    edited = time.time()
    with (site.root / "beat/jobs.toml").open("a") as file:
        file.write('[new]\nevery = "1h"\ncommand = "true"\n')
    until(lambda: site.ledger.jobs.cursors(["new"]))
    yield "From an edit of their file to its effect", f"{time.time() - edited:.1f} s"


def burst(site):
    slot = int(time.time()) + 25
    write_jobs(site, lambda n: f'every = "1d"\noffset = {slot % 86_400}')
    site.worker(), site.beat()
    until(lambda: site.ledger.history.counts()["runs"] == JOBS, 120)
    last = max(run["created"] for run in site.ledger.history.runs()) / 1000
    yield f"From a slot that {JOBS:,} jobs share to the last one's record", f"{last - slot:.2f} s"


def takeover(site):
    leader = site.beat()
    until(site.ledger.history.beat_is_running)
    standby = site.beat()
    time.sleep(3)
    leader.kill()
    killed = time.time()
    until(lambda: "leads now" in standby.log.read_text())
    yield (
        "From `kill -9` of the leading scheduler to the standby's lead",
        f"{time.time() - killed:.1f} s",
    )


def contention(site):
    site.flows("""
        warm = step(lambda: 0, name="warm")
        locked = flow("locked", each(step(lambda n: n, name="one", lock="door").s()))
        keyed = step(lambda n: n, name="keyed", concurrency=2, key="{n}")
        limited = flow("limited", each(keyed.s()))
        timed = flow("timed", each(sleep(1) | warm.si()))
    """)
    site.worker()
    for name, label in (
        ("locked", "Steps that contend for one lock"),
        ("limited", "Steps under a keyed limit, over 50 keys"),
        ("timed", "Sleeps of 1 s that end together"),
    ):
        code = f"{name}.delay([n % 50 for n in range({{}})]).get()"
        times = [client(site, code.format(count)) for count in (1000, 10_000)]
        yield f"{label}: 1,000, 10,000", "{:.2f} s, {:.2f} s".format(*times)


def more_workers(site):
    site.flows("""
        warm = step(lambda: 0, name="warm")
        nap = flow("nap", each(step(lambda n: time.sleep(0.005), name="work").s()))
    """)
    rates = []
    for count in (1, 2, 4, 8, 16):
        while len(site.processes) < count:
            site.worker("-c", "4")
        items = 2000 * count
        rates.append(f"{items / client(site, f'nap.delay(list(range({items}))).get()'):,.0f}")
    yield "Steps of 5 ms a second, on 1, 2, 4, 8 and 16 workers with `-c 4`", "; ".join(rates)


SCENARIOS = [async_steps, sleepers, large_each, contention, more_workers, recovery, long_step]
SCENARIOS += [punctuality, burst, takeover]
