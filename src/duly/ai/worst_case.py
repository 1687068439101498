"""The most that a request to a model can cost: its tokens, its thinking, its cache and its fees."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from pydantic_ai.messages import (
    BinaryContent,
    FileUrl,
    ImageUrl,
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelResponse,
    UploadedFile,
)
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.native_tools import WebSearchTool
from pydantic_core import to_json

from duly.ai import caching, prices
from duly.ai.providers import Route
from duly.ai.settings import AiSettings
from duly.budgets.accounts import Need, Unit

# Tokens. With less room than this for the reply, no call is worth making.
_MIN_REPLY, _MIN_REPLY_THINKING = 256, 4096
_OVERHEAD, _TOOL_OVERHEAD = 100, 1000  # tokens that a provider may add to what it is sent
# What is allowed for, where the provider sets no bound of its own.
_SEARCHES, _SEARCH_TOKENS, _IMAGE_TOKENS, _FILE_TOKENS = 5, 10_000, 10_000, 100_000
_SEARCHES_UNASKED = re.compile(r":online$|-search|deep-research|(^|/)(perplexity/|sonar)")
# These makers count thinking towards the output cap. Some others bill it on top.
_CAPS_THINKING = re.compile(r"(^|/)(anthropic|openai|google)/")


@dataclass
class WorstCase:
    route: Route
    request: ModelRequestContext
    settings: AiSettings
    max_tokens: int
    continues: bool  # the same model gave the latest reply in the request's messages
    batch: bool

    @cached_property
    def needs(self) -> dict[Unit, Need]:
        """What the longest reply would take, and the shortest that is worth having."""
        model, searches = self.route.model, self._searches()
        tokens_in = self._input_tokens() + searches * _SEARCH_TOKENS
        apart = self.max_tokens * (self._thinks and not _CAPS_THINKING.search(model))
        replies = (self.max_tokens + apart, self._min_reply + apart)
        fees = searches and searches * prices.search_fee(model, self.settings)
        most, least = (self._price(tokens_in, reply) for reply in replies)
        if most is not None and least is not None:
            share = prices.BATCH_SHARE if self.batch else 1
            return {"usd": Need(most * share + fees, least * share + fees)}
        needs: dict[Unit, Need] = {"unpriced": Need(*(tokens_in + x for x in replies))}
        if self.route.api == "openrouter":
            needs["usd"] = Need(*(prices.at_ceiling(tokens_in, x) + fees for x in replies))
        return needs

    @property
    def is_at_ceiling(self) -> bool:
        """Whether it holds only if OpenRouter is told the highest price that it may charge."""
        return len(self.needs) > 1

    def output_cap(self, granted: Mapping[Unit, float]) -> int:
        """Return the `max_tokens` that the granted amounts pay for."""
        shares = [
            (granted[unit] - need.least) / (need.most - need.least)
            for unit, need in self.needs.items()
            if granted[unit] < need.most - 1e-9
        ]
        return self._min_reply + int(min(shares, default=1) * (self.max_tokens - self._min_reply))

    @property
    def _thinks(self) -> bool:
        settings = (self.request.model.settings or {}) | (self.request.model_settings or {})
        always = self.request.model.profile.get("thinking_always_enabled", False)
        return bool(settings.get("thinking") or always)

    @property
    def _min_reply(self) -> int:
        return min(self.max_tokens, _MIN_REPLY_THINKING if self._thinks else _MIN_REPLY)

    def _price(self, tokens_in: int, tokens_out: int) -> float | None:
        """No hit in a cache is promised, so all the input may have to be written to it."""
        writes = dict.fromkeys(caching.priced_writes(self.request), tokens_in)
        plain = prices.of_tokens(self.route.model, tokens_in, tokens_out, self.settings, **writes)
        if plain is None or not self._thinks:
            return plain
        parts = writes | {
            "output_reasoning_tokens": tokens_out
        }  # which may have a price of its own
        thought = prices.of_tokens(self.route.model, tokens_in, tokens_out, self.settings, **parts)
        return max(plain, thought or 0)

    def _searches(self) -> int:
        native = self.request.model_request_parameters.native_tools
        asked = sum(x.max_uses or _SEARCHES for x in native if isinstance(x, WebSearchTool))
        return asked or int(bool(_SEARCHES_UNASKED.search(self.route.model)))

    def _input_tokens(self) -> int:
        """Return an upper bound: the model's own count for earlier turns, and a token a byte for the rest."""
        messages, parameters = self.request.messages, self.request.model_request_parameters
        tools = [*parameters.function_tools, *parameters.output_tools]
        schemas = [(tool.name, tool.description, tool.parameters_json_schema) for tool in tools]
        tokens = len(to_json([schemas, parameters.output_object])) + _OVERHEAD
        replies = [(n, x) for n, x in enumerate(messages) if isinstance(x, ModelResponse)]
        if self.continues and replies and replies[-1][1].usage.input_tokens:
            cut, reply = replies[-1]
            tokens, messages = tokens + reply.usage.total_tokens, messages[cut + 1 :]
        else:
            tokens += _TOOL_OVERHEAD * bool(tools or parameters.native_tools)
        size = len(ModelMessagesTypeAdapter.dump_json(messages))
        return tokens + size + sum(map(_file_tokens, _items(messages)))


def _items(messages: list[ModelMessage]) -> Iterator[object]:
    contents = (getattr(part, "content", None) for x in messages for part in x.parts)
    return (item for x in contents for item in (x if isinstance(x, list | tuple) else [x]))


def _file_tokens(item: object) -> int:
    """Return what to add to a message's size for one of its items, if that is a file."""
    if isinstance(item, FileUrl | UploadedFile):
        return _IMAGE_TOKENS if isinstance(item, ImageUrl) else _FILE_TOKENS
    if isinstance(item, BinaryContent) and not item.media_type.startswith("text/"):
        # It is not billed by the byte, and a photograph's bytes would be dollars' worth of tokens.
        return (_IMAGE_TOKENS if item.is_image else _FILE_TOKENS) - len(item.data) * 4 // 3
    return 0
