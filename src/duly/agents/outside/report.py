"""What duly tells an outside agent, and what it hears back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from duly.agents.prompts import Prompt
from duly.ledger.spend import Use


@dataclass
class Order:
    prompt: Prompt
    workspace: Path
    model: str | None
    message: Path  # a file that holds it; it is on standard input too
    session: str  # new for each attempt
    usd: float | None  # the most that it may spend, for an agent that can be told so
    schema: dict[str, Any] | None


@dataclass
class Report:
    output: Any = None
    uses: list[Use] = field(default_factory=list)
    error: str | None = None
    status: int | None = None  # of the provider's answer, if that is what failed
    capped: bool = False  # it stopped at the spending cap that it was given
