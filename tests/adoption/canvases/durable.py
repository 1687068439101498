"""Runs canvases as flows, once made of plain tasks and once of steps."""

import os

from celery import Celery, shared_task

from adoption.canvases import work
from adoption.canvases.shapes import build
from duly import adopt, flow, step

app = adopt(Celery(broker=os.environ["DULY_REDIS_URL"]))
kinds = {"tasks": work.define(shared_task, "tasks"), "steps": work.define(step, "steps")}


def start(tasks, source, args, kwargs):
    return flow("canvas", build(source, tasks)).apply_async(args, kwargs)


def run(calls):
    found = {}
    for kind, tasks in kinds.items():
        sent = [work.outcome(lambda t=tasks, c=call: start(t, *c)) for call in calls]
        found[kind] = [
            work.outcome(lambda r=each["value"]: r.get(60)) if "value" in each else each
            for each in sent
        ]
    return found


if __name__ == "__main__":
    work.serve(run)
