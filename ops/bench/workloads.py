"""The workloads. run.py starts this module in the peer's interpreter, as the client."""

import contextlib
import importlib
import json
import math
import os
import random
import shutil
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter as now
from typing import Any

import psutil

import rig
from steps import LONG, Doc

WORKERS = rig.option("workers", 2)
KILOBYTES = rig.option("kb", 0)  # of records, which each run of `chain` carries through its steps
WAIT_S = rig.option("wait", 0.0)  # in each turn of `loop`, or each step of `orders`
CLIENTS = rig.option("clients", 1)  # threads that share the runs of a throughput workload
BULK = rig.option("bulk", "no", "yes") == "yes"
RESTART = rig.option("restart", "no", "yes") == "yes"
CAP_S, CRASH_CAP_S = rig.option("cap", 120), 90


class Overdue(BaseException):
    """The time cap passed. Not an Exception, so that no client's retry loop swallows it."""


def overdue(*_: object) -> None:
    raise Overdue


def start_worker(peer: Any, name: str) -> None:
    code = f"import {peer.__name__} as peer; peer.work()"
    rig.spawn(name, sys.executable, "-c", code, env={**os.environ, "PEERS_WORKER": name})


def start_workers(peer: Any, count: int) -> None:
    for index in range(count):  # one by one, so that only the first migrates the schema
        start_worker(peer, f"worker{index}")
        rig.wait((rig.DIR / f"worker{index}.ready").exists)
    peer.connect()


def check(output: object, expected: object) -> None:
    if output != expected:
        raise RuntimeError(f"wrong output: {output!r:.500}, expected {expected!r:.500}")


def records(kilobytes: int) -> list[Doc]:
    """Return about so much JSON, of the kind that an API gives."""
    rng = random.Random(kilobytes)
    words = ["".join(rng.choices("abcdefghilmnoprstué", k=rng.randint(2, 9))) for _ in range(500)]
    return [
        {"id": n, "score": rng.random(), "tags": rng.sample(words, 3), "text": " ".join(text)}
        for n in range(kilobytes * 2)
        if (text := rng.choices(words, k=62))
    ]


def submit(peer: Any, index: int, **extra: object) -> rig.Result:
    doc = {"id": index, "topic": "weekly report", "done": [], **extra}
    result = peer.chain(doc)
    return lambda: check(result(), {**doc, "done": ["fetch", "analyze", "recommend"]})


def warm_up(peer: Any) -> None:
    start_workers(peer, WORKERS)
    for verify in [submit(peer, -1 - index) for index in range(8)]:
        verify()
    signal.alarm(CAP_S)


def cpu_seconds() -> dict[str, float]:
    used = {"client": time.process_time(), "workers": 0.0, "server": 0.0}
    for name in rig.PROCESSES:
        for process in rig.tree(name):
            with contextlib.suppress(psutil.Error):
                used["workers" if "worker" in name else "server"] += sum(process.cpu_times()[:4])
    return used


def chain(peer: Any, n: int) -> Doc:
    if BULK:
        return in_bulk(peer, n)
    extra = {"records": records(KILOBYTES)} if KILOBYTES else {}
    return throughput(peer, n, lambda index: submit(peer, index, **extra))


def in_bulk(peer: Any, n: int) -> Doc:
    def submit_all(_: int) -> rig.Result:
        docs = [{"id": index, "topic": "weekly report", "done": []} for index in range(n)]
        results, done = peer.chains(docs), {"done": ["fetch", "analyze", "recommend"]}
        return lambda: check([result() for result in results], [doc | done for doc in docs])

    return {"runs_per_s": n * throughput(peer, 1, submit_all)["runs_per_s"]}


def orders(peer: Any, n: int) -> Doc:
    from orders import Order, new_order

    def submit_one(index: int) -> rig.Result:
        result = peer.order(order := new_order(index, WAIT_S))
        expected = order.model_copy(update={"handled": 3})
        return lambda: check(Order.model_validate(result()), expected)

    return throughput(peer, n, submit_one)


def burning(peer: Any, n: int) -> Doc:
    return throughput(peer, n, lambda _: peer.burning(0.02))


def single(peer: Any, n: int) -> Doc:
    def submit_one(index: int) -> rig.Result:
        result = peer.single({"id": index, "done": []})
        return lambda: check(result(), {"id": index, "done": ["fetch"]})

    return throughput(peer, n, submit_one)


def chords(peer: Any, n: int) -> Doc:
    def submit_one(_: int) -> rig.Result:
        result = peer.fanout(10)
        return lambda: check(result(), {"count": 10, "ordered": True})

    return throughput(peer, n, submit_one)


def blocking(peer: Any, n: int) -> Doc:
    return throughput(peer, n, lambda _: peer.blocking(0.2))


def long(peer: Any, _: int) -> Doc:
    warm_up(peer)
    start = now()
    check(peer.long()(), LONG)
    return {"seconds": now() - start}


