"""Sends a model's text to those who stream its run. A flow that nobody streams makes plain requests."""

import asyncio
from dataclasses import replace

from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.exceptions import ModelRequestRejectedError
from pydantic_ai.messages import (
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
)
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.settings import ModelSettings

from duly.jobs.reasoning import without_reasoning
from duly.worker.context import current_attempt
from duly.worker.updates import TextWriter

_TAG_LENGTH = 40  # characters, within which a reply shows whether it opens with reasoning


async def request(
    model: Model, context: ModelRequestContext, settings: ModelSettings
) -> ModelResponse:
    if await _is_streamed():
        try:
            return await _stream(model, context, settings)
        except ModelRequestRejectedError as error:
            # Some models and accounts may not stream, and a reader must not fail their runs.
            if error.in_stream or "stream" not in f"{error} {error.body}".lower():
                raise
    response = await model_request(
        model,
        context.messages,
        model_settings=settings,
        model_request_parameters=context.model_request_parameters,
    )
    if response.text and await _is_streamed():  # a reader may have come meanwhile
        _Answer().write(response.text, last=True)
    return response


async def _is_streamed() -> bool:
    attempt = current_attempt()
    return await asyncio.to_thread(attempt.context.ledger.updates.is_streamed, attempt.claim.run)


async def _stream(
    model: Model, context: ModelRequestContext, settings: ModelSettings
) -> ModelResponse:
    answer, parameters = _Answer(), context.model_request_parameters
    async with model_request_stream(
        model, context.messages, model_settings=settings, model_request_parameters=parameters
    ) as stream:
        async for event in stream:
            match event:
                case PartStartEvent(part=TextPart(content=text)):
                    answer.write(text)
                case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                    answer.write(text)
    # A proxy may end a stream early and cleanly, and half of a reply must not pass for all of it.
    # pydantic-ai makes up a finish reason for the chat API, whose usage comes at the very end.
    response = stream.get()
    is_counted = response.finish_reason and response.usage.output_tokens
    if not (is_counted or "finish_reason" in (response.provider_details or {})):
        return replace(response, finish_reason="error")
    answer.write("", last=True)
    return response


class _Answer:
    """Leaves out the reasoning that some servers put at the start of the text."""

    def __init__(self) -> None:
        self._writer = TextWriter(current_attempt().updates)
        self._start: str | None = ""  # until the answer has begun

    def write(self, text: str, *, last: bool = False) -> None:
        if self._start is not None:
            start = self._start = (self._start + text).lstrip()
            # Only a closing tag ends the reasoning, so a long one is not searched at every piece.
            is_short = len(start) - len(text) < _TAG_LENGTH
            if not (last or is_short or "/" in start[-len(text) - _TAG_LENGTH :]):
                return
            text = without_reasoning(start)
            if not last and (not text or (text[0] in "<[" and len(text) < _TAG_LENGTH)):
                return
            self._start = None
        self._writer.write(text, last=last)
