"""Temporal's Python SDK against `temporal server start-dev` with a database file."""
# requires: temporalio==1.38.0
# Its types are not in the project's environment.
# mypy: disable-error-code="import-not-found, untyped-decorator, no-any-return"

import asyncio
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

from temporalio import __version__, activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

import rig
import steps

VERSION = __version__
LOCAL = rig.option("activities", "regular", "local") == "local"
SYNC = rig.option("sync", "FULL", "NORMAL")
TIMEOUT = timedelta(seconds=rig.option("timeout", 10))  # per step; Temporal has no default
POLL_RPS = rig.option("poll_rps", 1000)  # the server's default of 20 adds 50 ms to every hop
PORT, HTTP_PORT, METRICS_PORT = rig.port("grpc"), rig.port("http"), rig.port("metrics")
BODIES = (steps.fetch, steps.analyze, steps.recommend, steps.item, steps.join)
runner = asyncio.Runner()
client: Client


async def step(name: str, argument: object) -> Any:
    execute = workflow.execute_local_activity if LOCAL else workflow.execute_activity
    return await execute(name, argument, start_to_close_timeout=TIMEOUT)


@workflow.defn
class Chain:
    @workflow.run
    async def run(self, doc: steps.Doc) -> Any:
        return await step("recommend", await step("analyze", await step("fetch", doc)))


@workflow.defn
class Fanout:
    @workflow.run
    async def run(self, n: int) -> Any:
        return await step("join", await asyncio.gather(*(step("item", i) for i in range(n))))


def serve() -> str:
    server = rig.program("temporal", "temporalio-cli", "put Temporal's CLI on PATH")
    flags = f"""--headless --ip {rig.HOST} --port {PORT} --http-port {HTTP_PORT}
        --metrics-port {METRICS_PORT} --db-filename temporal.db --log-level error
        --sqlite-pragma journal_mode=WAL --sqlite-pragma synchronous={SYNC}
        --dynamic-config-value frontend.enableServerVersionCheck=false
        --dynamic-config-value history.transferProcessorMaxPollRPS={POLL_RPS}
        --dynamic-config-value limit.numPendingActivities.error=20000"""
    rig.spawn("temporal", server, "server", "start-dev", *flags.split())
    rig.wait(lambda: "Metrics:" in (rig.DIR / "temporal.log").read_text())
    return f"dev server, SQLite WAL, synchronous={SYNC}"


def work() -> None:
    async def forever() -> None:
        async with Worker(
            client,
            task_queue="runs",
            workflows=[Chain, Fanout],
            activities=[activity.defn(body) for body in BODIES],
            activity_executor=ThreadPoolExecutor(100),
            workflow_runner=UnsandboxedWorkflowRunner(),
        ):
            rig.worker_ready()
            await asyncio.Future()

    connect()
    runner.run(forever())


def connect() -> None:
    global client
    client = runner.run(Client.connect(f"{rig.HOST}:{PORT}"))


def start(name: str, argument: object) -> rig.Result:
    call = client.start_workflow(name, argument, id=uuid.uuid4().hex, task_queue="runs")
    handle = runner.run(call)
    return lambda: runner.run(handle.result())


def chain(doc: steps.Doc) -> rig.Result:
    return start("Chain", doc)


def fanout(n: int) -> rig.Result:
    return start("Fanout", n)
