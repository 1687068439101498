"""A job as its author writes it: a trigger, the work, and the policies between them."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from duly.errors import DefinitionError
from duly.policies.base import Policy
from duly.policies.budgets import Budget
from duly.policies.channels import DeliveryOptions
from duly.policies.durations import Duration, TimeLimit
from duly.policies.estimates import Estimate
from duly.policies.gates import Name, Template
from duly.policies.hooks import EventOptions
from duly.policies.needs import Needs
from duly.policies.prompts import PromptOptions
from duly.policies.schedules import Schedule
from duly.policies.stages import StageOptions

CatchUp = Literal["latest", "all", "none"]
Overlap = Literal["skip", "queue", "replace", "allow"]
_WORK = ("flow", "command", "prompt", "prompt_file")


def check_name(name: object) -> str:
    """A flow's or job's name goes into ids, file names and command lines, so it is kept plain."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise DefinitionError(
            f"{name!r} cannot be a name. Use up to 100 letters, digits, dots, dashes and underscores."
        )
    return name


def _line(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise ValueError("it must be a shell line, not empty and without NUL characters")
    return text


Line = Annotated[str, AfterValidator(_line)]


def _as_text(value: Any) -> Any:
    return str(value).lower() if isinstance(value, int | float) else value


class FailurePolicy(Policy):
    """What follows when a step of a job has failed, after any retries of its own."""

    tries: PositiveInt = 1
    delay: Duration = 60
    backoff: Annotated[float, Field(ge=1, le=100)] = 2
    then: Literal["next", "alert", "review"] = "next"


FAILURE_POLICIES: dict[str, dict[str, Any]] = {
    "next": {},
    "retry": {"tries": 3, "then": "alert"},
    "review": {"then": "review"},
}


class JobPolicy(Schedule, EventOptions, PromptOptions, StageOptions, DeliveryOptions):
    description: str | None = None
    after: Name | None = None
    paused: bool = False
    needs: Needs = ()  # it stays off until these are set
    exact: bool = False  # never staggered
    imported: dict[str, str] | None = None  # where `duly import` found it

    when: Line | None = None
    hydrate: Line | Annotated[dict[str, str], Field(min_length=1)] | None = None  # or steps, by key
    flow: Name | None = None
    input: Any = None
    command: Line | None = None
    stdin: str | None = None
    shell: Line = "/bin/sh"
    user: Line | None = None  # the Unix user that its shell lines must run as
    cwd: str | None = None
    env: dict[
        Annotated[str, Field(pattern=r"^[^=\x00]+$")], Annotated[str, BeforeValidator(_as_text)]
    ] = {}
    inherit_env: bool = True

    timeout: TimeLimit | None = None
    queue: Name | None = None
    lock: Template | None = None
    overlap: Overlap = "skip"
    catch_up: CatchUp = "latest"
    max_late: TimeLimit | None = None
    on_failure: Name = "next"
    budget: Budget | None = None
    estimate: Estimate | None = None
    harmless: bool = False  # its work changes nothing outside, so a sample may run it

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if sum(bool(getattr(self, name)) for name in _WORK) != 1:
            raise ValueError("give it exactly one of `command`, `flow`, `prompt` and `prompt_file`")
        if self.after and self.is_scheduled:
            raise ValueError("it has both `after` and a schedule. Keep one")
        if self.flow and self.cwd and not (self.when or self.hydrate or self.verify):
            raise ValueError("`cwd` is for commands; a flow's steps run in the workspace's root")
        if self.user and not self.command:
            raise ValueError("`user` is for a `command`; other work runs as the worker's user")
        if self.stdin is not None and (not self.command or self.hydrate):
            raise ValueError("`stdin` is for a `command` that has no `hydrate` to feed it")
        self._fit_capsule(cwd=self.cwd, user=self.user, flow=self.flow, runner=self.runner)
        given = sorted(self.model_fields_set & set(PromptOptions.model_fields))
        if given and (self.flow or self.command):
            raise ValueError(f"`{given[0]}` is for a job with a prompt")
        return self

    def in_words(self) -> str:
        if self.on:
            return f"On each event of the hook {self.on}"
        return f"After {self.after} succeeds" if self.after else super().in_words()
