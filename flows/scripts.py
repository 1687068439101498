"""Video scripts for a list of topics, written four at a time so that no reply grows long."""

from pydantic import BaseModel

from duly import ask, current_run, each, flow, step


class Script(BaseModel):
    title: str
    script: str


@step
def topics(text: str) -> list[str]:
    return text.splitlines()


@step
def bind(scripts: list[Script]) -> str:
    if len(scripts) != (wanted := len(current_run().result(topics))):
        raise ValueError(f"The model wrote {len(scripts)} scripts for {wanted} topics.")
    return "\n\n".join(f"## {x.title}\n\n{x.script}" for x in scripts)


write = ask(prompt_file="flows/prompts/blockbuddies.md", model="bulk", returns=list[Script])
blockbuddies = flow("youtube-scripts-blockbuddies", topics.s() | each(write, batch=4) | bind.s())
