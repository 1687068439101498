"""One model call: reserve its worst-case cost in the budgets, send it once, and record the real cost."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any, cast

from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.settings import ModelSettings

from duly.ai import api_errors, prices
from duly.ai.api_errors import Failure, UnusableReply
from duly.ai.errors import SAY_NO_REPLY, ModelRefused, ModelUnavailable
from duly.ai.providers import Route, default_max_tokens
from duly.ai.settings import AiSettings
from duly.ai.worst_case import WorstCase
from duly.budgets.accounts import Need, Refusal, Reservation
from duly.budgets.meter import Meter
from duly.config.durations import in_words
from duly.graph.retries import RetryPolicy
from duly.ledger.spend import Use

# While other calls have the rest of a budget reserved, wait about 4.5 s before putting the step off.
_BUSY_RETRY = RetryPolicy(0.1, max_delay=2, jitter=True, max_retries=8)
_SLOW = 60  # seconds, which is about the least that a proxy or a gateway waits


@dataclass
class ModelCall:
    meter: Meter
    route: Route
    request: ModelRequestContext
    own_cap: int | None  # the `max_tokens` that the user has set
    continues: bool  # the same model gave the latest reply in its messages
    batch_key: str | None = None  # where a deferred call is kept in the ledger
    cap: int = field(init=False)  # the `max_tokens` that its reservation pays for

    def __post_init__(self) -> None:
        model, settings = self.request.model, self.request.model_settings or {}
        thinking = ((model.settings or {}) | settings).get("thinking")
        level = None if thinking is None else str(thinking or "off")
        self.max_tokens = self.own_cap or default_max_tokens(model, level)
        self._settings = self.meter.config.settings.of(AiSettings)
        self._worst = WorstCase(
            self.route,
            self.request,
            self._settings,
            self.max_tokens,
            self.continues,
            batch=bool(self.batch_key),
        )

    async def reserve(self, *, in_full: bool = False) -> Reservation | Refusal:
        """Return a refusal that is this model's own. Any other would apply to all, and is raised.

        Unless it is asked for `in_full`, the last of a budget buys a shorter reply.
        """
        route, needs, retries = self.route, self._worst.needs, 0
        asked = {unit: Need(x.most, x.most) for unit, x in needs.items()} if in_full else needs
        holds = [] if self.batch_key else [route.provider, route.model]  # batches have own limits
        while True:
            reply = await asyncio.to_thread(
                self.meter.reserve, route.model, asked, holds, route.digest, self.batch_key
            )
            if isinstance(reply, Reservation):
                self.cap, self._sent = self._worst.output_cap(reply.granted), time.monotonic()
                return reply
            if reply.kind == "held" or (reply.lasting and self.batch_key):
                return reply
            if reply.kind == "over" or reply.lasting or not _BUSY_RETRY.allows(retries):
                self.meter.raise_for(reply)
            await asyncio.sleep(_BUSY_RETRY.delay(retries))
            retries += 1

    def settings(self, **more: object) -> ModelSettings:
        """Return the request's settings, held to what has been reserved."""
        if self._worst.is_at_ceiling:
            own = cast("dict[str, Any]", self.request.model_settings or {})
            more["openrouter_provider"] = own.get("openrouter_provider", {}) | {
                "max_price": prices.CEILING
            }
        held = cast("ModelSettings", {"max_tokens": self.cap, **more})
        return (self.request.model_settings or {}) | held

    def was_cut_by_budget(self, response: ModelResponse) -> bool:
        return response.finish_reason == "length" and self.cap < self.max_tokens

    async def settle(self, reservation: Reservation, response: ModelResponse) -> None:
        uses: list[Use] | None
        if response.usage.total_tokens:
            uses = [prices.use_of(self.route.model, response.usage, self._settings)]
        else:  # the worst case stands, unless this only says that the reply is still being made
            uses = [] if response.state == "suspended" else None
        await asyncio.to_thread(self.meter.settle, reservation, uses, answered=True)

    async def fail(
        self, reservation: Reservation, error: Exception, patience: float = float("inf")
    ) -> Failure:
        """Settle a call that got no reply. `patience` is the seconds after which duly gave up."""
        failure = api_errors.classify(error, self.route)
        uses = None if failure.may_be_billed else ()
        await asyncio.to_thread(self.meter.settle, reservation, uses, hold=failure.hold)
        waited = time.monotonic() - self._sent
        if failure.may_be_billed and isinstance(failure.error, ModelUnavailable) and waited > _SLOW:
            # The model was at work, and a second request would be billed and cut off likewise.
            lost = (
                f"{failure.error} That was after {in_words(round(waited))}, so the reply may have "
                "been billed, and is not asked for again. Ask for less at a time, or defer the call."
            )
            if waited < patience:
                raise ModelRefused(lost) from error
            failure.error = UnusableReply(lost)
        return failure


def usable(model: str, response: ModelResponse, cap: int) -> ModelResponse | Exception:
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
    return response
