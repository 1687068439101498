"""What tokens cost: from `[prices]`, the provider's own figure, or genai-prices' bundled list."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING

from genai_prices import Usage, calc_price

from duly.ai.settings import AiSettings

if TYPE_CHECKING:
    from pydantic_ai.usage import RequestUsage

# Dollars for a million tokens. For a model with no listed price, OpenRouter is sent this as its
# `max_price`, so that there is a worst case to reserve.
CEILING = {"prompt": 15, "completion": 75}


def cost(model: str, usage: RequestUsage | Usage, settings: AiSettings) -> float | None:
    """Return dollars, or None for a model that has no price."""
    if price := settings.prices.get(model):
        read, written = int(usage.input_tokens or 0), int(usage.output_tokens or 0)
        return (read * price.input + written * price.output) / 1e6
    if not isinstance(usage, Usage) and usage.cost is not None:
        return float(usage.cost)
    if not (listed := _listed(model)):
        return None
    return float(calc_price(usage, listed[1], provider_id=listed[0]).total_price)


def of_tokens(model: str, tokens_in: int, tokens_out: int, settings: AiSettings) -> float | None:
    return cost(model, Usage(input_tokens=tokens_in, output_tokens=tokens_out), settings)


def is_priced(model: str, settings: AiSettings) -> bool:
    """Any model on OpenRouter is, since each reply says what it cost."""
    return model in settings.prices or model.startswith("openrouter/") or bool(_listed(model))


def at_ceiling(tokens_in: int, tokens_out: int) -> float:
    return (tokens_in * CEILING["prompt"] + tokens_out * CEILING["completion"]) / 1e6


@lru_cache(maxsize=1024)
def _listed(model: str) -> tuple[str, str] | None:
    """Find a model in the list. If it is not there under OpenRouter, use its maker's price."""
    for spelling in (model, model.removeprefix("openrouter/")):
        provider, _, name = spelling.partition("/")
        with suppress(LookupError):
            trial = calc_price(Usage(input_tokens=1), name, provider_id=provider)
            # An entry with no prices in it would be taken for a free model.
            if trial.total_price or name.endswith(":free"):
                return provider, name
    return None


def load() -> None:
    """Read the list now, which otherwise the first call would do on the event loop."""
    _listed("openai/gpt-4o")
