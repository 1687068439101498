"""Describes failed CI builds. beat/builds.toml has the jobs, and policies/hooks.toml the hook."""

from datetime import datetime

from pydantic import BaseModel

from duly import flow, step


class Build(BaseModel):
    id: int
    branch: str
    status: str
    finished_at: datetime
    failed_steps: list[str] = []
    url: str | None = None


class Notice(BaseModel):
    """The contract. Whatever else the CI server sends goes no further."""

    build: Build


@step
def describe(notices: list[Notice]) -> str:
    builds = sorted((notice.build for notice in notices), key=lambda build: build.id)
    return "\n".join(map(_line, builds))


def _line(build: Build) -> str:
    where = f" in {', '.join(build.failed_steps)}" if build.failed_steps else ""
    return " ".join(f"Build {build.id} on {build.branch} failed{where}. {build.url or ''}".split())


describe_builds = flow("describe-builds", describe.s())
