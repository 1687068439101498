"""One model call: reserved at its worst case, sent once, and settled at what it cost."""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass
from itertools import count
from typing import Any, cast

from pydantic_ai.direct import model_request
from pydantic_ai.exceptions import (
    ContentFilterError,
    ModelAPIError,
    UnexpectedModelBehavior,
    UserError,
)
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.settings import ModelSettings
from pydantic_ai.usage import RequestUsage
from pydantic_core import to_json

from duly.agents import faults, prices
from duly.agents.errors import ModelRefused, ModelUnavailable
from duly.agents.loading import loaded
from duly.agents.meter import Meter
from duly.agents.providers import Route, connect
from duly.ledger.spend import Need, Refusal, Reservation, Unit, Use

_SHORTEST_REPLY = 256  # tokens; with less room than this in a budget, no call is worth making
_FRAMING, _TOOL_FRAMING = 100, 1000  # tokens that a provider may add to what it is sent
_LOOKS = (0.05, 0.1, 0.2, 0.4, 0.8, 1, 1, 1)  # seconds between looks at a busy budget
_POOL = 64  # calls at a time through one client
_in_flight = Counter[tuple[Route, int]]()


@dataclass
class Answer:
    model: str
    response: ModelResponse


class _Useless(ModelRefused):
    """A reply that was paid for, and is no answer."""


async def client(route: Route, pool: int = 0) -> Model:
    return await loaded(connect, route, asyncio.get_running_loop(), pool)


async def _send(route: Route, request: ModelRequestContext, own: dict[str, Any]) -> ModelResponse:
    """Use several small pools: each request makes its pool look through all of its connections."""
    pool = next(number for number in count() if _in_flight[route, number] < _POOL)
    _in_flight[route, pool] += 1
    try:
        return await model_request(
            await client(route, pool),
            request.messages,
            model_settings=(request.model_settings or {}) | cast("ModelSettings", own),
            model_request_parameters=request.model_request_parameters,
        )
    finally:
        _in_flight[route, pool] -= 1


