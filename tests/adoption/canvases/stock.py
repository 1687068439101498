"""Runs canvases on stock Celery. Nothing here imports duly."""

import os

from celery import Celery, shared_task, signals
from celery.result import GroupResult

from adoption.canvases import work
from adoption.canvases.shapes import build

app = Celery(broker=os.environ["STOCK_URL"], backend=os.environ["STOCK_URL"])
tasks = work.define(shared_task, "tasks")
started = []
signals.task_prerun.connect(lambda task_id, **_: started.append(task_id), weak=False)


@app.task(name="count")
def count():
    return len(started)


@app.task(name="in_chunks")
def in_chunks(it, n):
    return [[work.echo(*item) for item in it[first : first + n]] for first in range(0, len(it), n)]


# Inside a canvas, Celery's chunks() gives ids where results belong. This is what it stands for.
tasks["embedded"] = lambda chunks: in_chunks.si(list(chunks.kwargs["it"]), chunks.kwargs["n"])


def settle():
    """Return once nothing is left to run. The worker takes one task at a time, in order."""
    before = None
    while (now := count.delay().get(60)) - 1 != before:
        before = now


def read(result):
    """Nothing is left to run, so a result that is not ready now never will be."""
    if isinstance(result, GroupResult):  # its own get() can hang on an empty inner group
        return [read(member) for member in result.results]
    if result.ready():
        return result.get(60)
    while result := result.parent:
        result.maybe_throw()
    raise TimeoutError


def run(calls):
    sent = [
        work.outcome(lambda s=source, a=args, k=kwargs: build(s, tasks).apply_async(a, k))
        for source, args, kwargs in calls
    ]
    settle()
    return [work.outcome(lambda x=x: read(x["value"])) if "value" in x else x for x in sent]


if __name__ == "__main__":
    work.serve(run)
