"""Starts the runs and answers the inbox, as users would: python caller.py SEED RUNS SECONDS."""

import json
import os
import random
import sys
import threading
import time
import urllib.request
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from celery import Celery
from kombu.exceptions import OperationalError
from redis import RedisError

from duly.errors import DulyError, Unavailable
from duly.operations import inbox
from duly.operations.deployment import Deployment
from flows.load import FLOWS, ROOT, record
from workers import app

MIX = {"chain": 50, "chord": 4, "fan": 3, "large": 0.5, "slow": 1, "slow-async": 3, "lock": 7}
MIX |= {"sleep": 5, "approval": 2, "effect": 3, "blind-effect": 3, "delivery": 1.5, "model": 1.5}
MIX |= {"event": 2, "message": 1.5, "awkward": 2, "impossible": 1, "cancelled": 1, "retried": 1}
MIX |= {"function": 4, "async-function": 3}
BACKLOG, ACCOUNTS, CALLERS = 1000, 4, 4
flows, ledger = {flow.name: flow for flow in FLOWS}, app.engine.ledger
to_cancel, to_retry = deque(), set()
stock = Celery(broker=os.environ["DULY_REDIS_URL"], set_as_current=False)  # knows nothing of duly


def insist(request, *args, **options):
    while True:
        with suppress(Unavailable, OSError, OperationalError, RedisError):
            return request(*args, **options)
        time.sleep(0.1)


def post_events(numbers):
    """Each is sent twice, as a sender that retries does."""
    for n in numbers:
        headers = {"Authorization": f"Bearer {os.environ['CHAOS_SECRET']}", "Idempotency-Key": n}
        body = json.dumps({"n": n}).encode()
        request = urllib.request.Request(f"{os.environ['CHAOS_WEB']}/hooks/news", body, headers)
        for _ in range(2):
            insist(urllib.request.urlopen, request, timeout=10).close()
        record("event", n)


def send_messages(numbers):
    """A message may be dropped or doubled, and is accepted only once it has become a run."""
    waiting = set()
    for n in numbers:
        waiting = send_again(waiting | {f"message-{n}"})
    while waiting := send_again(waiting):
        time.sleep(0.5)


def send_again(runs):
    accepted = {run for run in runs if insist(ledger.runs.find, run)}
    for run in accepted:
        record("accepted", run, "chain")
    for run in runs - accepted:
        insist(send, run)
    return runs - accepted


def send(run):
    """On a new connection and with no retry, since after an outage kombu can reuse a closed channel."""
    with stock.connection_for_write() as connection:
        stock.send_task("chain", [0], task_id=run, connection=connection, retry=False)


def answer():
    """Approve drafts. Where an outcome is in doubt, look at what the receiver has, as a person would."""
    while True:
        with suppress(DulyError):
            for item in inbox.items(ledger):
                if item.kind in ("approval", "effect"):
                    boxes = [ROOT / x / item.run for x in ("mailboxes", "deliveries")]
                    sent = any(box.exists() and box.read_text() for box in boxes)
                    inbox.decide(Deployment(), item, approved=not sent, by="chaos")
        time.sleep(0.3)


def step_in():
    """Cancel some runs at any point of their lives, and mend and retry those that have failed."""
    while True:
        with suppress(DulyError):
            while to_cancel and to_cancel[0][0] < time.monotonic():
                if ledger.runs.cancel(to_cancel[0][1], "chaos"):
                    record("cancelled", to_cancel[0][1])
                to_cancel.popleft()
            for run in ledger.history.records(list(to_retry)):
                if run["state"] == "failed":
                    (ROOT / "mended" / run["id"]).touch()
                    ledger.runs.retry(run["id"])
                elif run["state"] == "succeeded":
                    to_retry.remove(run["id"])
        time.sleep(0.1)


def start_runs(numbers, kinds):
    for n in numbers:
        while n % 20 < CALLERS and insist(ledger.history.counts)["open"] > BACKLOG:
            time.sleep(0.1)
        run = f"{kinds[n]}-{n}"
        insist(flows[kinds[n]].apply_async, [n // 100 % ACCOUNTS], task_id=run)
        record("accepted", run, kinds[n])
        if kinds[n] == "cancelled":
            to_cancel.append((time.monotonic() + n % 7 / 10, run))
        elif kinds[n] == "retried":
            to_retry.add(run)
        if n % CALLERS == 0:
            os.truncate(ROOT / "progress", n)  # its size tells the faults how far the load has come


def main(seed, runs, seconds):
    rng, began = random.Random(seed), time.monotonic()
    kinds = rng.choices(list(MIX), list(MIX.values()), k=runs)

    def paced(wanted, first=0, stride=1):
        for n in range(first, runs, stride):
            if kinds[n] in wanted:
                time.sleep(max(0, began + seconds * n / runs - time.monotonic()))
                yield n

    for person in (answer, step_in):
        threading.Thread(target=person, daemon=True).start()
    with ThreadPoolExecutor(CALLERS + 2) as pool:
        senders = [
            pool.submit(post_events, paced(["event"])),
            pool.submit(send_messages, paced(["message"])),
            *(pool.submit(start_runs, paced(flows, n, CALLERS), kinds) for n in range(CALLERS)),
        ]
    for sender in senders:
        sender.result()
    while to_cancel or to_retry:
        time.sleep(0.1)
    (ROOT / "called").touch()
    while not (ROOT / "vigil").exists():
        time.sleep(0.05)
    insist(flows["vigil"].apply_async, task_id="vigil")
    threading.Event().wait()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
