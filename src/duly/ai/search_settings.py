"""`[search.ENGINE]` in `policies/`: the engine behind the tool `search`."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from duly.budgets.settings import Amount
from duly.config.base import ConfigModel
from duly.config.files import Url

# The defaults of each engine. A price is the list price of one search.
_ENGINES: dict[str, dict[str, object]] = {
    "brave": {
        "url": "https://api.search.brave.com/res/v1/web/search",
        "api_key": "${BRAVE_API_KEY}",
        "price": 0.005,
    },
    "tavily": {
        "url": "https://api.tavily.com/search",
        "api_key": "${TAVILY_API_KEY}",
        "price": 0.008,
    },
    "searxng": {},
}


class SearchEngine(ConfigModel):
    url: Url
    """Its address, which only `searxng` needs.

    An example is `http://localhost:8080/search`.
    """
    api_key: str = Field(default="", repr=False)
    """By default `${BRAVE_API_KEY}` or `${TAVILY_API_KEY}`."""
    price: Amount = Field(default=0, allow_inf_nan=False)
    """Dollars for one search.

    By default it is 0.005 for `brave`, 0.008 for `tavily` and 0 for `searxng`.
    """


def _with_defaults(given: object) -> object:
    if not isinstance(given, dict) or len(given) > 1 or given.keys() - _ENGINES.keys():
        raise ValueError(f"give one table of: {', '.join(f'[search.{x}]' for x in _ENGINES)}")
    return {name: _ENGINES[name] | x if isinstance(x, dict) else x for name, x in given.items()}


SearchEngines = Annotated[dict[str, SearchEngine], BeforeValidator(_with_defaults)]
