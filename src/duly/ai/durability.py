"""duly as a durable engine for pydantic-ai. Prompt jobs and `ask` run on it too; see agent.py."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic_ai import AgentRunResult, RunContext
from pydantic_ai.capabilities import WrapRunHandler
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    BoundDurableOperation,
    DurabilityEngineSpec,
    DurableOperation,
    DurableOperationBackend,
    JournalOperationNamer,
    ModelRequestId,
    ToolsetCallToolId,
    durable_unit_scope,
    record_durable_unit,
    replay_scope,
)
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model
from pydantic_ai.tools import DeferredToolRequests, DeferredToolResults, ToolApproved, ToolDenied
from pydantic_core import to_json

from duly.ai import metered_models, prices
from duly.ai.conversations import NOT_RUN, Body, Conversation, Safety, conversation_of
from duly.errors import UsageError
from duly.ledger.work import ClaimLost
from duly.secrets import storable
from duly.worker.attempt import EndAttempt, current, current_function
from duly.worker.context import current_attempt

_NAMER = JournalOperationNamer("")
Operation = DurableOperation[Any, Any, Any]

prices.load()


class DulyDurability(BaseDurabilityCapability[Any]):
    """Makes a pydantic-ai agent durable: `Agent(..., name="x", capabilities=[DulyDurability()])`.

    Inside a step, each model call is held to the budgets, each model call and tool call is
    recorded, and a tool that needs approval waits in the inbox. Outside one it does nothing.

    `harmless` names the tools that change nothing outside, or is True for all. A crash may repeat
    one of those. For any other, a person is asked whether to. `name`, `models` and
    `event_stream_handler` are as in pydantic-ai's other durable engines.

    Tools run one at a time, and their results must be serializable. Give each toolset an `id`, and
    give it to the agent and not to a run. A handler that waits for a resume token is refused.
    pydantic-ai's `BatchModelRequests` waits inside the worker, and is charged only afterwards.

    With no `max_tokens` the agent gets that of a prompt job, and a reply that this cuts off fails
    the step. Caching is as for a prompt job, unless the agent has cache settings of its own. After
    a rate limit, a used-up quota or a bad key, the agent's fallbacks are tried, and then the step
    waits. A server error is retried twice, and is then raised for the step's `autoretry_for`.
    """

    engine_spec: ClassVar[DurabilityEngineSpec] = DurabilityEngineSpec(
        engine_name="duly",
        durable_unit_noun="checkpoint",
        durable_container_noun="step",
        codec=JSON_CODEC,
        journal_discovery=False,  # or a server's whole list of tools would be stored at each turn
        sequential_tools_in_durable_context=True,  # so a crash leaves at most one outcome unknown
        steps_identified_by_start_order=True,
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        control_flow_error_types=(EndAttempt, ClaimLost),
    )

    def __init__(
        self,
        *,
        harmless: bool | Collection[str] = False,
        name: str | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: Callable[..., Any] | None = None,
    ) -> None:
        if isinstance(harmless, str):
            raise UsageError(f"`harmless` is a list of tools. Write harmless=[{harmless!r}].")
        super().__init__(name=name, models=models, event_stream_handler=event_stream_handler)
        self._harmless = harmless

    @property
    def in_durable_context(self) -> bool:
        return (attempt := current.get()) is not None and not attempt.has_ended

    def get_durable_operation_backend(self) -> DurableOperationBackend[Any]:
        return _Backend(self)

    def get_wrapper_model(self, model: Model) -> Model | None:
        return metered_models.metered(model) if self.in_durable_context else None

    async def conversation(self, ctx: RunContext[Any]) -> Conversation:
        def asked() -> object:
            history = [getattr(x, "content", None) for each in ctx.messages for x in each.parts]
            return ctx.prompt, history, ctx.deps

        if current_function():
            raise UsageError(
                f"The agent {self.name!r} is run by a flow's own function, which is replayed. Run "
                "it in a step, and call that."
            )
        current_attempt().hides_secrets = True
        return await conversation_of(ctx.run_id or "", self.name, asked)

    def safety_of(self, tool: str) -> Safety:
        return "harmless" if self._harmless is True or tool in (self._harmless or ()) else "acts"

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        if not self.in_durable_context:
            return await handler()
        await self.conversation(ctx)  # now, before the run adds to its history or changes its deps
        with replay_scope():
            return await super().wrap_run(ctx, handler=handler)

    async def on_run_error(
        self, ctx: RunContext[Any], *, error: BaseException
    ) -> AgentRunResult[Any]:
        metered_models.snooze_if_held(error)
        raise error

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Put to a person the approvals that no other capability of the agent has dealt with."""
        if not self.in_durable_context:
            return None
        conversation, results = await self.conversation(ctx), DeferredToolResults()
        for call in requests.approvals:
            question = f"May {self.name} call {call.tool_name}?"
            index = _index(ctx, call.tool_call_id)
            tool = ctx.tools.get(call.tool_name)
            schema = tool.parameters_json_schema if tool else {"type": "object"}
            decision = await conversation.approval(index, question, call.args_as_dict(), schema)
            results.approvals[call.tool_call_id] = (
                ToolApproved(override_args=decision.edit)
                if decision.approved
                else ToolDenied(f"A person has refused this call. {decision.note or ''}".strip())
            )
        return results


