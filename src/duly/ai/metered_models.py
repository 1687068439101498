"""Holds the model of a user's own agent to the budgets, and to the providers' cooldowns."""

import asyncio
import copy
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from duly.ai import api_errors, caching, prices
from duly.ai.calls import ModelCall
from duly.ai.conversations import Conversation, recording
from duly.ai.errors import ModelRefused, ModelUnavailable
from duly.ai.providers import Route
from duly.ai.settings import AiSettings, Provider
from duly.budgets.accounts import Refusal, Reservation
from duly.budgets.meter import Meter
from duly.graph.retries import RetryPolicy
from duly.jobs.run_info import policy_of
from duly.worker.context import current_attempt

# In place of the SDKs' own retries, which would spend money that is not reserved.
_RETRY = RetryPolicy(0.5, max_delay=8, jitter=True, max_retries=2)


class ProviderHeld(ModelAPIError):
    """A model is in a cooldown. The agent's fallbacks may take over; if none does, the step waits."""

    def __init__(self, call: ModelCall, refusal: Refusal) -> None:
        super().__init__(call.route.model, refusal.reason)
        self.meter, self.refusal = call.meter, refusal


def metered(model: Model) -> Model:
    if not isinstance(model, FallbackModel):
        return _Metered(model)
    model = copy.copy(model)  # each of its models has its own price
    model.models = list(map(metered, model.models))
    return model


def snooze_if_held(error: BaseException) -> None:
    errors = error.exceptions if isinstance(error, ExceptionGroup) else [error]
    if held := [each for each in errors if isinstance(each, ProviderHeld)]:
        soonest = min(held, key=lambda each: each.refusal.seconds)
        soonest.meter.raise_for(soonest.refusal)


async def charge_if_unmetered(conversation: Conversation, response: ModelResponse) -> None:
    """Count a reply that came by a way of its own, as with pydantic-ai's `BatchModelRequests`."""
    if conversation.metered > conversation.turn or not response.usage.total_tokens:
        return
    meter, model = await asyncio.to_thread(Meter), f"{response.provider_name}/{response.model_name}"
    batch = (response.provider_details or {}).get("processing") == "batch"
    use = prices.use_of(model, response.usage, meter.config.settings.of(AiSettings), batch=batch)
    conversation.answered_by(model)
    await asyncio.to_thread(meter.charge, use)


class _Metered(WrapperModel):
    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        call = await self._call(messages, model_settings, model_request_parameters)
        retries, in_full = 0, False
        while True:
            reservation = await self._reserve(call, in_full=in_full)
            try:
                response = await self.wrapped.request(
                    messages, self._held(call), model_request_parameters
                )
            except api_errors.ERRORS as error:
                if not (await self._fail(call, reservation, error) and _RETRY.allows(retries)):
                    raise
                await asyncio.sleep(_RETRY.delay(retries))
                retries += 1
                continue
            await self._settle(call, reservation, response)
            if not (in_full := call.was_cut_by_budget(response)):
                return response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncIterator[StreamedResponse]:
        call = await self._call(messages, model_settings, model_request_parameters)
        reservation = await self._reserve(
            call, in_full=True
        )  # what is streamed cannot be taken back
        try:
            async with self.wrapped.request_stream(
                messages, self._held(call), model_request_parameters, run_context
            ) as stream:
                yield stream
        except api_errors.ERRORS as error:
            await self._fail(call, reservation, error)
            raise
        await self._settle(call, reservation, stream.get())

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ModelResponse:
        request = request_context
        call = await self._call(
            request.messages, request.model_settings, request.model_request_parameters
        )
        reservation = await self._reserve(call, in_full=True)
        try:
            response = await self.wrapped.compact_messages(request, instructions=instructions)
        except api_errors.ERRORS as error:
            await self._fail(call, reservation, error)
            raise
        await call.settle(reservation, response)
        return response

    @cached_property
    def _label(self) -> str:
        return f"{self.wrapped.system}/{self.wrapped.model_name}"

    async def _call(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> ModelCall:
        meter, model = await asyncio.to_thread(self._meter), self.wrapped
        own_cap = ((model.settings or {}) | (settings or {})).get("max_tokens")
        key = getattr(model.provider and model.provider.client, "api_key", None) or ""
        route = Route(self._label, model.system, model.base_url, str(key), Provider().probe_every)
        request = ModelRequestContext(
            model=model,
            messages=messages,
            model_settings=settings,
            model_request_parameters=parameters,
        )
        continues = bool((call := recording.get()) and call.conversation.model == self._label)
        return ModelCall(meter, route, caching.with_caching(request), own_cap, continues)

    def _meter(self) -> Meter:
        meter = Meter()
        job = policy_of(meter.root_run["name"])
        pattern = meter.config.settings.of(AiSettings).denied_by(self._label)
        if pattern and job and job.is_unattended:
            raise ModelRefused(
                f"{self._label} is denied to jobs that run unattended, by {pattern!r}. Choose "
                "another model, or set `deny_models` in policies/ without that pattern."
            )
        return meter

    def _held(self, call: ModelCall) -> ModelSettings:
        """The HTTP client's default of 600 s would cut off a reply that the step has time for."""
        own = (self.wrapped.settings or {}) | (call.request.model_settings or {})
        return call.settings(
            max_retries=0, timeout=own.get("timeout") or current_attempt().time_limit + 30
        )

    async def _reserve(self, call: ModelCall, *, in_full: bool) -> Reservation:
        if isinstance(reservation := await call.reserve(in_full=in_full), Refusal):
            raise ProviderHeld(call, reservation)
        return reservation

    async def _fail(self, call: ModelCall, reservation: Reservation, error: Exception) -> bool:
        """Return whether the call is worth sending again at once, and surely cost nothing."""
        failure = await call.fail(reservation, error)
        if hold := failure.hold:
            raise ProviderHeld(call, Refusal("held", hold.reason, hold.seconds)) from error
        return isinstance(failure.error, ModelUnavailable) and not failure.may_be_billed

    async def _settle(
        self, call: ModelCall, reservation: Reservation, response: ModelResponse
    ) -> None:
        await call.settle(reservation, response)
        if current := recording.get():
            current.conversation.answered_by(self._label)
        # The agent has not asked for this cap, and must not take a part of a reply for the whole.
        if response.finish_reason == "length" and not call.own_cap and call.cap == call.max_tokens:
            raise ModelRefused(
                f"The reply of {self._label} was cut off at {call.cap:,} tokens. Give the agent a "
                "higher `max_tokens` in its model settings."
            )
