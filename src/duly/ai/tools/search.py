"""The tool `search`. Each search is reserved against the budgets before it is made."""

import asyncio
import html
import re
from dataclasses import dataclass
from typing import Any

import httpx2

from duly.ai.errors import SearchRefused
from duly.ai.loading import load_once
from duly.ai.preparation import PreparedPrompt
from duly.ai.search_settings import SearchEngine
from duly.ai.tools import provider_search
from duly.budgets.accounts import Need, Refusal
from duly.config.files import expand
from duly.errors import DefinitionError
from duly.graph.retries import RetryPolicy
from duly.ledger.spend import Use
from duly.secrets import learn

_RESULTS, _SNIPPET, _TIMEOUT = 8, 1000, 30
_RATE_LIMITED = RetryPolicy(1, max_delay=4, jitter=True, max_retries=3)
# A wrong key or address, or no credit left. 432 and 433 are Tavily's limits of a plan.
_LASTING = (401, 402, 403, 404, 432, 433)


@dataclass
class SearchTools:
    prepared: PreparedPrompt

    async def search(self, query: str) -> str:
        """Search the web, and get what the best results say, with their addresses."""
        if not self.prepared.settings.search:
            return await provider_search.search(self.prepared, query)
        [(name, engine)] = self.prepared.settings.search.items()
        retries = 0
        while (response := await self._ask(name, engine, query)).status_code == 429:
            if not _RATE_LIMITED.allows(retries):
                break
            await asyncio.sleep(_RATE_LIMITED.delay(retries))
            retries += 1
        status, is_bad_key = response.status_code, "SUBSCRIPTION_TOKEN_INVALID" in response.text
        # If the model were only told, it would go on to write its report without the facts.
        if status in _LASTING or response.is_redirect or (is_bad_key and status == 422):
            hint = "its formats include json" if name == "searxng" else "it has credit"
            raise SearchRefused(
                f"{name} answered a search with {status}. Check its table in policies/, "
                f"and that {hint}."
            )
        if not response.is_success:
            raise ConnectionError(f"the search engine answered {status}")
        return _as_text(response)

    async def _ask(self, name: str, engine: SearchEngine, query: str) -> httpx2.Response:
        meter, billed, request = (
            self.prepared.meter,
            f"search/{name}",
            _request(name, engine, query),
        )
        tls = await load_once(httpx2.create_ssl_context)
        held = await asyncio.to_thread(
            meter.reserve, billed, {"usd": Need(engine.price, engine.price)}, []
        )
        if isinstance(held, Refusal):
            meter.raise_for(held)
        uses: list[Use] | None = None  # with no answer, it may have been billed
        try:
            async with httpx2.AsyncClient(verify=tls, timeout=_TIMEOUT) as http:
                response = await http.request(**request)
            uses = [Use(billed, engine.price)] if response.is_success else []
            return response
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            uses = []
            raise SearchRefused(f"{name} cannot be reached: {error}") from None
        finally:
            await asyncio.to_thread(meter.settle, held, uses)


def _request(name: str, engine: SearchEngine, query: str) -> dict[str, Any]:
    try:
        url, key = (expand(x, f"[search.{name}]").strip() for x in (engine.url, engine.api_key))
    except DefinitionError as error:
        raise SearchRefused(str(error)) from None
    learn(key, f"the key of {name}")
    bearer = {"Authorization": f"Bearer {key}"} if key else {}
    if name == "tavily":
        body = {"query": query, "max_results": _RESULTS}
        return {"method": "POST", "url": url, "json": body, "headers": bearer}
    if name == "brave":
        headers = {"Accept": "application/json", "X-Subscription-Token": key}
        asked = {"q": query, "count": _RESULTS}
        return {"method": "GET", "url": url, "params": asked, "headers": headers}
    return {
        "method": "GET",
        "url": url,
        "params": {"q": query, "format": "json"},
        "headers": bearer,
    }


def _as_text(response: httpx2.Response) -> str:
    def plain(text: object) -> str:
        unmarked = re.sub(r"</?(strong|b|em)>", "", str(text or ""))
        return " ".join(html.unescape(unmarked).split())[:_SNIPPET]

    try:
        answer = response.json()
        results = [
            f"{plain(x.get('title'))}\n{x['url']}\n{plain(x.get('content') or x.get('description'))}"
            for x in answer.get("web", answer).get("results", [])[:_RESULTS]
        ]
    except (ValueError, LookupError, AttributeError, TypeError):
        raise SearchRefused(
            "The search engine's answer is not its JSON. Check its `url`."
        ) from None
    return "\n\n".join(results) or "Nothing was found."
