"""The options of the stages around a job's work: its capsule, its checks and its report."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    field_validator,
    model_validator,
)

from duly.policies.base import Policy
from duly.policies.durations import TimeLimit

CHECKS = ("command", "python", "file", "fail_pattern", "unique")
_NOT_FOR_REPORTS = ("beat", "flows", "policies", "workers", ".duly", ".git", ".env")


def _text(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise ValueError("it must not be empty, or have NUL characters")
    return text


def _git_name(text: str) -> str:
    if not re.fullmatch(r"\w[\w./+@-]*", text) or ".." in text:
        raise ValueError('write a plain name, such as "main" or "origin"')
    return text


def _pattern(text: str) -> str:
    try:
        if re.search(text, ""):
            raise ValueError("it matches where there is no text, so every output would fail")
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from None
    return text


def _switch(value: Any) -> Any:
    """Read `true` as a table of defaults, and `false` as no table."""
    if not isinstance(value, bool | dict | Policy | None):
        raise ValueError("write true, or a table of options")
    return {} if value is True else None if value is False else value


def _window(value: Any) -> Any:
    return "30d" if value is True else None if value is False else value


Text = Annotated[str, AfterValidator(_text)]
GitName = Annotated[str, AfterValidator(_git_name)]


class Sandbox(Policy):
    network: StrictBool = False
    read: list[Text] = []
    write: list[Text] = []


class CapsulePolicy(Policy):
    repo: Text | None = None  # with none, it is an empty folder
    base: GitName | None = None
    remote: GitName | None = None
    sandbox: Annotated[Sandbox | None, BeforeValidator(_switch)] = None

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if (self.base or self.remote) and not self.repo:
            raise ValueError("`base` and `remote` need a `repo`")
        if self.repo and re.match(r"\w+://|[\w.-]+@[\w.-]+:", self.repo):
            raise ValueError("`repo` is the path of a clone on the worker's host. Clone it first")
        return self


class Check(Policy):
    """One table of `verify`. Each of its options but the name is a check."""

    name: Text | None = None
    command: Text | None = None
    python: Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")] | None = None
    file: Text | None = None
    fail_pattern: Annotated[str, AfterValidator(_pattern)] | None = None
    unique: Annotated[TimeLimit | None, BeforeValidator(_window)] = None

    @model_validator(mode="before")
    @classmethod
    def _from_line(cls, value: Any) -> Any:
        return {"command": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _checks_something(self) -> Self:
        if not any(getattr(self, kind) for kind in CHECKS):
            raise ValueError(f"give it one of {', '.join(f'`{kind}`' for kind in CHECKS)}")
        return self


class StageOptions(Policy):
    capsule: Annotated[CapsulePolicy | None, BeforeValidator(_switch)] = None
    verify: list[Check] = []
    report: StrictBool | str = True
    host_wait: TimeLimit = 600  # for the host that holds a run's files, before the run fails

    @field_validator("verify", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]

    @field_validator("report", mode="before")
    @classmethod
    def _safe_path(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return value
        if not isinstance(value, str) or value.lower() in ("true", "false"):
            raise ValueError("write a file's path, or true or false without quotes")
        parts = PurePosixPath(_text(value)).parts
        if value.endswith("/") or not parts or ".." in parts or "\\" in value:
            raise ValueError(
                'write a file\'s path with / and no "..", such as "notes/{slot:%F}.md"'
            )
        if parts[0].lower() in _NOT_FOR_REPORTS:
            raise ValueError(f"a report cannot go in {parts[0]}, which duly or git reads")
        if re.search(r"[{}]", re.sub(r"\{slot:[^{}]+\}", "", value)):
            raise ValueError("only {slot:FORMAT} is expanded in it, as in {slot:%Y-%m-%d}")
        return value

    def _fit_capsule(self, *, cwd: object, user: object, flow: object, runner: str) -> None:
        if not self.capsule:
            return
        if cwd or user:
            raise ValueError(f"a job in a `capsule` has no `{'cwd' if cwd else 'user'}` of its own")
        if runner == "openclaw":
            raise ValueError("OpenClaw's agents work in their own folders, and not in a `capsule`")
        if (sandbox := self.capsule.sandbox) and flow:
            raise ValueError("a flow's steps run inside the worker, so no `sandbox` can hold them")
        if sandbox and runner != "duly" and not sandbox.network:
            raise ValueError(f"{runner} needs its API. Write sandbox = {{ network = true }}")
