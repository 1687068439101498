"""Connects to a model's provider. Each SDK is imported when its first model is used."""

import hashlib
import os
from dataclasses import dataclass, field
from typing import Any, cast

from pydantic_ai.models import Model

from duly.ai.errors import ModelRefused
from duly.ai.settings import KEY_NAMES, AiSettings, Provider
from duly.config.files import expand
from duly.errors import DefinitionError
from duly.secrets import learn

MAX_TOKENS, MAX_TOKENS_THINKING = 8192, 20_000


@dataclass(frozen=True)
class Route:
    """How one model is reached."""

    model: str  # provider/name
    api: str
    base_url: str | None
    key: str = field(repr=False)
    probe_every: float

    @property
    def provider(self) -> str:
        return self.model.partition("/")[0]

    @property
    def digest(self) -> str:
        """Identifies the key in the ledger, where the key itself must not be stored."""
        return hashlib.sha256(f"{self.base_url} {self.key}".encode()).hexdigest()[:12]


def routes(models: list[str], settings: AiSettings) -> list[Route]:
    """Return the routes to those of the models whose providers have their keys."""
    found, problems = [], []
    for model in models:
        try:
            found.append(_route(model, settings))
        except DefinitionError as error:
            problems.append(str(error))
    if not found:
        raise ModelRefused(" Or: ".join(problems))
    return found


def _route(model: str, settings: AiSettings) -> Route:
    name = model.partition("/")[0]
    provider, where = settings.providers.get(name) or Provider(), f"[providers.{name}]"
    variables = KEY_NAMES.get(name, ())
    inherited = next(filter(None, map(os.environ.get, variables)), "")
    key = (expand(provider.api_key, where) if provider.api_key else inherited).strip()
    if not key and not provider.base_url:
        raise DefinitionError(
            f"{model} needs {variables[0]}. Set it in the environment or in .env."
        )
    learn(key, f"the key of {name}")
    base_url = provider.base_url and expand(provider.base_url, where)
    # OpenAI's newer models take tools only by the Responses API, which most other servers lack.
    api = provider.api or ("responses" if name == "openai" else name if variables else "openai")
    # With no key at all an SDK would look for one itself, and send OpenAI's to any server.
    return Route(model, api, base_url, key or "none", provider.probe_every)


def default_max_tokens(model: Model, thinking: str | None) -> int:
    """Thinking counts towards the cap on a reply, and many models think without being asked."""
    profile = model.profile
    thinks = thinking != "off" if thinking else profile.get("thinking_enabled_by_default")
    return MAX_TOKENS_THINKING if thinks or profile.get("thinking_always_enabled") else MAX_TOKENS


def connect(route: Route, loop: object, pool: int) -> Model:
    """Return a new client. `loop` and `pool` are unused: they key the cache of `load_once`."""
    model = _model(route)
    if route.api != "google":  # whose SDK tries once unless it is told otherwise
        # The SDK's own retries would spend money that is not reserved in the budget.
        cast("Any", model).client.max_retries = 0
    return model


def _model(route: Route) -> Model:
    name, key, url = route.model.partition("/")[2], route.key, route.base_url
    if route.api == "anthropic":
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        return AnthropicModel(name, provider=AnthropicProvider(api_key=key, base_url=url))
    if route.api == "google":
        from pydantic_ai.models.google import GoogleModel
        from pydantic_ai.providers.google import GoogleProvider

        return GoogleModel(name, provider=GoogleProvider(api_key=key, base_url=url))
    if route.api == "openrouter":
        from pydantic_ai.models.openrouter import OpenRouterModel
        from pydantic_ai.providers.openrouter import OpenRouterProvider

        return OpenRouterModel(name, provider=OpenRouterProvider(api_key=key, base_url=url))
    from pydantic_ai.models import openai
    from pydantic_ai.profiles.openai import OpenAIModelProfile
    from pydantic_ai.providers.openai import OpenAIProvider

    if route.api == "responses":
        # Unless it is told not to, this API keeps each conversation in the account for 30 days.
        unstored = openai.OpenAIResponsesModelSettings(openai_store=False)
        return openai.OpenAIResponsesModel(
            name, provider=OpenAIProvider(url, key), settings=unstored
        )
    # Other servers may ignore OpenAI's newer name for the output cap, which the budget relies on.
    profile = OpenAIModelProfile(
        openai_chat_supports_max_completion_tokens=route.provider == "openai"
    )
    return openai.OpenAIChatModel(name, provider=OpenAIProvider(url, key), profile=profile)
