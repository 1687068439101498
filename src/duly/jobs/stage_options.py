"""The options of the stages around a job's work: its checks and its report."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    field_validator,
    model_validator,
)

from duly.config.base import ConfigModel
from duly.config.durations import TimeLimit

CHECKS = ("command", "python", "file", "fail_pattern", "unique")
_RESERVED_FOLDERS = ("beat", "flows", "policies", "workers", ".duly", ".git", ".env")


def _not_blank(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise ValueError("it must not be empty, or have NUL characters")
    return text


def _pattern(text: str) -> str:
    try:
        if re.search(text, ""):
            raise ValueError("it matches where there is no text, so every output would fail")
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from None
    return text


def _window(value: object) -> object:
    return "30d" if value is True else None if value is False else value


Text = Annotated[str, AfterValidator(_not_blank)]


class Check(ConfigModel):
    """One table of `verify`. Each of its options but the name is a check."""

    name: Text | None = None
    command: Text | None = None
    """A shell line that gets the output and must exit with 0.

    The output is on stdin, as JSON unless it is text.
    """
    python: Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")] | None = None
    """A `module:function` that gets the output and must return `True`."""
    file: Text | None = None
    """A file that the run must have changed. It must not be empty.

    In a worktree it must also differ from the base.
    """
    fail_pattern: Annotated[str, AfterValidator(_pattern)] | None = None
    """A regular expression that the output must not contain.

    `^` and `$` match at each line.
    """
    unique: Annotated[TimeLimit | None, BeforeValidator(_window)] = None
    """A span in which the output must not repeat. `true` is 30 days.

    Spacing is ignored. Failed and cancelled runs, samples, shadow runs and silent outputs do not
    count.
    """

    @model_validator(mode="before")
    @classmethod
    def _from_line(cls, value: object) -> object:
        return {"command": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _checks_something(self) -> Self:
        if not any(getattr(self, kind) for kind in CHECKS):
            raise ValueError(f"give it one of {', '.join(f'`{kind}`' for kind in CHECKS)}")
        return self


class StageOptions(ConfigModel):
    verify: list[Check] = []
    """Checks that the work must pass.

    Write a shell line, a table, or a list of either. All of them run, where the work did and with
    its environment, and the job's `timeout` limits them together.
    """
    report: StrictBool | str = True
    """A path for the run's report, or `false` for none.

    Failing to write a path of your own fails the run, where the usual one only warns. A path's top
    folder may be a link, but no link below it may lead out of it. Values other than text are
    written as JSON, and secrets as their names.
    """
    host_wait: TimeLimit = 600
    """How long a run waits for the host that holds its files. Then it fails."""

    @field_validator("verify", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return value if isinstance(value, list) else [value]

    @field_validator("report", mode="before")
    @classmethod
    def _safe_path(cls, value: object) -> object:
        if isinstance(value, bool):
            return value
        if not isinstance(value, str) or value.lower() in ("true", "false"):
            raise ValueError("write a file's path, or true or false without quotes")
        parts = PurePosixPath(_not_blank(value)).parts
        if value.endswith("/") or not parts or ".." in parts or "\\" in value:
            raise ValueError(
                'write a file\'s path with / and no "..", such as "notes/{slot:%F}.md"'
            )
        if parts[0].lower() in _RESERVED_FOLDERS:
            raise ValueError(f"a report cannot go in {parts[0]}, which duly or git reads")
        if re.search(r"[{}]", re.sub(r"\{slot:[^{}]+\}", "", value)):
            raise ValueError("only {slot:FORMAT} is expanded in it, as in {slot:%Y-%m-%d}")
        return value
