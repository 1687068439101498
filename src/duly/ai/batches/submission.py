"""Sees one batch through: closes it, submits it once, polls it, and hands out its results.

This is the one step of a run of its own, so it outlives any of the runs whose calls it carries. Each
attempt does what is due and then snoozes. Submitting is an effect, with a lookup for after a crash.
"""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import NoReturn

from pydantic_ai.exceptions import ModelHTTPError, UserError
from pydantic_ai.models import Model
from pydantic_ai.models.batch import Batch, BatchRequest, BatchResult, EncodedBatchRequest

from duly.ai import api_errors, prices
from duly.ai.batches import services, store
from duly.ai.batches.deferring import RESULT
from duly.ai.batches.store import BatchRecord, Finished
from duly.ai.clients import client
from duly.ai.providers import routes
from duly.ai.settings import AiSettings
from duly.budgets.meter import Meter
from duly.errors import DulyError
from duly.secrets import storable
from duly.secrets.references import SecretChanged
from duly.worker.attempt import EndAttempt
from duly.worker.context import current_attempt, current_run
from duly.worker.effects import NOTHING_SENT

# Seconds. A batch is polled after a tenth of its age, within these bounds.
MIN_POLL, _MAX_POLL = 2.0, 300.0
# A provider may still be taking in a request whose sender has died. It gets this long, and more
# for a large one, before a batch that is not listed counts as never made.
LISTED_WITHIN, _BYTES_A_SECOND = 30.0, 100_000
_KEEP_TRYING = 86_400  # to submit it, while the provider has no room or does not answer
_GIVE_UP = 4 * 86_400  # on hearing of it. Google takes up to 48 hours, and the others 24.
_CALLS_A_SCRIPT = 50


class _NotSent(Exception):
    """The provider has not made the batch, and may yet."""


class _Refused(_NotSent):
    """Nor will it."""


_NOT_SENT = (_NotSent, *NOTHING_SENT)


async def advance(batch: str) -> str:
    reply = await asyncio.to_thread(store.update, batch)
    if "batch" not in reply:
        return "Its calls have their results."
    record, now = reply["batch"], reply["now"]
    if not record.get("closed"):
        _snooze(f"gathering calls to {record['model']}", (reply["closes"] - now) / 1000)
    meter, current_attempt().hides_secrets = await asyncio.to_thread(Meter), True
    return await _Submission(batch, record, now, meter).advance()


