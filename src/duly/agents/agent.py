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

from duly.agents import prices, tools
from duly.agents.calls import Answer, Call, client
from duly.agents.errors import AgentFailed
from duly.agents.meter import Meter
from duly.agents.prompts import Prompt
from duly.agents.providers import Route, routes
from duly.agents.repeats import Repeats
from duly.errors import Skip
from duly.ledger.work import ClaimLost
from duly.policies.models import Tier
from duly.policies.prompts import READING_TOOLS
from duly.policies.reasoning import without_reasoning
from duly.runtime.attempt import Pause
from duly.runtime.context import current_attempt, current_run
from duly.secrets import storable

MAX_TURNS = 50
MAX_TOKENS, MAX_TOKENS_THINKING = 8192, 20_000
_CORRECTIONS = 2  # further turns for a model whose answer or tool call does not validate
_RESULT_CHARACTERS = 100_000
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


async def run(
    prompt: Prompt,
    text: str,
    tier: Tier,
    meter: Meter,
    returns: Any,
    functions: list[Callable[..., Any]],
) -> Any:
    reachable, thinks = routes(tier.models, meter.settings), prompt.thinking not in (None, "off")
    max_tokens = tier.max_tokens or (MAX_TOKENS_THINKING if thinks else MAX_TOKENS)
    thinking = {"thinking": thinks and prompt.thinking} if prompt.thinking else {}
    model, settings = await client(reachable[0]), cast("ModelSettings", thinking)
    durable = _Durable(prompt, meter, reachable, max_tokens)
    if returns is str and not prompt.tools and not functions:
        # One call needs no loop, which would take twice as much processor time as the call.
        request = ModelRequestContext(
            model=model,
            messages=[ModelRequest.user_text_prompt(text)],
            model_settings=settings,
            model_request_parameters=ModelRequestParameters(),
        )
        return _answer_in((await durable.call(1, request)).text)
    output: Any = str | None if returns is str else returns  # to say nothing is an answer too
    agent = Agent(
        model,
        name="duly",
        output_type=output,
        model_settings=settings,
        retries=_CORRECTIONS,
        toolsets=await tools.offered(prompt, meter.rules, functions),
        capabilities=[durable],
    )
    turns = prompt.max_turns or MAX_TURNS
    try:
        # One at a time, so that a crash leaves at most one call in doubt.
        with agent.parallel_tool_call_execution_mode("sequential"):
            result = await agent.run(text, usage_limits=UsageLimits(request_limit=turns))
        return _answer_in(result.output) if returns is str else result.output
    except _Carried as carried:
        raise carried.signal from None
    except UsageLimitExceeded:
        raise AgentFailed(
            f"The model had no answer after {turns} turns. Raise `max_turns`, or ask for less."
        ) from None
    except UnexpectedModelBehavior as error:
        why = f"{error.message}: {error.__cause__}" if error.__cause__ else error.message
        raise AgentFailed(f"The model gave no valid answer. {why}") from None


async def _given(text: str) -> str:
    return text


def _answer_in(text: str | None) -> str:
    answer = without_reasoning(text or "")
    if text and text.strip() and not answer.strip():
        raise AgentFailed("The model gave its reasoning, and no answer.")
    return answer


class _Carried(Exception):
    """Takes one of the engine's signals, which are not Exceptions, through pydantic-ai's tasks."""

    def __init__(self, signal: BaseException) -> None:
        self.signal = signal


@contextmanager
def _carrying() -> Iterator[None]:
    try:
        yield
    except (Pause, ClaimLost) as signal:
        raise _Carried(signal) from None


@dataclass
class _Durable(AbstractCapability[Any]):
    prompt: Prompt
    meter: Meter
    routes: list[Route]
    max_tokens: int
    last: Answer | None = None
    repeats: Repeats = field(default_factory=Repeats)

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, handler: Any
    ) -> ModelResponse:
        with _carrying():
            return await self.call(ctx.run_step, request_context)

    async def call(self, turn: int, request: ModelRequestContext) -> ModelResponse:
        async def make() -> str:
            answer = await Call(self.meter, request, self.max_tokens, self.last).make(self.routes)
            return _ANSWER.dump_json(answer).decode()

        text = await current_run().acheckpoint(f"model {turn}", make, returns=str)
        self.last = _ANSWER.validate_json(text)
        return self.last.response

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        handler: Callable[[Any], Awaitable[Any]],
    ) -> str | ToolReturn:
        result = await self._result(ctx, call, partial(handler, args))
        warning = self.repeats.note(call.tool_name, call.args_as_dict(), result)
        return ToolReturn(result, content=warning) if warning else result

    async def _result(
        self, ctx: RunContext[Any], call: ToolCallPart, execute: Callable[[], Awaitable[Any]]
    ) -> str:
        run, attempt, name = current_run(), current_attempt(), call.tool_name
        place = f"tool {ctx.run_step}.{self._place(call)}"
        words = f"{name}({storable(call.args_as_json_str(), 200)})"

        async def use() -> str:
            attempt.log.add("info", words)
            try:
                result = await execute()
            except Skip:
                raise
            except Exception as error:  # it has ended, and the model decides what follows from that
                result = f"Error: {error or type(error).__name__}"
                attempt.log.add("warning", f"{name}: {result}")
            text = result if isinstance(result, str) else to_json(result, fallback=str).decode()
            if len(text) > _RESULT_CHARACTERS:  # the model would take a part for the whole
                text = _TOO_LONG.format(len(text), _RESULT_CHARACTERS)
                attempt.log.add("warning", f"{name}: {text}")
            return text.encode(errors="backslashreplace").decode()

        built_in = name in self.prompt.tool_names
        with _carrying():
            if self.prompt.harmless or (built_in and name in READING_TOOLS):
                return await run.acheckpoint(place, use, returns=str)
            # A step that is run anew, in a later era, has a new conversation and calls of its own.
            # What is redacted can change between attempts, and the key must not.
            words = await run.acheckpoint(f"{place} call", lambda: _given(words), returns=str)
            key = f"{words}, {place} of {run.key}/{attempt.claim.era}"
            repeatable = built_in and name == "write"
            result: str | None = await run.aonce(key, use, returns=str, idempotent=repeatable)
        return _NOT_RUN if result is None else result

    def _place(self, call: ToolCallPart) -> int:
        assert self.last is not None
        return [each.tool_call_id for each in self.last.response.tool_calls].index(
            call.tool_call_id
        )