def loop(peer: Any, n: int) -> Doc:
    warm_up(peer)
    start = now()
    check(peer.loop(n, WAIT_S)(), n)
    return {"seconds": now() - start}


def throughput(peer: Any, n: int, start_run: Callable[[int], rig.Result]) -> Doc:
    warm_up(peer)
    before, start = cpu_seconds(), now()

    def client(first: int) -> float:
        pending = [start_run(index) for index in range(first, n, CLIENTS)]
        took = now() - start
        for verify in pending:
            verify()
        return took

    run_each = map if CLIENTS == 1 else ThreadPoolExecutor(CLIENTS).map
    submitted = max(run_each(client, range(CLIENTS)))
    elapsed = now() - start
    cpu = {f"{role}_cpu_ms": (s - before[role]) / n * 1e3 for role, s in cpu_seconds().items()}
    cores = sum(cpu.values()) * n / 1e3 / elapsed
    cpu["server_us_a_step"] = cpu["server_cpu_ms"] * 1e3 / 3  # if it is a chain
    return {"runs_per_s": n / elapsed, "submit_s": submitted, "cores_used": cores, **cpu}


def latency(peer: Any, n: int) -> Doc:
    warm_up(peer)
    samples = []
    for index in range(n):
        time.sleep(0.005 + index * 0.0061 % 0.02)  # do not fall into step with a polling loop
        start = now()
        submit(peer, index)()
        samples.append((now() - start) * 1e3)
    return {f"p{p}_ms": sorted(samples)[math.ceil(n * p / 100) - 1] for p in (50, 99)}


def fanout(peer: Any, n: int) -> Doc:
    warm_up(peer)
    start = now()
    check(peer.fanout(n)(), {"count": n, "ordered": True})
    return {"seconds": now() - start, "steps_per_s": n / (now() - start)}


def crash(peer: Any, _: int) -> Doc:
    start_workers(peer, 2)
    trace = rig.DIR / "trace"
    trace.touch()
    verify = submit(peer, 0, trace=str(trace))
    rig.wait(lambda: "analyze" in trace.read_text())
    time.sleep(1)
    pid = int(trace.read_text().split()[-1])
    victim = next(name for name in rig.PROCESSES if pid in [p.pid for p in rig.tree(name)])
    rig.stop(victim)
    start, seconds = now(), None
    if RESTART:
        start_worker(peer, victim)
    signal.alarm(CRASH_CAP_S)
    with contextlib.suppress(Overdue):
        verify()
        seconds = now() - start
    runs = Counter(trace.read_text().split()[::2])
    return {"seconds": seconds, "step_executions": runs}


def footprint(peer: Any, _: int) -> Doc:
    start_workers(peer, 1)
    submit(peer, 0)()
    cold = now() - rig.STARTED[0]
    time.sleep(3)
    memory = [process.memory_full_info() for name in rig.PROCESSES for process in rig.tree(name)]
    sizes = {f"{key}_mib": sum(getattr(m, key) for m in memory) / 2**20 for key in ("rss", "pss")}
    before = cpu_seconds()
    time.sleep(3)
    idle = sum(used - before[role] for role, used in cpu_seconds().items() if role != "client") / 3
    return {"cold_start_s": cold, **sizes, "processes": len(memory), "idle_cpu_pct": idle * 100}


def main(module: str, workload: str, count: str) -> int:
    signal.signal(signal.SIGALRM, overdue)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    peer = importlib.import_module(module)
    if unknown := sorted(rig.GIVEN.keys() - rig.OPTIONS.keys()):
        sys.exit(f"unknown options {unknown}; the options are {rig.OPTIONS}")
    n = int(count) or {"chain": 1000, "single": 1000, "latency": 200, "fanout": 1000}.get(
        workload, 1
    )
    durability = None
    try:
        signal.alarm(600)  # may include installing a server
        durability = peer.serve()
        signal.alarm(CAP_S)
        figures = globals()[workload](peer, n)
    except Overdue:
        figures = {"timed_out_s": CAP_S}
    finally:
        signal.alarm(0)
        for name in reversed(list(rig.PROCESSES)):
            rig.stop(name)
    figures = {key: round(v, 4) if isinstance(v, float) else v for key, v in figures.items()}
    line = {"peer": module.removeprefix("peer_"), "version": peer.VERSION, "workload": workload}
    line |= {"n": n, "durability": durability, "options": rig.OPTIONS, "figures": figures}
    print(json.dumps(line), flush=True)
    shutil.rmtree(rig.DIR, ignore_errors=True)
    return int("timed_out_s" in figures)


if __name__ == "__main__":
    status = 1
    try:
        status = main(*sys.argv[1:])
    except BaseException as error:
        traceback.print_exception(error, limit=0 if isinstance(error, SystemExit) else None)
        print(f"logs are in {rig.DIR}", file=sys.stderr, flush=True)
    os._exit(status)  # client libraries' exit hooks would wait for servers that are gone
