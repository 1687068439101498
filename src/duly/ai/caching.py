"""Asks for prompt caching where it saves money, and declines it where it would only cost.

Claude and OpenAI's newer models charge a quarter more for what they write to their caches, and a
tenth or less for what they read. Claude caches only when it is asked, and OpenAI unless it is told
not to. Other models cache by themselves at no charge, or not at all.
"""

import asyncio
from dataclasses import replace
from typing import cast

from pydantic_ai.messages import CachePoint, ModelRequest, UserPromptPart
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.settings import ModelSettings

from duly.worker.context import current_attempt

_SHORTEST = 4096  # characters; no provider caches fewer than 1,024 tokens
_ONLY_IF_MARKED = {"openai_prompt_cache_options": {"mode": "explicit"}}


def with_caching(
    request: ModelRequestContext, *, shared: int = 0, deferred: bool = False
) -> ModelRequestContext:
    """Return the request with its cache settings, unless it has some of its own.

    `shared` is how much of the first message other calls will soon send too. The turns of a
    deferred conversation are hours apart, which is longer than a cache lasts.
    """
    model, settings = request.model, request.model_settings or {}
    if not (_is_claude(model) or _caches_unasked(model)) or _cache_settings(request):
        return request
    converses = bool(request.model_request_parameters.function_tools) and not deferred
    if converses:
        added: object = {"cache": True} if _is_claude(model) else {}
    else:
        added = _ONLY_IF_MARKED if _caches_unasked(model) else {}
    request = replace(request, model_settings=settings | cast("ModelSettings", added))
    first, *rest = request.messages
    if not shared or not isinstance(part := first.parts[0], UserPromptPart):
        return request
    text = cast("str", part.content)
    pieces: list[str | CachePoint] = [text[:shared], CachePoint(), *filter(None, [text[shared:]])]
    marked = replace(cast("ModelRequest", first), parts=[replace(part, content=pieces)])
    return replace(request, messages=[marked, *rest])


async def shared_length(prompt: int, *, deferred: bool) -> int:
    """Return the length of a step's prompt if it is worth caching apart from its data, or else 0."""
    return prompt if prompt >= _SHORTEST and await asyncio.to_thread(_is_repeated, deferred) else 0


def _is_repeated(deferred: bool) -> bool:
    """Whether later items of an `each` will send this step's prompt again.

    Items that all start at once find nothing in the cache, and all pay to write to it. So it takes
    an `each` that goes in several rounds, or a batch, which a provider works through in its own time.
    """
    attempt = current_attempt()
    claim, position = attempt.claim, attempt.position
    while position.up is not None:
        number, position = position.up, attempt.graph.positions[position.up]
        if position.node.kind == "each":
            frame, _, own = claim.address.rpartition("/")
            indices = own.split(".")[1 : 1 + position.depth]
            address = f"{frame}/" * bool(frame) + ".".join([str(number), *indices])
            count = attempt.context.ledger.history.step(claim.run, address).get("count", 0)
            return count >= 2 * (position.node.limit or (5 if deferred else count + 1))
    return False


def priced_writes(request: ModelRequestContext) -> list[str]:
    """Return the counts, as genai-prices names them, under which its input may be billed as cached."""
    settings = _cache_settings(request)
    contents = (getattr(x, "content", None) for each in request.messages for x in each.parts)
    marks = [x for c in contents if isinstance(c, list) for x in c if isinstance(x, CachePoint)]
    if settings == _ONLY_IF_MARKED and not marks:
        return []
    if "1h" in str([*settings.values(), *(mark.ttl for mark in marks)]):
        return ["cache_write_tokens", "cache_write_1h_tokens"]
    writes = marks or any(settings.values()) or _caches_unasked(request.model)
    return ["cache_write_tokens"] if writes else []


def _cache_settings(request: ModelRequestContext) -> dict[str, object]:
    settings = (request.model.settings or {}) | (request.model_settings or {})
    return {name: value for name, value in settings.items() if "cache" in name}


def _is_claude(model: Model) -> bool:
    return model.system == "anthropic" or "claude" in model.model_name


def _caches_unasked(model: Model) -> bool:
    return model.system == "openai" and bool(
        model.profile.get("openai_supports_prompt_cache_breakpoints")
    )
