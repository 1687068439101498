"""What a run asked of models and tools, and what each call cost."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pydantic_core import from_json, to_json

from duly.ledger import Ledger, Record
from duly.ledger.previews import Previews
from duly.operations.history.views import moment

_TURNS = 60


@dataclass
class Paid:
    address: str
    attempt: int
    at: datetime | None
    model: str
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    unsettled: bool  # it stands at its worst case


@dataclass
class ToolCall:
    name: str
    arguments: str
    result: str | None = None  # kept with the run only for a tool that changes nothing


@dataclass
class Turn:
    model: str
    text: str
    tools: list[ToolCall]
    paid: Paid | None


def paid(ledger: Ledger, run: Record) -> tuple[list[Paid], bool]:
    """Return a run's own paid calls, oldest first, and whether those are all of them."""
    charges, whole = ledger.spend.some_charges(run["id"]) if "spend" in run else ([], True)
    found = [
        Paid(
            x.address,
            x.attempt,
            moment(x.at * 1000),
            use.model,
            use.input,
            use.output,
            use.usd,
            x.unsettled,
        )
        for x in charges
        for use in x.uses
    ]
    return found, whole


def conversation(ledger: Ledger, run: str, address: str, unclaimed: list[Paid]) -> list[Turn]:
    """Return what the model of one step has answered, turn by turn, from the agent's checkpoints.

    Each turn takes its own call out of `unclaimed`, which leaves those that brought no answer.
    """
    era = ledger.history.fields(run, "step", [address]).get(address, {}).get("era", 0)
    previews, turns = Previews(ledger.link, ledger.archive), list[Turn]()

    def kept(names: list[str]) -> list[Any]:
        values = ledger.browser.checkpoints(run, address, era, names)
        return [previews.read(run, value).value for value in values]

    for number, text in enumerate(kept([f"model {n}" for n in range(1, _TURNS + 1)]), 1):
        try:
            answer = from_json(text)
            parts, model = answer["response"]["parts"], answer["model"]
            usage = answer["response"]["usage"]
        except (ValueError, TypeError, LookupError):  # none, cut short, or a user's own checkpoint
            break
        said = [part["content"] for part in parts if part["part_kind"] == "text"]
        asked = [part for part in parts if part["part_kind"] == "tool-call"]
        results = kept([f"tool {number}.{place}" for place in range(len(asked))])
        tools = [
            ToolCall(
                x["tool_name"],
                x["args"] if isinstance(x["args"], str) else to_json(x["args"]).decode(),
                result,
            )
            for x, result in zip(asked, results, strict=True)
        ]
        size = (model, usage["input_tokens"], usage["output_tokens"])
        own = next(
            (x for x in unclaimed if (x.model, x.input_tokens, x.output_tokens) == size), None
        )
        if own:
            unclaimed.remove(own)
        turns.append(Turn(model, "\n\n".join(said), tools, own))
    return turns
