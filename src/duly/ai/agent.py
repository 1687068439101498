"""duly's own agent: pydantic-ai's loop, in which every model call and tool call is a checkpoint.

An attempt starts the loop from its beginning, and the ledger answers the calls that have finished.
"""

import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from pydantic import TypeAdapter
from pydantic_ai import Agent, RunContext, UsageLimits
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import UnexpectedModelBehavior, UsageLimitExceeded
from pydantic_ai.messages import ModelRequest, ModelResponse, ToolCallPart, ToolReturn
from pydantic_ai.models import ModelRequestContext, ModelRequestParameters
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition
from pydantic_core import to_json

from duly.ai import prices, tools
from duly.ai.calls import Answer, ModelCall, client
from duly.ai.errors import AgentFailed
from duly.ai.loop_detection import LoopDetector
from duly.ai.preparation import PreparedPrompt
from duly.ai.providers import Route, routes
from duly.ai.settings import READING_TOOLS
from duly.errors import Skip
from duly.jobs.reasoning import without_reasoning
from duly.ledger.work import ClaimLost
from duly.secrets import storable
from duly.worker.attempt import EndAttempt
from duly.worker.context import current_attempt, current_run

MAX_TURNS = 50
_CORRECTIONS = 2  # further turns for a model whose answer or tool call does not validate
_MAX_RESULT_CHARACTERS = 100_000
_NOT_RUN = "This call has no result: a person chose not to repeat it, or the run is only a sample."
_TOO_LONG = (
    "Error: the call was carried out, but its result has {:,} characters, and the limit is {:,}. "
    "None of it is shown. Ask for a part at a time, without repeating anything that has an effect."
)
_ANSWER = TypeAdapter(Answer)

# By default pydantic-ai prints a banner, and asks online for its latest version.
os.environ.setdefault("PYDANTIC_AI_NO_BANNER", "1")
os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")
prices.load()


async def run(prepared: PreparedPrompt, returns: Any, functions: list[Callable[..., Any]]) -> Any:
    prompt, text, tier = prepared.prompt, prepared.message, prepared.tier
    assert tier is not None
    reachable, thinks = routes(tier.models, prepared.settings), prompt.thinking not in (None, "off")
    thinking = {"thinking": thinks and prompt.thinking} if prompt.thinking else {}
    model, settings = await client(reachable[0]), cast("ModelSettings", thinking)
    checkpointing = _Checkpointing(prepared, reachable)
    if returns is str and not prompt.tools and not functions:
        # A single call skips pydantic-ai's loop, which takes twice the processor time of the call.
        request = ModelRequestContext(
            model=model,
            messages=[ModelRequest.user_text_prompt(text)],
            model_settings=settings,
            model_request_parameters=ModelRequestParameters(),
        )
        return _final_answer((await checkpointing.call(1, request)).text)
    agent = Agent(
        model,
        name="duly",
        output_type=returns,
        model_settings=settings,
        retries=_CORRECTIONS,
        toolsets=await tools.toolsets(prepared, functions),
        capabilities=[checkpointing],
    )
    turns = prompt.max_turns or MAX_TURNS
    try:
        # One at a time, so that after a crash at most one call has an unknown outcome.
        with agent.parallel_tool_call_execution_mode("sequential"):
            result = await agent.run(text, usage_limits=UsageLimits(request_limit=turns))
        return _final_answer(result.output) if returns is str else result.output
    except _WrappedSignal as wrapped:
        raise wrapped.signal from None
    except UsageLimitExceeded:
        raise AgentFailed(
            f"The model had no answer after {turns} turns. Raise `max_turns`, or ask for less."
        ) from None
    except UnexpectedModelBehavior as error:
        why = f"{error.message}: {error.__cause__}" if error.__cause__ else error.message
        raise AgentFailed(f"The model gave no valid answer. {why}") from None


async def _constant(text: str) -> str:
    return text


def _final_answer(text: str | None) -> str:
    answer = without_reasoning(text or "")
    if not answer.strip():
        raise AgentFailed("The model gave its reasoning, and no answer.")
    return answer


class _WrappedSignal(Exception):
    """The engine's control flow uses BaseExceptions, which must be wrapped to pass pydantic-ai's tasks."""

    def __init__(self, signal: BaseException) -> None:
        self.signal = signal


@contextmanager
def _wrapping_signals() -> Iterator[None]:
    try:
        yield
    except (EndAttempt, ClaimLost) as signal:
        raise _WrappedSignal(signal) from None


@dataclass
class _Checkpointing(AbstractCapability[object]):
    prepared: PreparedPrompt
    routes: list[Route]
    last: Answer | None = None
    loops: LoopDetector = field(default_factory=LoopDetector)

    async def wrap_model_request(
        self, ctx: RunContext[object], *, request_context: ModelRequestContext, handler: object
    ) -> ModelResponse:
        with _wrapping_signals():
            return await self.call(ctx.run_step, request_context)

    async def call(self, turn: int, request: ModelRequestContext) -> ModelResponse:
        async def make() -> str:
            call = ModelCall(self.prepared, request, self.last)
            return _ANSWER.dump_json(await call.make(self.routes)).decode()

        text = await current_run().acheckpoint(f"model {turn}", make, returns=str)
        self.last = _ANSWER.validate_json(text)
        return self.last.response

    async def wrap_tool_execute(
        self,
        ctx: RunContext[object],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        handler: Callable[[Any], Awaitable[Any]],
    ) -> str | ToolReturn:
        result = await self._result(ctx, call, partial(handler, args))
        warning = self.loops.check(call.tool_name, call.args_as_dict(), result)
        return ToolReturn(result, content=warning) if warning else result

    async def _result(
        self, ctx: RunContext[object], call: ToolCallPart, execute: Callable[[], Awaitable[Any]]
    ) -> str:
        run, attempt, name = current_run(), current_attempt(), call.tool_name
        checkpoint = f"tool {ctx.run_step}.{self._index(call)}"
        label = f"{name}({storable(call.args_as_json_str(), 200)})"

        async def use_tool() -> str:
            attempt.log.add("info", label)
            try:
                result = await execute()
            except Skip:
                raise
            except Exception as error:  # the model is told, and decides what to do next
                result = f"Error: {error or type(error).__name__}"
                attempt.log.add("warning", f"{name}: {result}")
            text = result if isinstance(result, str) else to_json(result, fallback=str).decode()
            if len(text) > _MAX_RESULT_CHARACTERS:  # if it were cut, the model would not know
                text = _TOO_LONG.format(len(text), _MAX_RESULT_CHARACTERS)
                attempt.log.add("warning", f"{name}: {text}")
            return text.encode(errors="backslashreplace").decode()

        prompt = self.prepared.prompt
        built_in = name in prompt.tool_names
        with _wrapping_signals():
            if prompt.harmless or (built_in and name in READING_TOOLS):
                return await run.acheckpoint(checkpoint, use_tool, returns=str)
            # The label is part of the effect's key. It is stored, since what is redacted from it can
            # change between attempts. A step whose input is made anew has a new conversation, and so
            # needs new keys.
            label = await run.acheckpoint(
                f"{checkpoint} call", lambda: _constant(label), returns=str
            )
            key = f"{label}, {checkpoint} of {run.key}/{attempt.claim.input_generation}"
            repeatable = built_in and name == "write"
            result: str | None = await run.aonce(key, use_tool, returns=str, idempotent=repeatable)
        return _NOT_RUN if result is None else result

    def _index(self, call: ToolCallPart) -> int:
        assert self.last is not None
        return [each.tool_call_id for each in self.last.response.tool_calls].index(
            call.tool_call_id
        )
