"""The model of a prompt job or an `ask`: it tries the tier's models in turn."""

import asyncio
import time
from dataclasses import replace
from typing import Self

from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from duly.ai import api_errors, caching
from duly.ai.api_errors import UnusableReply
from duly.ai.batches import store
from duly.ai.batches.deferring import Deferral
from duly.ai.calls import ModelCall, usable
from duly.ai.clients import client, send
from duly.ai.conversations import Conversation
from duly.ai.errors import ModelRefused, ModelUnavailable
from duly.ai.preparation import PreparedPrompt
from duly.ai.providers import Route
from duly.budgets.accounts import Refusal

_CLIENT_SLACK = 30  # seconds, so that the step's own time limit comes first


class TierModel(WrapperModel):
    """To the agent it looks like the first of its routes."""

    def __init__(
        self, first: Model, routes: list[Route], prepared: PreparedPrompt, max_tokens: int | None
    ) -> None:
        super().__init__(first)
        self.conversation = Conversation()
        self._routes, self._prepared, self._max_tokens = routes, prepared, max_tokens
        self._shared: int | None = None

    async def __aenter__(self) -> Self:
        return self  # its clients belong to all the steps of this process

    async def __aexit__(self, *_: object) -> None:
        pass

    def prepare_messages(self, messages: list[ModelMessage], *_: object) -> list[ModelMessage]:
        return messages  # each route's model does that for itself

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        """Try each model in turn. If none answers but one is in a cooldown, put the step off."""
        request = ModelRequestContext(
            model=self,
            messages=messages,
            model_settings=model_settings,
            model_request_parameters=model_request_parameters,
        )
        waits, errors, last = list[Refusal](), list[Exception](), self.conversation.model
        # A model that has failed this conversation once is not waited for again at every turn.
        routes = sorted(self._routes, key=lambda route: bool(last and last != route.model))
        for route in routes:
            outcome = await self._from_batch(route, request) if route is self._routes[0] else None
            if outcome is None:
                call = await self._call(route, request)
                outcome = await self._try(call, is_last=route is routes[-1])
            if isinstance(outcome, ModelResponse):
                self.conversation.answered_by(route.model)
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
            self._prepared.meter.raise_for(min(waits, key=lambda wait: wait.seconds))
        raise errors[0]

    async def forget_batches(self) -> None:
        """Call this once every reply is a checkpoint."""
        if self._prepared.prompt.deferred:
            model, turns = self._routes[0].model, range(1, self.conversation.turn + 1)
            await asyncio.to_thread(store.forget, [store.call_id(model, turn) for turn in turns])

    async def _from_batch(
        self, route: Route, request: ModelRequestContext
    ) -> ModelResponse | Refusal | Exception | None:
        if not (deferral := await Deferral.of(self._prepared, route.model)):
            return None
        name = store.call_id(route.model, self.conversation.turn + 1)
        call = await self._call(route, request, store.DEFERRED + name)
        if not (response := await deferral.reply(call, name)):
            return None
        outcome = None
        try:
            outcome = usable(route.model, response, call.cap)
        finally:
            if outcome is not response:  # each retry would get this same reply
                await asyncio.to_thread(store.discard_result, name)
        return None if isinstance(outcome, ModelUnavailable) else outcome

    async def _call(
        self, route: Route, request: ModelRequestContext, batch_key: str | None = None
    ) -> ModelCall:
        prepared, deferred = self._prepared, bool(batch_key)
        if self._shared is None:
            self._shared = await caching.shared_length(
                len(prepared.instructions), deferred=deferred
            )
        # An SDK that cannot be loaded must fail here, and so leave no reservation behind.
        request = replace(request, model=await client(route))
        request = caching.with_caching(request, shared=self._shared, deferred=deferred)
        continues = self.conversation.model == route.model
        return ModelCall(prepared.meter, route, request, self._max_tokens, continues, batch_key)

    async def _try(
        self, call: ModelCall, *, is_last: bool, in_full: bool = False
    ) -> ModelResponse | Refusal | Exception:
        if isinstance(reservation := await call.reserve(in_full=in_full), Refusal):
            return reservation
        # A model that has a fallback gets half of the time that is left, and the last gets it all.
        # `timeout` is the HTTP client's, whose default of 600 s would cut a longer time limit short.
        left = max(self._prepared.deadline - time.monotonic(), 1)
        patience = {} if is_last else {"request_timeout": left / 2}
        try:
            response = await send(call, call.settings(timeout=left + _CLIENT_SLACK, **patience))
        except api_errors.ERRORS as error:
            failure = await call.fail(reservation, error, *patience.values())
            if failure.hold:
                return Refusal("held", failure.hold.reason, failure.hold.seconds)
            assert failure.error is not None
            return failure.error
        await call.settle(reservation, response)
        if call.was_cut_by_budget(response):  # ask for the full amount, so that it raises its error
            return await self._try(call, is_last=is_last, in_full=True)
        return usable(call.route.model, response, call.cap)