@dataclass
class _Submission:
    id: str
    record: BatchRecord
    now: int
    meter: Meter

    def __post_init__(self) -> None:
        self._age = (self.now - self.record["opened"]) / 1000
        self._is_late = self.now >= self.record.get("deadline", float("inf"))
        self._settings = self.meter.config.settings.of(AiSettings)
        self._label = f"duly-{self.id}"

    async def advance(self) -> str:
        self._calls = await asyncio.to_thread(store.calls_of, self.id)
        try:
            if "sending" not in self.record:  # so that this needs neither a key nor the provider
                self._refuse_if_late()
            self._model: Model = await client(routes([self.record["model"]], self._settings)[0])
            name = await current_run().aonce(
                self._label, self._submit, returns=str, lookup=self._find, not_sent=_NOT_SENT
            )
            results = await self._results(name)
        except _Refused as refusal:
            await self._finish([_unanswered(call) for call in self._calls])
            return f"It was not sent: {refusal}"
        except Exception as error:  # whatever it is, the calls must not be left waiting for nobody
            problem = storable(str(error) or type(error).__name__, 400)
            if self._age < _GIVE_UP:
                self._wait(f"waiting to retry: {problem}")
            await self._finish([_unanswered(x)._replace(uses=None) for x in self._calls])
            raise DulyError(f"What became of the batch is not known: {problem}") from error
        answered = sum(result.status == "succeeded" for result in results.values())
        await self._finish(self._finished(call, results.get(call)) for call in self._calls)
        return f"{self.record['model']} answered {answered:,} calls in the batch {name}."

    async def _submit(self) -> str:
        """This is called only while the provider surely has no such batch."""
        if dropped := set(await asyncio.to_thread(store.abandoned, self._calls)):
            await self._finish([Finished(call, (), None) for call in dropped])
            self._calls = [call for call in self._calls if call not in dropped]
        if not self._calls:
            raise _Refused("no run waits for it any more.")
        self._refuse_if_late()
        try:
            bodies = await asyncio.to_thread(store.bodies, self._calls)
            requests = [
                EncodedBatchRequest(custom_id=call, group=self.record["group"], body=body)
                for call, body in zip(self._calls, bodies, strict=True)
            ]
            await asyncio.to_thread(store.update, self.id, sending=time.time(), missed=False)
            async with asyncio.timeout(services.CREATE_SECONDS):
                name = await services.create(self._model, self._label, requests)
        except Exception as error:
            status = services.status_of(error) or 0
            if status == 429:
                raise _NotSent(error) from error
            if isinstance(error, UserError | SecretChanged) or (
                400 <= status < 500 and status != 408
            ):
                raise _Refused(storable(str(error), 400)) from error
            raise
        await asyncio.to_thread(store.set_owner, name, self.id)
        return name

    def _refuse_if_late(self) -> None:
        if self._is_late or self._age > _KEEP_TRYING:
            raise _Refused("its time is up.")

    async def _find(self) -> str | None:
        """Return the batch that an earlier attempt made, or None once it is sure that none did."""
        if "sending" not in self.record:
            return None
        model, unsure = self._model, False
        sent = (self._label, self.record["sending"], len(self._calls))
        async for name in services.candidates(model, *sent):
            if services.has_labels(model):
                return name
            batch = await model.batch_status(self._handle(name))
            if batch.status != "ended":
                unsure |= await asyncio.to_thread(store.owner_of, name) in (None, self.id)
            elif any(x.custom_id == self._calls[0] for x in await model.batch_results(batch)):
                return name
        if unsure:  # it may be somebody else's, so it is not cancelled either
            self._wait("waiting for a batch to end, to tell whether it is this one")
        missed = self.record.get("missed", self.now)
        await asyncio.to_thread(store.update, self.id, missed=missed)
        grace = LISTED_WITHIN + self.record["bytes"] / _BYTES_A_SECOND
        if (left := grace - (self.now - missed) / 1000) > 0:
            _snooze("making sure that the provider does not have the batch", left)
        return None

    async def _results(self, name: str) -> dict[str, BatchResult]:
        model = self._model
        batch = await model.batch_status(self._handle(name))
        if batch.status == "in_progress" and (self._is_late or await self._is_abandoned()):
            batch = await model.batch_cancel(batch)
        if batch.status != "ended":
            doing = "cancelling" if batch.status == "canceling" else "waiting for"
            self._wait(f"{doing} the batch {name}, of {len(self._calls):,} calls")
        try:
            return {result.custom_id: result for result in await model.batch_results(batch)}
        except ModelHTTPError as error:
            # Google has no results for a batch that did not run to its end. The class is not public.
            if type(error).__name__ != "BatchJobError":
                raise
            return {}

    async def _is_abandoned(self) -> bool:
        return len(await asyncio.to_thread(store.abandoned, self._calls)) == len(self._calls)

    def _handle(self, name: str) -> Batch:
        return Batch(
            id=name,
            model_name=self._model.model_name,
            provider_name=self._model.system,
            group=self.record["group"],
            status="in_progress",
            created_at=datetime.fromtimestamp(self.record["opened"] / 1000, UTC),
            request_count=len(self._calls),
        )

    def _finished(self, call: str, result: BatchResult | None) -> Finished:
        """Only a call that succeeded is billed. Its step will read the reply for itself."""
        if result is None:
            return _unanswered(call)
        text = RESULT.dump_json(result)
        if result.status != "succeeded":
            return Finished(call, (), text)
        try:
            usage = self._model.batch_decode(
                result, BatchRequest(custom_id=call, messages=[])
            ).usage
        except api_errors.ERRORS:
            return Finished(call, None, text)
        use = prices.use_of(self.record["model"], usage, self._settings, batch=True)
        return Finished(call, [use] if usage.total_tokens else None, text)

    async def _finish(self, finished: Iterable[Finished]) -> None:
        """In a thread, and a few at a time, since reading thousands of replies takes seconds."""

        def finish() -> None:
            remaining = iter(finished)
            while some := list(islice(remaining, _CALLS_A_SCRIPT)):
                self.meter.save_copy(store.finish(self.id, some))

        await asyncio.to_thread(finish)

    def _wait(self, reason: str) -> NoReturn:
        deadline = (self.record.get("deadline", 0) - self.now) / 1000
        if self._is_late:  # a cancellation is polled as often as a new batch
            _snooze(reason, min(max(-deadline / 10, MIN_POLL), _MAX_POLL))
        seconds = min(max(self._age / 10, MIN_POLL), _MAX_POLL)
        _snooze(reason, min(seconds, deadline) if deadline > 0 else seconds)


def _unanswered(call: str) -> Finished:
    return Finished(call, (), RESULT.dump_json(BatchResult(custom_id=call, status="canceled")))


def _snooze(reason: str, seconds: float) -> NoReturn:
    raise EndAttempt(outcome="snooze", reason=reason, delay=round(seconds * 1000) + 1)
