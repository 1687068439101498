"""Video scripts for the next topics of a list, written four at a time so that no reply grows long."""

import os
from pathlib import Path

from pydantic import BaseModel

from duly import Flow, Skip, ask, current_run, each, flow, step


class Script(BaseModel):
    title: str
    script: str


@step
def next_topics(setting: str, count: int) -> list[str]:
    """The file has a topic a line. Add new ones at its end: the job remembers how far it has come."""
    path, state = Path(os.environ[setting]).expanduser(), current_run().state
    topics = [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    used = state.get("used", 0)
    if not (chosen := topics[used : used + count]):
        raise Skip(f"every topic in {path.name} has its script")
    state["used"] = used + len(chosen)
    return chosen


@step
def bind(scripts: list[Script]) -> str:
    if len(scripts) != (wanted := len(current_run().result(next_topics))):
        raise ValueError(f"The model wrote {len(scripts)} scripts for {wanted} topics.")
    return "\n\n".join(f"## {x.title}\n\n{x.script}" for x in scripts)


def channel(name: str, count: int) -> Flow:
    write = ask(prompt_file=f"flows/prompts/{name}.md", model="bulk", returns=list[Script])
    work = next_topics.si(f"{name.upper()}_TOPICS", count) | each(write, batch=4) | bind.s()
    return flow(f"youtube-scripts-{name}", work, lock="youtube-scripts")


blockbuddies = channel("blockbuddies", 12)
stellartruths = channel("stellartruths", 2)
