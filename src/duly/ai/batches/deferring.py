"""A step's side of a deferred call: it reserves the cost, joins a batch, and waits with no worker."""

import asyncio
import math
from dataclasses import dataclass
from typing import Self

from pydantic import TypeAdapter
from pydantic_ai.exceptions import UserError
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models.batch import BatchRequest, BatchResult
from pydantic_core import to_json

from duly.ai import api_errors, prices
from duly.ai.batches import store
from duly.ai.calls import ModelCall
from duly.ai.preparation import PreparedPrompt
from duly.ai.settings import AiSettings
from duly.budgets.accounts import Refusal
from duly.secrets import references
from duly.worker import sampling
from duly.worker.attempt import EndAttempt
from duly.worker.context import current_attempt, current_run

RESULT = TypeAdapter(BatchResult)
_LOOK_AGAIN = 3 * 3600  # seconds. Its batch wakes it; this is in case the batch's run has failed.


@dataclass
class Deferral:
    """How long a step is willing to wait for batches."""

    deadline: tuple[float, float] | None  # when, by the ledger's clock, and after how long
    left: float = math.inf

    @classmethod
    async def of(cls, prepared: PreparedPrompt, model: str) -> Self | None:
        """Somebody is waiting for a sample or a shadow run, so those are never deferred."""
        length, run = prepared.prompt.deferred, prepared.meter.root_run
        if length and run.get("sample"):
            await asyncio.to_thread(_note_for_projection, model)
        if not length or run.get("sample") or run.get("shadow"):
            return None
        if length is True:
            return cls(None)

        def times() -> tuple[float, float]:
            now = current_attempt().context.ledger.history.now()
            return now, current_run().checkpoint("deferred since", lambda: now, returns=float)

        now, since = await asyncio.to_thread(times)
        return cls((since + length, length), since + length - now)

    async def reply(self, call: ModelCall, name: str) -> ModelResponse | None:
        """Return the batch's reply, or None if the call must be sent the ordinary way.

        Until one of those is so, it ends the attempt.
        """
        found = await asyncio.to_thread(store.find, name)
        if found.get("result") == "":
            _warn(call, "its batch gave a reply that was of no use")
            return None
        if "result" in found:
            call.cap = found["cap"]
            return _decode(call, RESULT.validate_json(references.reveal(found["result"].encode())))
        if "batch" not in found and not await self._join(call, name):
            return None
        raise _waiting(call)

    async def _join(self, call: ModelCall, name: str) -> bool:
        model, label = call.request.model, call.route.model
        if self.left <= 0 or model.batch_max_requests is None:
            _warn(call, "its deadline has passed" if self.left <= 0 else "it has no batch API")
            return False
        if isinstance(reservation := await call.reserve(), Refusal):
            call.meter.raise_for(reservation, self.left)
        try:
            encoded = await model.batch_encode(_request(call, name))
        except UserError as error:
            await asyncio.to_thread(call.meter.settle, reservation, ())
            _warn(call, str(error))
            return False
        await asyncio.to_thread(
            store.defer, name, label, encoded.group, encoded.body, call.cap, self.deadline
        )
        return True


def _note_for_projection(model: str) -> None:
    attempt, note = current_attempt(), to_json({model: prices.BATCH_SHARE})
    attempt.context.client.checkpoint(attempt.claim, sampling.DEFERRED, note)


def _request(call: ModelCall, name: str) -> BatchRequest:
    model, parameters = call.request.model, call.request.model_request_parameters
    return BatchRequest(
        custom_id=name,
        messages=model.prepare_messages(call.request.messages, parameters),
        model_settings=call.settings(),
        model_request_parameters=parameters,
    )


def _decode(call: ModelCall, result: BatchResult) -> ModelResponse | None:
    try:
        response = call.request.model.batch_decode(result, _request(call, result.custom_id))
    except api_errors.ERRORS as error:
        _warn(call, f"its batch did not answer it: {error}")
        return None
    settings = call.meter.config.settings.of(AiSettings)
    call.meter.log(prices.use_of(call.route.model, response.usage, settings, batch=True))
    return None if call.was_cut_by_budget(response) else response


def _warn(call: ModelCall, why: str) -> None:
    text = f"The call to {call.route.model} goes the ordinary way, at full price, since {why}"
    current_attempt().log.add("warning", text)


def _waiting(call: ModelCall) -> EndAttempt:
    reason = f"waiting for a batch of {call.route.model}"
    return EndAttempt(outcome="snooze", reason=reason, delay=_LOOK_AGAIN * 1000)
