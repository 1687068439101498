"""Who is calling an operation, and the one way in which it finds what they may see."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ParamSpec, TypeVar

import anyio

from duly.api.starts import Starts
from duly.api.tokens import Grant
from duly.celery.flows import flow_names
from duly.errors import NotFound, suggest
from duly.jobs.current import job_registry
from duly.jobs.overview import unreadable
from duly.ledger import Ledger, RunRecord
from duly.operations import runs
from duly.operations.deployment import Deployment

P = ParamSpec("P")
T = TypeVar("T")
_THREADS = 8


class Service:
    """What all callers of one process share."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.starts = Starts(deployment)

    @cached_property
    def threads(self) -> anyio.CapacityLimiter:
        """Its own, so that its callers cannot use up those of the dashboard."""
        return anyio.CapacityLimiter(_THREADS)


@dataclass(frozen=True, slots=True)
class Caller:
    service: Service
    grant: Grant
    is_agent: bool = False

    @property
    def deployment(self) -> Deployment:
        return self.service.deployment

    @property
    def ledger(self) -> Ledger:
        return self.service.deployment.ledger

    async def in_thread(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await anyio.to_thread.run_sync(
            lambda: work(*args, **kwargs), limiter=self.service.threads
        )

    def names(self) -> set[str]:
        """Return the jobs and flows that it may see. This loads the user's code."""
        names = {*job_registry(self.deployment).jobs, *flow_names(), *unreadable(self.deployment)}
        return names.intersection(self.grant.flows or names)

    def check_defined(self, name: str) -> str:
        if name not in (names := self.names()):
            job_registry(self.deployment).find(self.check_name(name))  # raises a faulty job's fault
            raise NotFound(f"No job or flow is named {name!r}.{suggest(name, names)}", field="name")
        return name

    def check_name(self, name: str) -> str:
        if not self.grant.sees(name):
            raise self.unknown(name)
        return name

    def unknown(self, name: str) -> NotFound:
        """For a caller that is held to some flows. It is the same whether or not another exists."""
        flows = ", ".join(self.grant.flows)
        return NotFound(f"No job or flow is named {name!r}. This token has: {flows}.", field="name")

    def find_run(self, text: str) -> RunRecord:
        """Return the run with this id, or the latest of this name. The start of an id will not do."""
        history = self.ledger.history
        if (found := history.records([text])) and self.grant.sees(found[0]["name"]):
            return found[0]
        if self.grant.sees(text) and (latest := history.latest([text]).get(text)):
            return latest if found else runs.find(self.ledger, text)
        raise NotFound(f"No run has the id or name {text!r}.", field="run")