@dataclass
class Call:
    meter: Meter
    request: ModelRequestContext
    max_tokens: int
    last: Answer | None  # to the call before this one

    async def make(self, routes: list[Route]) -> Answer:
        """Try each model in turn. If one of them is only on hold, park the step until it is not."""
        waits, errors = [], []
        for route in routes:
            outcome = await self._try(route)
            if isinstance(outcome, Answer):
                return outcome
            if isinstance(outcome, Refusal):
                waits.append(outcome)
            else:
                errors.append(outcome)
        # To come back for another model would be to buy the useless reply again.
        if useless := [error for error in errors if isinstance(error, _Useless)]:
            raise ModelRefused(*useless[0].args)
        if passing := [error for error in errors if isinstance(error, ModelUnavailable)]:
            raise passing[0]
        if waits:
            self.meter.stop(min(waits, key=lambda wait: wait.seconds))
        raise errors[0]

    async def _try(self, route: Route, *, whole: bool = False) -> Answer | Refusal | Exception:
        await client(route)  # an SDK that cannot be loaded must leave no reservation behind
        needs = self._needs(route, self._most_input(route))
        asked = {unit: Need(x.most, x.most) for unit, x in needs.items()} if whole else needs
        reservation = await self._reserve(route, asked)
        if isinstance(reservation, Refusal):
            return reservation
        cap = min(self._output_cap(need, reservation.granted[unit]) for unit, need in needs.items())
        own: dict[str, Any] = {"max_tokens": cap}
        if needs.keys() == {"usd", "unpriced"}:
            own["openrouter_provider"] = {"max_price": prices.CEILING}
        try:
            response = await _send(route, self.request, own)
        except ModelAPIError as error:
            fault = faults.sort(error, route)
        except ContentFilterError as error:
            fault = faults.Fault(
                error=_Useless(f"{route.model}: {error.message}"), may_be_billed=True
            )
        except UnexpectedModelBehavior as error:
            garbled = ModelUnavailable(f"{route.model} gave an unreadable reply: {error.message}")
            fault = faults.Fault(error=garbled, may_be_billed=True)
        except UserError as error:
            fault = faults.Fault(error=ModelRefused(f"{route.model} cannot be used so: {error}"))
        else:
            await self._settle(route, reservation, response.usage)
            if response.finish_reason == "length" and cap < self.max_tokens:
                return await self._try(route, whole=True)  # which the budget refuses, and says so
            return _answer(route.model, response, cap)
        uses = None if fault.may_be_billed else ()
        await asyncio.to_thread(self.meter.settle, reservation, uses, hold=fault.hold)
        if fault.hold:
            return Refusal("held", fault.hold.reason, fault.hold.seconds)
        assert fault.error is not None
        return fault.error

    def _most_input(self, route: Route) -> int:
        """No token is shorter than a byte. What this model has counted before needs no guess."""
        messages, parameters = self.request.messages, self.request.model_request_parameters
        if self.last and self.last.model == route.model and self.last.response.usage.input_tokens:
            cut = max(n for n, x in enumerate(messages) if isinstance(x, ModelResponse))
            known, messages = self.last.response.usage.total_tokens, messages[cut + 1 :]
        else:
            tools = [*parameters.function_tools, *parameters.output_tools]
            schemas = [(tool.name, tool.description, tool.parameters_json_schema) for tool in tools]
            known = len(to_json([schemas, parameters.output_object])) + _TOOL_FRAMING * bool(tools)
        return known + len(ModelMessagesTypeAdapter.dump_json(messages)) + _FRAMING

    def _needs(self, route: Route, tokens_in: int) -> dict[Unit, Need]:
        longest, shortest = (
            RequestUsage(input_tokens=tokens_in, output_tokens=tokens_out)
            for tokens_out in (self.max_tokens, min(self.max_tokens, _SHORTEST_REPLY))
        )
        most, least = (
            prices.cost(route.model, x, self.meter.settings) for x in (longest, shortest)
        )
        if most is not None and least is not None:
            return {"usd": Need(most, least)}
        needs: dict[Unit, Need] = {"unpriced": Need(longest.total_tokens, shortest.total_tokens)}
        if route.api == "openrouter":
            needs["usd"] = Need(prices.at_ceiling(longest), prices.at_ceiling(shortest))
        return needs

    def _output_cap(self, need: Need, granted: float) -> int:
        """The last of a budget buys a shorter reply."""
        if granted >= need.most - 1e-9:
            return self.max_tokens
        share = (granted - need.least) / (need.most - need.least)
        return _SHORTEST_REPLY + int(share * (self.max_tokens - _SHORTEST_REPLY))

    async def _reserve(self, route: Route, needs: dict[Unit, Need]) -> Reservation | Refusal:
        """Return a refusal only if it is about this model. A budget speaks for them all."""
        asked = (route.model, needs, [route.provider, route.model], route.digest)
        looks = iter(_LOOKS)
        while True:
            reply = await asyncio.to_thread(self.meter.reserve, *asked)
            if isinstance(reply, Reservation) or reply.kind == "held":
                return reply
            if reply.kind == "over" or not (pause := next(looks, None)):
                self.meter.stop(reply)
            await asyncio.sleep(pause * random.uniform(0.5, 1.5))

    async def _settle(self, route: Route, reservation: Reservation, usage: RequestUsage) -> None:
        usd = prices.cost(route.model, usage, self.meter.settings)
        use = Use(route.model, usd, usage.input_tokens, usage.output_tokens)
        uses = [use] if usage.total_tokens else None  # a server that counts nothing is not free
        await asyncio.to_thread(self.meter.settle, reservation, uses, answered=True)


def _answer(model: str, response: ModelResponse, cap: int) -> Answer | _Useless:
    if response.finish_reason == "length":  # any other model would meet the same cap
        raise ModelRefused(
            f"The reply of {model} was cut off at {cap:,} tokens. Raise `max_tokens`, or ask for "
            "less at a time with `batch=`."
        )
    if response.finish_reason in ("content_filter", "error"):
        return _Useless(f"{model} ended its reply with {response.finish_reason!r}.")
    calls = response.tool_calls
    if len({call.tool_call_id for call in calls}) < len(calls):  # as some local servers number them
        for place, call in enumerate(calls):
            call.tool_call_id += f"_{place}"
    return Answer(model, response)
