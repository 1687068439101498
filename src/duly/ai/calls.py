"""One model call: reserve its worst-case cost in the budgets, send it once, and record the real cost."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass
from itertools import count
from typing import cast

from pydantic_ai.direct import model_request
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage
from pydantic_core import to_json

from duly.ai import api_errors, prices
from duly.ai.api_errors import UnusableReply
from duly.ai.errors import SAY_NO_REPLY, ModelRefused, ModelUnavailable
from duly.ai.loading import load_once
from duly.ai.preparation import PreparedPrompt
from duly.ai.providers import Route, connect, default_max_tokens
from duly.graph.retries import RetryPolicy
from duly.ledger.spend import Need, Refusal, Reservation, Unit, Use

_MIN_REPLY = 256  # tokens; with less room than this in a budget, no call is worth making
_OVERHEAD, _TOOL_OVERHEAD = 100, 1000  # tokens that a provider may add to what it is sent
# While other calls have the rest of a budget reserved, wait about 4.5 s before putting the step off.
_BUSY_RETRY = RetryPolicy(0.1, max_delay=2, jitter=True, max_retries=8)
_CLIENT_SLACK = 30  # seconds, so that the step's own time limit comes first
_POOL_SIZE = 64  # calls at a time through one client
_in_flight = Counter[tuple[Route, int]]()


@dataclass
class Answer:
    model: str
    response: ModelResponse


async def client(route: Route, pool: int = 0) -> Model:
    return await load_once(connect, route, asyncio.get_running_loop(), pool)


async def _send(
    route: Route, request: ModelRequestContext, settings: dict[str, object]
) -> ModelResponse:
    """Use several small pools: httpx scans every connection of a pool for each request."""
    pool = next(number for number in count() if _in_flight[route, number] < _POOL_SIZE)
    _in_flight[route, pool] += 1
    try:
        return await model_request(
            await client(route, pool),
            request.messages,
            model_settings=(request.model_settings or {}) | cast("ModelSettings", settings),
            model_request_parameters=request.model_request_parameters,
        )
    finally:
        _in_flight[route, pool] -= 1


@dataclass
class ModelCall:
    prepared: PreparedPrompt
    request: ModelRequestContext
    last: Answer | None  # to the call before this one
    max_tokens: int = 0  # of a reply from the model that is being tried

    async def make(self, routes: list[Route]) -> Answer:
        """Try each model in turn. If none answers but one is in a cooldown, put the step off."""
        waits, errors = [], []
        # A model that has failed this conversation once is not waited for again at every turn.
        routes = sorted(routes, key=lambda x: bool(self.last and self.last.model != x.model))
        for route in routes:
            outcome = await self._try(route, is_last=route is routes[-1])
            if isinstance(outcome, Answer):
                return outcome
            if isinstance(outcome, Refusal):
                waits.append(outcome)
            else:
                errors.append(outcome)
        # A retry would start with the same model, and pay for its unusable reply again.
        if unusable := [error for error in errors if isinstance(error, UnusableReply)]:
            raise ModelRefused(*unusable[0].args)
        if transient := [error for error in errors if isinstance(error, ModelUnavailable)]:
            raise transient[0]
        if waits:
            self.prepared.meter.raise_for(min(waits, key=lambda wait: wait.seconds))
        raise errors[0]

    async def _try(
        self, route: Route, *, is_last: bool, in_full: bool = False
    ) -> Answer | Refusal | Exception:
        model = await client(route)  # an SDK that cannot be loaded must leave no reservation behind
        tier, thinking = self.prepared.tier, self.prepared.prompt.thinking
        self.max_tokens = (tier and tier.max_tokens) or default_max_tokens(model, thinking)
        needs = self._needs(route, self._max_input_tokens(route))
        asked = {unit: Need(x.most, x.most) for unit, x in needs.items()} if in_full else needs
        reservation = await self._reserve(route, asked)
        if isinstance(reservation, Refusal):
            return reservation
        cap = min(self._output_cap(need, reservation.granted[unit]) for unit, need in needs.items())
        settings: dict[str, object] = {"max_tokens": cap, **self._timeouts(is_last=is_last)}
        if needs.keys() == {"usd", "unpriced"}:
            settings["openrouter_provider"] = {"max_price": prices.CEILING}
        try:
            response = await _send(route, self.request, settings)
        except api_errors.ERRORS as error:
            failure = api_errors.classify(error, route)
        else:
            await self._settle(route, reservation, response.usage)
            if response.finish_reason == "length" and cap < self.max_tokens:
                # The budget cut the reply short. Ask for the full amount, so that it raises its error.
                return await self._try(route, is_last=is_last, in_full=True)
            return _answer(route.model, response, cap)
        uses = None if failure.may_be_billed else ()
        await asyncio.to_thread(self.prepared.meter.settle, reservation, uses, hold=failure.hold)
        if failure.hold:
            return Refusal("held", failure.hold.reason, failure.hold.seconds)
        assert failure.error is not None
        return failure.error

    def _timeouts(self, *, is_last: bool) -> dict[str, float]:
        """A model that has a fallback gets half of the time that is left, and the last gets it all.

        `timeout` is the HTTP client's. Its default of 600 s would cut a longer time limit short.
        """
        left = max(self.prepared.deadline - time.monotonic(), 1)
        return {"timeout": left + _CLIENT_SLACK} | (
            {} if is_last else {"request_timeout": left / 2}
        )

    def _max_input_tokens(self, route: Route) -> int:
        """Return an upper bound: the model's own count for earlier turns, and a token a byte for the rest."""
        messages, parameters = self.request.messages, self.request.model_request_parameters
        if self.last and self.last.model == route.model and self.last.response.usage.input_tokens:
            cut = max(n for n, x in enumerate(messages) if isinstance(x, ModelResponse))
            known, messages = self.last.response.usage.total_tokens, messages[cut + 1 :]
        else:
            tools = [*parameters.function_tools, *parameters.output_tools]
            schemas = [(tool.name, tool.description, tool.parameters_json_schema) for tool in tools]
            known = len(to_json([schemas, parameters.output_object])) + _TOOL_OVERHEAD * bool(tools)
        return known + len(ModelMessagesTypeAdapter.dump_json(messages)) + _OVERHEAD

    def _needs(self, route: Route, tokens_in: int) -> dict[Unit, Need]:
        replies, settings = (
            (self.max_tokens, min(self.max_tokens, _MIN_REPLY)),
            self.prepared.settings,
        )
        most, least = (prices.of_tokens(route.model, tokens_in, x, settings) for x in replies)
        if most is not None and least is not None:
            return {"usd": Need(most, least)}
        needs: dict[Unit, Need] = {"unpriced": Need(*(tokens_in + x for x in replies))}
        if route.api == "openrouter":
            needs["usd"] = Need(*(prices.at_ceiling(tokens_in, x) for x in replies))
        return needs

    def _output_cap(self, need: Need, granted: float) -> int:
        """Return the `max_tokens` that the granted amount pays for."""
        if granted >= need.most - 1e-9:
            return self.max_tokens
        share = (granted - need.least) / (need.most - need.least)
        return _MIN_REPLY + int(share * (self.max_tokens - _MIN_REPLY))

    async def _reserve(self, route: Route, needs: dict[Unit, Need]) -> Reservation | Refusal:
        """Return a refusal only for this model's cooldown. A budget's would apply to any model, so raise."""
        asked = (route.model, needs, [route.provider, route.model], route.digest)
        retries = 0
        while True:
            reply = await asyncio.to_thread(self.prepared.meter.reserve, *asked)
            if isinstance(reply, Reservation) or reply.kind == "held":
                return reply
            if reply.kind == "over" or not _BUSY_RETRY.allows(retries):
                self.prepared.meter.raise_for(reply)
            await asyncio.sleep(_BUSY_RETRY.delay(retries))
            retries += 1

    async def _settle(self, route: Route, reservation: Reservation, usage: RequestUsage) -> None:
        usd = prices.cost(route.model, usage, self.prepared.settings)
        use = Use(route.model, usd, usage.input_tokens, usage.output_tokens)
        uses = [use] if usage.total_tokens else None  # with no count, charge the worst case
        await asyncio.to_thread(self.prepared.meter.settle, reservation, uses, answered=True)


def _answer(model: str, response: ModelResponse, cap: int) -> Answer | Exception:
    if response.finish_reason == "length":  # any other model would meet the same cap
        raise ModelRefused(
            f"The reply of {model} was cut off at {cap:,} tokens. Raise `max_tokens`, or ask for "
            "less at a time with `batch=`."
        )
    if response.finish_reason == "error":  # a server's fault, after it had answered 200
        return ModelUnavailable(f"{model} broke its reply off with an error.")
    if response.finish_reason == "content_filter":
        return UnusableReply(f"{model} ended its reply with {response.finish_reason!r}.")
    calls = response.tool_calls
    if not calls and not (response.text or "").strip():
        return UnusableReply(f"{model} gave an empty reply. {SAY_NO_REPLY}")
    if len({call.tool_call_id for call in calls}) < len(calls):  # some local servers repeat ids
        for index, call in enumerate(calls):
            call.tool_call_id += f"_{index}"
    return Answer(model, response)
