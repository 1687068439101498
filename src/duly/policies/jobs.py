"""A job as its author writes it: a schedule, the work, and the policies between them."""

import re
from typing import Any, Literal, Self

from pydantic import model_validator

from duly.errors import DefinitionError
from duly.policies.durations import TimeLimit
from duly.policies.gates import Name, Template
from duly.policies.schedules import Schedule

CatchUp = Literal["latest", "all", "none"]
Overlap = Literal["skip", "queue", "allow"]


def check_name(name: object) -> str:
    """A flow's or job's name goes into ids, file names and command lines, so it is kept plain."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise DefinitionError(
            f"{name!r} cannot be a name. Use up to 100 letters, digits, dots, dashes and underscores."
        )
    return name


class JobPolicy(Schedule):
    flow: Name | None = None
    input: Any = None
    command: str | None = None
    cwd: str | None = None
    timeout: TimeLimit | None = None
    queue: Name | None = None
    lock: Template | None = None
    overlap: Overlap = "skip"
    catch_up: CatchUp = "latest"

    @model_validator(mode="after")
    def _one_kind_of_work(self) -> Self:
        if bool(self.flow) == bool(self.command and self.command.strip()):
            raise ValueError("give it exactly one of `flow` and `command`")
        if self.flow and self.cwd:
            raise ValueError("`cwd` is for commands; a flow's steps run in the workspace's root")
        return self
