"""Stock Celery canvas on Redis, which is both broker and result backend.

It runs in duly's own environment, and so on the same Celery, kombu and Redis client.
"""

import contextlib
import os
from functools import partial
from importlib import import_module
from typing import Any

import celery
from celery.signals import worker_ready

import orders
import rig
import steps

VERSION = celery.__version__
DURABLE = rig.option("config", "durable", "default") == "durable"
FSYNC = rig.option("fsync", "everysec" if DURABLE else "off", "off", "everysec", "always")
POOL = rig.option("pool", "solo", "prefork", "threads", "default")
ADOPT = rig.option("adopt", "no", "yes") == "yes"  # as `adopt(app, durable=True)`
CONCURRENCY = rig.option("concurrency", 1)  # 0 leaves it to the worker
PORT = rig.port("redis")
URL = f"redis://{rig.HOST}:{PORT}"

app = celery.Celery(broker=URL, backend=URL)
if ADOPT:
    import_module("duly").adopt(app, durable=True)
app.conf.update(
    task_acks_late=DURABLE,
    task_reject_on_worker_lost=DURABLE,
    worker_prefetch_multiplier=rig.option("prefetch", 4),
    broker_transport_options={  # kombu's defaults; every `throttle`th 10 s tick redelivers
        "visibility_timeout": rig.option("visibility", 3600),
        "unacked_restore_throttle": rig.option("throttle", 10),
    },
)
fetch, analyze, recommend, item, join = (
    app.task(body) for body in (steps.fetch, steps.analyze, steps.recommend, steps.item, steps.join)
)
add_one, block, burn = app.task(steps.add_one), app.task(steps.block), app.task(steps.burn)
handle = app.task(orders.handle, pydantic=True)


def serve() -> str:
    return f"{rig.redis(PORT, FSYNC)}, {'late' if DURABLE else 'early'} acks"


def work() -> None:
    worker_ready.connect(rig.worker_ready)
    flags = f"-n {os.environ['PEERS_WORKER']}@peers -l WARNING"
    flags += f" -P {POOL}" * (POOL != "default") + f" -c {CONCURRENCY}" * bool(CONCURRENCY)
    app.worker_main(f"worker {flags} --without-mingle --without-gossip --without-heartbeat".split())


def connect() -> None:
    """Celery connects on first use."""


def outcome(result: Any) -> Any:
    """A bare `get()` is quadratic in a chord's size, and hangs if it misses the notification."""
    while True:
        with contextlib.suppress(celery.exceptions.TimeoutError):
            return result.get(timeout=1, follow_parents=False)


def single(doc: steps.Doc) -> rig.Result:
    return partial(outcome, fetch.delay(doc))


def blocking(seconds: float) -> rig.Result:
    return partial(outcome, block.delay(seconds))


def burning(seconds: float) -> rig.Result:
    return partial(outcome, burn.delay(seconds))


def order(given: orders.Order) -> rig.Result:
    first = handle.s(given.model_dump(mode="json"))
    return partial(outcome, celery.chain(first, handle.s(), handle.s()).delay())


def long() -> rig.Result:
    return partial(outcome, celery.chain([add_one.s() for _ in range(steps.LONG)]).delay(0))


def chain(doc: steps.Doc) -> rig.Result:
    return partial(outcome, celery.chain(fetch.s(doc), analyze.s(), recommend.s()).delay())


def fanout(n: int) -> rig.Result:
    return partial(outcome, celery.chord([item.s(i) for i in range(n)], join.s()).delay())
