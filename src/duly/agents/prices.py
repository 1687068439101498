"""What tokens cost: by `[prices]`, by the provider's own word, or by genai-prices' bundled list."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING

from genai_prices import Usage, calc_price

from duly.policies.settings import Settings

if TYPE_CHECKING:
    from pydantic_ai.usage import RequestUsage

# Dollars for a million tokens. OpenRouter bills a model that no list knows, and is told to charge
# no more than this for it, so that there is a worst case to reserve.
CEILING = {"prompt": 15, "completion": 75}


def cost(model: str, usage: RequestUsage | Usage, settings: Settings) -> float | None:
    """Return dollars, or None for a model that has no price."""
    if price := settings.prices.get(model):
        read, written = int(usage.input_tokens or 0), int(usage.output_tokens or 0)
        return (read * price.input + written * price.output) / 1e6
    if not isinstance(usage, Usage) and usage.cost is not None:
        return float(usage.cost)
    if not (listed := _listed(model)):
        return None
    return float(calc_price(usage, listed[1], provider_id=listed[0]).total_price)


def is_priced(model: str, settings: Settings) -> bool:
    """OpenRouter says what each call has cost."""
    return model in settings.prices or model.startswith("openrouter/") or bool(_listed(model))


def at_ceiling(usage: RequestUsage) -> float:
    return (
        usage.input_tokens * CEILING["prompt"] + usage.output_tokens * CEILING["completion"]
    ) / 1e6


@lru_cache(maxsize=1024)
def _listed(model: str) -> tuple[str, str] | None:
    """Find a model in the list. One that OpenRouter spells otherwise has its maker's price."""
    for spelling in (model, model.removeprefix("openrouter/")):
        provider, _, name = spelling.partition("/")
        with suppress(LookupError):
            trial = calc_price(Usage(input_tokens=1), name, provider_id=provider)
            # An entry with no prices in it would pass for a free model.
            if trial.total_price or name.endswith(":free"):
                return provider, name
    return None


def load() -> None:
    """Read the list now, which otherwise the first call would do on the event loop."""
    _listed("openai/gpt-4o")
