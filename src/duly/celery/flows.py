"""`flow()`: a named canvas, which is itself a Celery task."""

import sys
from typing import Any, Literal, Unpack

from celery.canvas import Signature
from celery.result import AsyncResult

from duly.celery import registry
from duly.celery.canvas import compile_canvas
from duly.celery.steps import AdmissionOptions, Seconds
from duly.celery.tasks import DurableTask, Origin
from duly.errors import DefinitionError, suggest
from duly.policies.budgets import Budget
from duly.policies.gates import Admission
from duly.policies.jobs import JobPolicy, check_name


class FlowOptions(AdmissionOptions, total=False):
    rerun: bool
    budget: dict[str, float]
    cron: str
    every: Seconds
    tz: str
    input: Any
    overlap: Literal["skip", "queue", "replace", "allow"]
    max_late: Seconds
    on_failure: str
    exact: bool
    report: bool | str
    catch_up: Literal["latest", "all", "none"]


class Flow(DurableTask):
    job: JobPolicy | None
    budget: Budget

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Start a run, as calling a Celery chain does."""
        return self.run(*args, **kwargs) if self._is_a_message() else self.apply_async(args, kwargs)

    def delay(self, /, *args: Any, **kwargs: Any) -> "AsyncResult[Any]":
        """Start a run. The arguments go to the first steps."""
        return self.apply_async(args, kwargs)


def flow(name: str, canvas: Signature[Any], **options: Unpack[FlowOptions]) -> Flow:
    """Make a canvas durable under a name. With `cron` or `every` it is also a job."""
    where = f"Flow {check_name(name)!r}"
    given: dict[str, Any] = dict(options)
    for option in given.keys() - (known := FlowOptions.__optional_keys__):
        raise DefinitionError(f"{where}: unknown option {option!r}.{suggest(option, known)}")
    if given.pop("rerun", False) and isinstance(canvas, Signature):
        canvas = canvas.clone().set(rerun=True)  # type: ignore[call-arg]
    policy = Admission.parse({k: given.pop(k) for k in Admission.model_fields if k in given}, where)
    budget = Budget.parse(given.pop("budget", {}), f"{where}, its budget")
    if given and not given.keys() & {"cron", "every"}:
        raise DefinitionError(
            f"{where}: {', '.join(given)} is for a schedule. Add `cron` or `every`."
        )
    frame = sys._getframe(1)
    members = {
        "name": name,
        "chain": compile_canvas(canvas, name),
        "run_policy": policy,
        "budget": budget,
        "job": JobPolicy.parse({"flow": name, **given}, where) if given else None,
        "origin": Origin.of(frame),
        "__module__": frame.f_globals.get("__name__"),
    }
    task: Flow = type(name, (Flow,), members)()
    registry.add(task)
    return task
