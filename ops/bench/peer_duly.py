"""duly as a user meets it: the public API, a workspace, and `celery worker` with no tuning."""

import os
import sys
from importlib.metadata import version

import celery
from celery.signals import worker_ready

import orders
import rig
import steps
from duly import App, each, flow, perform, sleep, step

VERSION = version("duly")
FSYNC = rig.option("fsync", "everysec", "always")
CONCURRENCY = rig.option("concurrency", 0)  # 0 leaves it to the worker
FORM = rig.option("form", "canvas", "function")  # of the three-step flow
FANOUT = rig.option("fanout", "chord", "each")
PORT = rig.port("redis")
WORKSPACE = {
    "workers/__init__.py": "from duly import App\n\napp = App(__file__)\n",
    "flows/__init__.py": f"import {__name__}\n",
}
os.environ["DULY_REDIS_URL"] = f"redis://{rig.HOST}:{PORT}"

fetch, analyze, recommend = step(steps.fetch), step(steps.analyze), step(steps.recommend)
item, join, add_one = step(steps.item), step(steps.join), step(steps.add_one)
chain_flow = flow("chain", fetch.s() | analyze.s() | recommend.s())
long_flow = flow("long", celery.chain([add_one.s() for _ in range(steps.LONG)]))
fanout_flow = flow("fanout", each(item.s()) | join.s())
handle, burn = step(orders.handle), step(steps.burn)
block = step(steps.block, threads=True, concurrency=rig.option("at_once", 200))
order_flow = flow("order", handle.s() | handle.s() | handle.s())
worker_ready.connect(rig.worker_ready)


@step
def spread(n: int) -> celery.canvas.Signature:
    return celery.chord([item.s(index) for index in range(n)], join.s())


@flow("function")
def function_flow(doc: steps.Doc) -> steps.Doc:
    return recommend(analyze(fetch(doc)))


three_steps = function_flow if FORM == "function" else chain_flow


@flow("loop")
def loop_flow(calls: int, wait: float) -> int:
    count = 0
    while count < calls:
        count = add_one(count)
        if wait:
            perform(sleep(wait))
    return count


def serve() -> str:
    for name, text in WORKSPACE.items():
        (rig.DIR / name).parent.mkdir()
        (rig.DIR / name).write_text(text)
    return rig.redis(PORT, FSYNC)


def work() -> None:
    flags = f"-n {os.environ['PEERS_WORKER']}@peers --without-mingle --without-gossip"
    flags += f" -c {CONCURRENCY}" if CONCURRENCY else ""
    os.execv(sys.executable, [sys.executable, *f"-m celery -A workers worker {flags}".split()])


def connect() -> None:
    App(rig.DIR)


def single(doc: steps.Doc) -> rig.Result:
    return fetch.delay(doc).get


def long() -> rig.Result:
    return long_flow.delay(0).get


def chain(doc: steps.Doc) -> rig.Result:
    return three_steps.delay(doc).get


def loop(calls: int, wait: float) -> rig.Result:
    return loop_flow.delay(calls, wait).get


def fanout(n: int) -> rig.Result:
    return (spread.delay(n) if FANOUT == "chord" else fanout_flow.delay(list(range(n)))).get


def chains(docs: list[steps.Doc]) -> list[rig.Result]:
    return [result.get for result in three_steps.delay_many({"doc": doc} for doc in docs)]


def order(given: orders.Order) -> rig.Result:
    return order_flow.delay(given).get


def blocking(seconds: float) -> rig.Result:
    return block.delay(seconds).get


def burning(seconds: float) -> rig.Result:
    return burn.delay(seconds).get
