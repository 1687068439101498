"""Prefect 3 with a local server: background tasks, or deployments (a process per run)."""
# requires: prefect==3.10.0
# Its types are not in the project's environment.
# mypy: disable-error-code="import-not-found, untyped-decorator, no-any-return"

import os
import sys
import time
from typing import Any

import rig
import steps

DEPLOYED = rig.option("mode", "tasks", "deployments") == "deployments"
POSTGRES = rig.option("store", "postgres", "sqlite") == "postgres"
LIMIT = rig.option("concurrency", 4)
PORT, DB_PORT = rig.port("api"), rig.port("postgres")
os.environ.update(  # Prefect reads its settings when it is imported
    PREFECT_HOME=str(rig.DIR),
    PREFECT_API_URL=f"http://{rig.HOST}:{PORT}/api",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS="false",
    PREFECT_SERVER_UI_ENABLED="false",
    PREFECT_RESULTS_PERSIST_BY_DEFAULT="true",
    PREFECT_LOGGING_LEVEL="WARNING",
    PREFECT_LOGGING_TO_API_ENABLED="false",
)

import prefect  # noqa: E402
from prefect import deployments, task_worker  # noqa: E402

VERSION = prefect.__version__
fetch, analyze, recommend, item, join = (
    prefect.task(f) for f in (steps.fetch, steps.analyze, steps.recommend, steps.item, steps.join)
)
client: Any


@prefect.flow(name="job")
def job(doc: steps.Doc) -> Any:
    return join(item.map(range(doc["n"]))) if "n" in doc else recommend(analyze(fetch(doc)))


@prefect.task
def background(doc: steps.Doc) -> Any:
    return job(doc) if "n" in doc else job.fn(doc)  # only `map` needs a flow around it


def serve() -> str:
    durability = rig.postgres(DB_PORT, "on") if POSTGRES else "SQLite WAL, synchronous=NORMAL"
    if POSTGRES:
        url = f"postgresql+asyncpg://postgres@{rig.HOST}:{DB_PORT}/postgres"
        os.environ["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = url
    flags = ["--host", rig.HOST, "--port", PORT]
    rig.spawn("prefect", sys.executable, "-m", "prefect", "server", "start", *flags)
    rig.wait(lambda: rig.listening(PORT))
    return f"{durability}; step results in files, not synced"


def work() -> None:
    if DEPLOYED:
        deployment: Any = job.to_deployment("job")
        deployment.apply()
        rig.worker_ready()
        prefect.serve(deployment, limit=LIMIT, query_seconds=0.2)
    else:
        rig.worker_ready()
        task_worker.serve(background, limit=LIMIT)


def connect() -> None:
    global client
    client = prefect.get_client(sync_client=True)


def chain(doc: steps.Doc) -> rig.Result:
    if not DEPLOYED:
        return background.delay(doc).result
    run: Any = deployments.run_deployment("job/job", parameters={"doc": doc}, timeout=0)

    def result() -> Any:
        while not (state := client.read_flow_run(run.id).state).is_final():
            time.sleep(0.1)
        return state.result()

    return result


def fanout(n: int) -> rig.Result:
    return chain({"n": n})
