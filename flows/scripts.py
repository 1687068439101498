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
    """The file has a topic a line. The job remembers which of them have a script."""
    path, state = Path(os.environ[setting]).expanduser(), current_run().state
    topics = dict.fromkeys(map(str.strip, path.read_text("utf-8-sig").splitlines()))
    done = topics.keys() & state.get("done", [])
    if not (chosen := [topic for topic in topics if topic and topic not in done][:count]):
        raise Skip(f"every topic in {path.name} has its script")
    state["done"] = sorted({*done, *chosen})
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
