"""What the module for each outside agent must provide, and the types that it works with."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from duly.ai.prompts import Prompt
from duly.ledger.spend import Use

Json = dict[str, Any]


@dataclass
class AgentRequest:
    prompt: Prompt
    workspace: Path
    model: str | None
    instructions: str
    data: str  # the rest of the message, if any, which may be a stranger's
    scratch: Path  # a folder that lasts as long as the agent runs
    seconds: float  # that the attempt has left
    session: str  # new for each attempt
    max_usd: float | None
    schema: dict[str, object] | None  # the JSON Schema of `returns`


@dataclass
class Invocation:
    arguments: list[str]
    stdin: str = ""
    inherit_secrets: bool = True
    variables: dict[str, str] = field(default_factory=dict, repr=False)  # to add to its environment


@dataclass
class AgentResult:
    output: Any = None
    uses: list[Use] = field(default_factory=list)
    error: str | None = None
    status: int | None = None  # the provider's HTTP status, if a request to it failed
    capped: bool = False  # it stopped at the spending cap that it was given


class Runner(Protocol):
    HAS_CAP: bool  # whether it can be given `max_usd`
    INSTALL: str  # the command that installs it

    def invocation(self, request: AgentRequest) -> Invocation: ...

    def is_result(self, value: Json) -> bool:
        """Whether a JSON object in its output is its result."""

    def parse(self, reply: Json, model: str) -> AgentResult: ...
