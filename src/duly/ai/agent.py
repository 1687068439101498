"""The agent of prompt jobs and `ask`: pydantic-ai's loop, made durable as a user's own would be."""

import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, cast

from pydantic_ai import Agent, RunContext, UsageLimits
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.exceptions import ApprovalRequired, UnexpectedModelBehavior, UsageLimitExceeded
from pydantic_ai.messages import ModelRequest, ModelResponse, ToolCallPart, ToolReturn
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import CombinedToolset, DynamicToolset, ToolsetTool, WrapperToolset
from pydantic_core import to_json

from duly.ai import tools
from duly.ai.clients import client
from duly.ai.conversations import Conversation, Safety
from duly.ai.durability import DulyDurability
from duly.ai.errors import AgentFailed, ModelRefused, SearchRefused
from duly.ai.fallbacks import TierModel
from duly.ai.loop_detection import LoopDetector
from duly.ai.preparation import PreparedPrompt
from duly.ai.prompts import Prompt
from duly.ai.providers import routes
from duly.ai.settings import READING_TOOLS, AiSettings
from duly.budgets.meter import BudgetExceeded
from duly.errors import Skip
from duly.jobs.reasoning import without_reasoning
from duly.worker.context import current_attempt

MAX_TURNS = 50
_CORRECTIONS = 2  # further turns for a model whose answer or tool call does not validate
_MAX_RESULT_CHARACTERS = 100_000
_TOO_LONG = (
    "Error: the call was carried out, but its result has {:,} characters, and the limit is {:,}. "
    "None of it is shown. Ask for a part at a time, without repeating anything that has an effect."
)

# By default pydantic-ai prints a banner, and asks online for its latest version.
os.environ.setdefault("PYDANTIC_AI_NO_BANNER", "1")
os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")


async def run(prepared: PreparedPrompt, returns: Any, functions: list[Callable[..., Any]]) -> Any:
    prompt, tier = prepared.prompt, prepared.tier
    assert tier is not None
    if prompt.deferred:
        _require_batch_key(tier.model, prepared.settings)
    reachable, thinks = routes(tier.models, prepared.settings), prompt.thinking not in (None, "off")
    thinking = {"thinking": thinks and prompt.thinking} if prompt.thinking else {}
    model = TierModel(await client(reachable[0]), reachable, prepared, tier.max_tokens)
    settings = cast("ModelSettings", thinking)
    if returns is str and not prompt.tools and not functions:
        output = await _single_call(model, settings, prepared.message)
    else:
        output = await _loop(model, settings, prepared, returns, functions)
    await model.forget_batches()
    return _final_answer(output) if returns is str else output


def _require_batch_key(model: str, settings: AiSettings) -> None:
    """Otherwise every call would go to a fallback, at twice the price that the user expects."""
    try:
        routes([model], settings)
    except ModelRefused as error:
        raise ModelRefused(f"{error} Or remove `deferred`, so that a fallback may do.") from None


async def _single_call(model: TierModel, settings: ModelSettings, text: str) -> str | None:
    """Skip pydantic-ai's loop, which takes twice the processor time of the call."""

    async def send() -> object:
        messages = [ModelRequest.user_text_prompt(text)]
        response = await model.request(list(messages), settings, ModelRequestParameters())
        return JSON_CODEC.dump(ModelResponse, response)

    response: ModelResponse = JSON_CODEC.load(ModelResponse, await model.conversation.reply(send))
    return response.text


async def _loop(
    model: TierModel,
    settings: ModelSettings,
    prepared: PreparedPrompt,
    returns: Any,
    functions: list[Callable[..., Any]],
) -> Any:
    offered = _TextResults(CombinedToolset(await tools.toolsets(prepared, functions)))
    agent = Agent(
        model,
        name="duly",
        output_type=returns,
        model_settings=settings,
        retries=_CORRECTIONS,
        # As one toolset, so that what is recorded of a call is the text that the model gets.
        toolsets=[DynamicToolset(lambda _: offered, per_run_step=False, id="tools")],
        capabilities=[_StopLoops(), _PromptDurability(prepared.prompt, model.conversation)],
    )
    turns = prepared.prompt.max_turns or MAX_TURNS
    try:
        result = await agent.run(prepared.message, usage_limits=UsageLimits(request_limit=turns))
    except UsageLimitExceeded:
        raise AgentFailed(
            f"The model had no answer after {turns} turns. Raise `max_turns`, or ask for less."
        ) from None
    except UnexpectedModelBehavior as error:
        why = f"{error.message}: {error.__cause__}" if error.__cause__ else error.message
        raise AgentFailed(f"The model gave no valid answer. {why}") from None
    return result.output


def _final_answer(text: str | None) -> str:
    answer = without_reasoning(text or "")
    if not answer.strip():
        raise AgentFailed("The model gave its reasoning, and no answer.")
    return answer


class _PromptDurability(DulyDurability):
    """A prompt's step has one conversation, which an edit of the prompt does not start anew."""

    def __init__(self, prompt: Prompt, conversation: Conversation) -> None:
        super().__init__(harmless=prompt.harmless or set(prompt.tool_names) & set(READING_TOOLS))
        self._conversation, self._writes = conversation, "write" in prompt.tool_names

    async def conversation(self, ctx: RunContext[Any]) -> Conversation:
        return self._conversation

    def safety_of(self, tool: str) -> Safety:
        safety = super().safety_of(tool)
        return "idempotent" if safety == "acts" and self._writes and tool == "write" else safety

    def get_wrapper_model(self, model: Model) -> None:
        """A TierModel meters its own calls."""


class _TextResults(WrapperToolset[Any]):
    """Gives the model each result as text, and each error too, for it to decide what to do next."""

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> str:
        log = current_attempt().log
        try:
            result = await self.wrapped.call_tool(name, tool_args, ctx, tool)
        except (Skip, ApprovalRequired, BudgetExceeded, SearchRefused):
            raise
        except Exception as error:
            result = f"Error: {error or type(error).__name__}"
            log.add("warning", f"{name}: {result}")
        text = result if isinstance(result, str) else to_json(result, fallback=str).decode()
        if len(text) > _MAX_RESULT_CHARACTERS:  # if it were cut, the model would not know
            text = _TOO_LONG.format(len(text), _MAX_RESULT_CHARACTERS)
            log.add("warning", f"{name}: {text}")
        return text.encode(errors="backslashreplace").decode()


@dataclass
class _StopLoops(AbstractCapability[object]):
    loops: LoopDetector = field(default_factory=LoopDetector)

    async def wrap_tool_execute(
        self,
        ctx: RunContext[object],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: Any,
        handler: Callable[[Any], Awaitable[Any]],
    ) -> str | ToolReturn:
        result: str = await handler(args)
        warning = self.loops.check(call.tool_name, call.args_as_dict(), result)
        return ToolReturn(result, content=warning) if warning else result
