"""The one way to call a plain Celery task: through Celery's own tracer.

So its hooks, signals, log lines and instrumentation are Celery's, in a flow as in a durable app.
"""

from typing import Any

from celery.app import trace

from duly.celery.registry import AnyTask


def trace_task(task: AnyTask, request: dict[str, Any]) -> Any:
    """Run a task under a request, and return the tracer's account of it.

    The tracer acts on the request as in any worker: it stores the result unless `ignore_result`
    is set, and sends the `callbacks`, the `errbacks` and the last signature of `chain`.
    """
    arguments = request["id"], request["args"], request["kwargs"], request
    return trace.trace_task(task, *arguments, app=task.app, hostname=request["hostname"])


def call(task: AnyTask, request: dict[str, Any]) -> Any:
    """Do the same, but return what the task returns, and raise what it raises."""
    if (traced := trace_task(task, request)).info:
        raise traced.info.retval
    return traced.retval
