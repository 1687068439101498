"""The options of a job whose work is a prompt."""

import re
from datetime import datetime
from typing import Literal

from pydantic import PositiveInt

from duly.policies.base import Policy

PROMPT_ARGUMENT = "duly_prompt"  # carries them to a step; named so as to meet none of the user's
TOOLS = ("read", "write", "edit", "exec", "fetch")
READING_TOOLS = ("read", "fetch")


class PromptOptions(Policy):
    prompt: str | None = None
    prompt_file: str | None = None
    model: str | None = None
    fallbacks: list[str] | None = None  # None: the tier's
    tools: list[str] | Literal["all"] = []
    returns: str | None = None  # "module:Type"
    runner: Literal["duly", "claude", "openclaw"] = "duly"
    agent: str | None = None  # which of OpenClaw's agents
    thinking: str | None = None
    max_tokens: PositiveInt | None = None  # of one reply
    max_turns: PositiveInt | None = None

    @property
    def tool_names(self) -> list[str]:
        return list(TOOLS if self.tools == "all" else dict.fromkeys(self.tools))


def with_slot(text: str, slot: datetime) -> str:
    """Expand {slot:FORMAT}, and leave every other brace as it is."""
    return re.sub(r"\{slot:([^{}]+)\}", lambda found: slot.strftime(found[1]), text)