class _Backend(DurableOperationBackend[Any]):
    def __init__(self, durability: DulyDurability) -> None:
        self._durability = durability

    def bind(self, operation: Operation) -> BoundDurableOperation[Any, Any, Any]:
        return _Recorded(self._durability, operation)

    def config_for_tool(self, operation: Operation, *, tool: object, tool_name: str) -> Any:
        return {}

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()

    def execution_attempt(self) -> int:
        return current_attempt().claim.attempt


@dataclass
class _Recorded:
    """An operation of the agent's loop, which runs only if no attempt has finished it."""

    durability: DulyDurability
    operation: Operation

    async def __call__(self, params: Any, *, config: object = None) -> Any:
        operation, executed = self.operation, False

        async def body() -> Any:
            nonlocal executed
            executed = True
            with durable_unit_scope():
                result: Any = await operation.handler(params)
            if isinstance(operation.operation_id, ModelRequestId):
                await metered_models.charge_if_unmetered(
                    conversation, getattr(result, "response", result)
                )
            return operation.result_codec.dump(result)

        if (ctx := getattr(params, "ctx", None) or params.run_context) is None:
            return await operation.handler(params)  # a cancellation, after its run has ended
        conversation = await self.durability.conversation(ctx)
        if isinstance(operation.operation_id, ModelRequestId):
            payload = await conversation.reply(body)
        elif isinstance(operation.operation_id, ToolsetCallToolId):
            payload = await self._tool(conversation, params, body)
        else:
            name = _NAMER.operation_name(operation.operation_id).lstrip("_")
            payload = await conversation.operation(name, body)
        record_durable_unit(executed=executed)
        return operation.result_codec.load(payload)

    async def _tool(self, conversation: Conversation, params: Any, body: Body) -> Any:
        """A result that is only text is stored as that text."""

        async def compact() -> Any:
            payload = await body()
            text = payload.get("result")
            return text if isinstance(text, str) and payload == _text_result(text) else payload

        arguments = to_json(params.tool_args, fallback=str).decode()
        label = f"{params.name}({storable(arguments, 200)})"
        index = _index(params.ctx, params.ctx.tool_call_id)
        stored = await conversation.tool(
            index, label, self.durability.safety_of(params.name), compact
        )
        stored = NOT_RUN if stored is None else stored
        return _text_result(stored) if isinstance(stored, str) else stored


def _text_result(text: str) -> dict[str, str]:
    return {"kind": "tool_return", "result": text}


def _index(ctx: RunContext[Any], call_id: str | None) -> int:
    """Return a tool call's place in the latest reply. One that another tool makes comes last."""
    reply = next((x for x in reversed(ctx.messages) if isinstance(x, ModelResponse)), None)
    return [*(call.tool_call_id for call in (reply.tool_calls if reply else ())), call_id].index(
        call_id
    )
