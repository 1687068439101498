"""What a run asked of models and tools, and what each call cost."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from typing import Any

from pydantic_core import from_json, to_json

from duly.ledger import Ledger, RunRecord
from duly.ledger.previews import Previews

_MAX_TURNS = 60  # that are shown


@dataclass
class PaidCall:
    address: str
    model: str
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    unsettled: bool  # the real cost is not known, so this is the most that it could be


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
    paid: PaidCall | None


def paid_calls(ledger: Ledger, run: RunRecord) -> tuple[list[PaidCall], bool]:
    """Return a run's own paid calls, oldest first, and whether those are all of them."""
    charges, whole = ledger.spend.some_charges(run["id"]) if "spend" in run else ([], True)
    found = [
        PaidCall(x.address, use.model, use.input, use.output, use.usd, x.unsettled)
        for x in charges
        for use in x.uses
    ]
    return found, whole


def conversation(ledger: Ledger, run: RunRecord, address: str) -> tuple[list[Turn], list[PaidCall]]:
    """Return a step's turns, from the agent's checkpoints, and its paid calls that got no answer."""
    unanswered = [call for call in paid_calls(ledger, run)[0] if call.address == address]
    step = ledger.history.step(run["id"], address)
    generation = step.get("input_generation", 0)
    previews, turns = Previews(ledger.connection, ledger.store), list[Turn]()

    def checkpoints(names: list[str]) -> list[Any]:
        values = ledger.history.checkpoints(run["id"], address, generation, names)
        return [previews.read(run["id"], value).value for value in values]

    def replies(prefix: str) -> Iterator[tuple[str, Any]]:
        names = [f"{prefix}model {number}" for number in range(1, _MAX_TURNS + 1)]
        for number, text in enumerate(takewhile(bool, checkpoints(names)), 1):
            yield f"{prefix}tool {number}", text

    agents = [f"agent {number}" for number in range(1, _MAX_TURNS + 1)]
    prefixes = [
        "",
        *(f"{x} " for x, found in zip(agents, checkpoints(agents), strict=True) if found),
    ]
    for tool_key, text in islice(chain.from_iterable(map(replies, prefixes)), _MAX_TURNS):
        try:
            answer = from_json(text)
            parts, model = answer["response"]["parts"], answer["model"]
            usage = answer["response"]["usage"]
        except (ValueError, TypeError, LookupError):  # cut short, or a user's own checkpoint
            break
        texts = [part["content"] for part in parts if part["part_kind"] == "text"]
        asked = [part for part in parts if part["part_kind"] == "tool-call"]
        results = checkpoints([f"{tool_key}.{index}" for index in range(len(asked))])
        tools = [
            ToolCall(
                x["tool_name"],
                x["args"] if isinstance(x["args"], str) else to_json(x["args"]).decode(),
                result
                if isinstance(result, str | None)
                else to_json(result.get("result")).decode(),
            )
            for x, result in zip(asked, results, strict=True)
        ]
        size = (model, usage["input_tokens"], usage["output_tokens"])
        own = next(
            (x for x in unanswered if (x.model, x.input_tokens, x.output_tokens) == size), None
        )
        if own:
            unanswered.remove(own)
        turns.append(Turn(model, "\n\n".join(texts), tools, own))
    return turns, unanswered
