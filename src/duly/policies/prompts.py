"""The options of a job whose work is a prompt."""

from typing import Literal

from duly.policies.base import Policy


class PromptOptions(Policy):
    prompt: str | None = None
    prompt_file: str | None = None
    model: str | None = None
    fallbacks: list[str] = []
    tools: list[str] | Literal["all"] = []
    runner: Literal["duly", "claude", "openclaw"] = "duly"
    agent: str | None = None  # which of OpenClaw's agents
    thinking: str | None = None
