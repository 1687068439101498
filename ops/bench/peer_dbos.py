"""DBOS Transact on Postgres or SQLite. Runs reach the workers through a DBOS queue."""
# requires: dbos==3.9.0 pydantic
# Its types are not in the project's environment.
# mypy: disable-error-code="import-not-found, untyped-decorator, no-any-return"

import asyncio
import os
import signal
import sqlite3
from importlib.metadata import version
from typing import Any

from dbos import DBOS, DBOSClient

import orders
import rig
import steps

VERSION = version("dbos")
POSTGRES = rig.option("store", "postgres", "sqlite") == "postgres"
SYNC = rig.option("sync", "on", "off")  # Postgres only
POLL = rig.option("poll", 0.05)  # for the queue and for results; DBOS defaults to 1 s
CONCURRENCY = rig.option("concurrency", 32) or None  # per worker; 0 is unlimited
FANOUT = rig.option("fanout", "queue", "steps")  # "steps" keeps all the items in one process
PORT, FILE = rig.port("postgres"), rig.DIR / "dbos.sqlite"
URL = f"postgresql://postgres@{rig.HOST}:{PORT}/postgres" if POSTGRES else f"sqlite:///{FILE}"
client: DBOSClient

fetch, analyze, recommend = (DBOS.step()(f) for f in (steps.fetch, steps.analyze, steps.recommend))
join, add_one = DBOS.step()(steps.join), DBOS.step()(steps.add_one)
handle = DBOS.step()(orders.handle)
block, burn = DBOS.workflow(name="block")(steps.block), DBOS.workflow(name="burn")(steps.burn)
item = DBOS.workflow()(steps.item)  # its output is checkpointed; an inner step would double that


@DBOS.workflow(name="chain")
def chain_workflow(doc: steps.Doc) -> steps.Doc:
    return recommend(analyze(fetch(doc)))


@DBOS.workflow(name="order")
def order_workflow(given: orders.Order) -> orders.Order:
    return handle(handle(handle(given)))


@DBOS.workflow(name="loop")
def loop_workflow(given: tuple[int, float]) -> int:
    count, (calls, wait) = 0, given
    while count < calls:
        count = add_one(count)
        if wait:
            DBOS.sleep(wait)
    return count


@DBOS.workflow(name="queue")
def fanout_by_queue(n: int) -> steps.Doc:
    handles = [DBOS.enqueue_workflow("runs", item, index) for index in range(n)]
    return join([handle.get_result(polling_interval_sec=POLL) for handle in handles])


@DBOS.step()
async def item_step(index: int) -> steps.Doc:
    return steps.item(index)


@DBOS.workflow(name="steps")
async def fanout_by_steps(n: int) -> steps.Doc:
    items = await asyncio.gather(*map(item_step, range(n)))
    return await DBOS.run_step_async(None, steps.join, items)


def serve() -> str:
    if POSTGRES:
        return rig.postgres(PORT, SYNC)
    sqlite3.connect(FILE).execute("PRAGMA journal_mode=WAL").connection.close()
    return "SQLite WAL, synchronous=FULL"


def work() -> None:
    name = os.environ["PEERS_WORKER"]
    DBOS(config={"name": "peers", "system_database_url": URL, "executor_id": name})
    DBOS.launch()
    DBOS.register_queue("runs", polling_interval_sec=POLL, worker_concurrency=CONCURRENCY)
    rig.worker_ready()
    signal.pause()


def connect() -> None:
    global client
    client = DBOSClient(system_database_url=URL)


def enqueue(workflow: str, argument: object) -> rig.Result:
    handle: Any = client.enqueue({"queue_name": "runs", "workflow_name": workflow}, argument)
    return lambda: handle.get_result(polling_interval_sec=POLL)


def chain(doc: steps.Doc) -> rig.Result:
    return enqueue("chain", doc)


def loop(calls: int, wait: float) -> rig.Result:
    return enqueue("loop", (calls, wait))


def fanout(n: int) -> rig.Result:
    return enqueue(FANOUT, n)


def order(given: orders.Order) -> rig.Result:
    return enqueue("order", given)


def blocking(seconds: float) -> rig.Result:
    return enqueue("block", seconds)


def burning(seconds: float) -> rig.Result:
    return enqueue("burn", seconds)
