"""What tokens cost: from `[prices]`, the provider's own figure, or genai-prices' bundled list."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING

from genai_prices import Usage, calc_price

from duly.ai.settings import AiSettings, Price
from duly.ledger.spend import Use

if TYPE_CHECKING:
    from pydantic_ai.usage import RequestUsage

# Dollars for a million tokens. For a model with no listed price, OpenRouter is sent this as its
# `max_price`, so that there is a worst case to reserve.
CEILING = {"prompt": 15, "completion": 75}
BATCH_SHARE = 0.5  # of the usual price, at OpenAI, Anthropic and Google alike
_CACHE_WRITE = 1.25  # times the price of input, where `[prices]` does not say
_SEARCH = 0.035  # dollars for a search that has no price: the dearest of the big providers'


def use_of(model: str, usage: RequestUsage, settings: AiSettings, *, batch: bool = False) -> Use:
    """Return what a call cost, and what the cache and the batch saved on it."""
    usual = _cost(model, usage, settings)
    if usage.cost is not None and model not in settings.prices and not batch:
        usual = float(usage.cost)
    read, wrote, cached = usage.input_tokens, usage.output_tokens, usage.cache_read_tokens
    if usual is None:
        return Use(model, None, read, wrote, cached, batch)
    cache_saving = 0.0
    if cached or usage.cache_write_tokens:
        caching = {"cache_read_tokens": cached, "cache_write_tokens": usage.cache_write_tokens}
        without = of_tokens(model, read, wrote, settings) or 0
        cache_saving = without - (of_tokens(model, read, wrote, settings, **caching) or 0)
    searching = getattr(usage, "web_searches", 0) * search_fee(model, settings) if batch else 0
    batch_saving = max(0, usual - searching) * (1 - BATCH_SHARE) * batch
    return Use(model, usual - batch_saving, read, wrote, cached, batch, cache_saving, batch_saving)


def of_tokens(
    model: str, tokens_in: int, tokens_out: int, settings: AiSettings, **parts: int
) -> float | None:
    """Return the dollars of one request, or None for a model that has no price."""
    return _cost(model, Usage(input_tokens=tokens_in, output_tokens=tokens_out, **parts), settings)


def search_fee(model: str, settings: AiSettings) -> float:
    """Return the dollars for one search that the provider makes by itself."""
    if (price := settings.prices.get(model)) and price.search is not None:
        return price.search
    with_one, without = (_listed_cost(model, Usage(web_searches=n)) or 0 for n in (1, 0))
    return (with_one - without) or _SEARCH


def _cost(model: str, usage: RequestUsage | Usage, settings: AiSettings) -> float | None:
    if not (price := settings.prices.get(model)):
        return _listed_cost(model, usage)
    searches = getattr(usage, "web_searches", 0)
    fees = price.request + (searches and searches * search_fee(model, settings))
    return _own_cost(price, usage) + float(fees)


def _own_cost(price: Price, usage: RequestUsage | Usage) -> float:
    read, written = int(usage.cache_read_tokens or 0), int(usage.cache_write_tokens or 0)
    return (
        (int(usage.input_tokens or 0) - read - written) * price.input
        + read * (price.input if price.cache_read is None else price.cache_read)
        + written * (price.input * _CACHE_WRITE if price.cache_write is None else price.cache_write)
        + int(usage.output_tokens or 0) * price.output
    ) / 1e6


def _listed_cost(model: str, usage: RequestUsage | Usage) -> float | None:
    if not (listed := _listed(model)):
        return None
    return float(calc_price(usage, listed[1], provider_id=listed[0]).total_price)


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
