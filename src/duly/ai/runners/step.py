"""The step that hands a prompt to an outside agent, and reads its text, cost and errors."""

import hashlib
import json
import re
import shlex
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from duly.ai import cooldowns
from duly.ai.errors import SAY_NO_REPLY, AgentFailed, ModelRefused
from duly.ai.preparation import PreparedPrompt, prepare
from duly.ai.prompts import Prompt
from duly.ai.runners import claude, openclaw
from duly.ai.runners.base import AgentRequest, AgentResult, Json, Runner
from duly.ai.settings import Provider
from duly.budgets.accounts import Hold, Need, Refusal, Unit
from duly.budgets.meter import BudgetExceeded, Meter
from duly.celery.steps import step
from duly.config.base import explain
from duly.config.imports import import_object
from duly.errors import DefinitionError
from duly.jobs.reasoning import without_reasoning
from duly.jobs.silence import is_silent
from duly.ledger.spend import Use
from duly.ledger.values import as_one_value
from duly.secrets import redact
from duly.worker import commands, processes
from duly.worker.context import current_attempt

RUNNERS: dict[str, Runner] = {"claude": claude, "openclaw": openclaw}
_MIN_USD = 0.01
_NOT_STARTED = (126, 127)  # a shell's exit statuses
_OWN_ERROR = (1, 2)  # the exit statuses of an agent that stops by itself, with an error
_TRIES_CHECKPOINT, _ANSWER = "models tried", "response"
_NO_QUOTA = re.compile(
    r"(?i)credit balance|insufficient.(quota|credit)|billing|(spend(ing)?|usage) limit|hit your .*limit"
)
_BAD_KEY = re.compile(r"(?i)invalid.(x-)?api.key|authentication.(error|failed)|not logged in")
_RATE_LIMIT = re.compile(r"(?i)rate.limit")


@step(name="duly.agent")
def outside_agent(*args: Any, duly_prompt: Prompt, **kwargs: Any) -> Any:
    prepared = prepare(duly_prompt, as_one_value(args, kwargs))
    prompt, tier, meter = prepared.prompt, prepared.tier, prepared.meter
    runner, attempt = RUNNERS[prompt.runner], current_attempt()
    returns = TypeAdapter(import_object(prompt.returns, "returns")) if prompt.returns else None
    # An agent that failed may have acted, so a fallback model waits for the job's next try. The count
    # is kept under generation 0, since a try in a new capsule does not see the last one's checkpoints.
    client, claim = attempt.context.client, attempt.claim._replace(input_generation=0)
    tries = int(client.read_checkpoint(claim, _TRIES_CHECKPOINT) or 0)
    model = tier.models[tries % len(tier.models)] if tier else None
    label = model or prompt.runner
    # The agent has its own key and quota with each provider, and so its own cooldowns.
    provider = prompt.runner + (f":{label.partition('/')[0]}" if "/" in label else "")
    needs = _needs(meter, runner.HAS_CAP)
    reservation = meter.reserve(label, needs, [provider, f"{provider}/{label}"])
    if isinstance(reservation, Refusal):
        meter.raise_for(reservation)
    client.checkpoint(claim, _TRIES_CHECKPOINT, b"%d" % (tries + 1))
    usd = None if "unpriced" in needs else reservation.granted["usd"]
    schema = returns.json_schema() if returns else None
    try:
        process = _run(prepared, model, usd, schema and _as_object(schema))
    except (commands.CommandFailed, DefinitionError):
        meter.settle(reservation, ())
        raise
    if process.status in _NOT_STARTED:
        meter.settle(reservation, ())
        raise ModelRefused(
            f"`{prompt.runner}` did not start: {process.last_error}. Install it with "
            f"`{runner.INSTALL}`, and put it on the PATH of the workers."
        )
    reply = _find_reply(process.output, runner)
    result = _result(process, reply, runner, label)
    probe_every = (prepared.settings.providers.get(prompt.runner) or Provider()).probe_every
    hold = _cooldown(result, provider, label, probe_every)
    # If it died before it could say what it spent, charge the whole reservation, as after a crash.
    died = reply is None and process.status not in _OWN_ERROR and usd is not None
    meter.settle(reservation, None if died else result.uses, answered=not result.error, hold=hold)
    if result.capped and usd:
        _raise_budget_error(meter, label, usd)
    if schema and schema.get("type") != "object" and isinstance(result.output, dict):
        result.output = result.output.get(_ANSWER)
    return _output(result, prompt.runner, returns)


def _raise_budget_error(meter: Meter, label: str, usd: float) -> None:
    """Reserve as much again, so that the budget which ran out raises its own alert and error."""
    again = meter.reserve(label, {"usd": Need(usd, usd)}, ())
    if not isinstance(again, Refusal):
        meter.settle(again, ())
    elif again.kind == "over":
        meter.raise_for(again)


def _needs(meter: Meter, has_cap: bool) -> dict[Unit, Need]:
    if has_cap and (limits := [cap.limit for cap in meter.caps if cap.unit == "usd"]):
        return {"usd": Need(max(min(limits), _MIN_USD), _MIN_USD)}
    # With no cap there is no worst case: it may start while anything is left, at an unknown cost.
    return {"usd": Need(1e-9, 1e-9), "unpriced": Need(1, 1)}


def _run(
    prepared: PreparedPrompt, model: str | None, usd: float | None, schema: Json | None
) -> commands.CommandResult:
    prompt, root, claim = prepared.prompt, prepared.root, current_attempt().claim
    session = "duly-" + hashlib.sha256(f"{claim.key} {claim.attempt}".encode()).hexdigest()[:16]
    told, data = prepared.instructions, prepared.message.removeprefix(prepared.instructions)
    seconds = prepared.deadline - time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        request = AgentRequest(
            prompt, root, model, told, data, Path(folder), seconds, session, usd, schema
        )
        call = RUNNERS[prompt.runner].invocation(request)
        line = shlex.join(["exec", prompt.runner, *call.arguments])
        command = prompt.command(line, root, stdin=call.stdin, inherit_secrets=call.inherit_secrets)
        return commands.run(command, call.variables)


def _as_object(schema: Json) -> Json:
    """The answer comes as a tool's arguments, which must be an object, so any other is put in one."""
    if schema.get("type") == "object":
        return schema
    inner = {name: value for name, value in schema.items() if name != "$defs"}
    outer = {"type": "object", "properties": {_ANSWER: inner}, "required": [_ANSWER]}
    return outer | {"$defs": schema.get("$defs", {})}


def _result(
    process: commands.CommandResult, reply: Json | None, runner: Runner, label: str
) -> AgentResult:
    detail = process.last_error or redact(process.output).strip()[-500:] or "it printed nothing"
    failure = f"it {processes.describe_exit(process.status)}: {detail}" if process.status else None
    if reply is None:
        return AgentResult(uses=[Use(label, None)], error=failure or f"no JSON: {detail}")
    result = runner.parse(reply, label)
    # OpenClaw exits with 1 after NO_REPLY.
    if not (result.output and is_silent(result.output, from_model=True)):
        result.error = result.error or failure
    return result


def _find_reply(output: str, runner: Runner) -> Json | None:
    """Return the last JSON result that begins a line: the agent's plugins may print around it."""
    for found in reversed(list(re.finditer(r"(?m)^\ufeff?([{\[])", output))):
        with suppress(ValueError):
            value = json.JSONDecoder().raw_decode(output, found.start(1))[0]
            # Set to be verbose, Claude Code prints all of its messages, and the result last.
            value = value[-1] if isinstance(value, list) and value else value
            if isinstance(value, dict) and runner.is_result(value):
                return value
    return None


def _cooldown(result: AgentResult, provider: str, label: str, probe_every: float) -> Hold | None:
    message = result.error or ""
    if result.capped:
        return None
    if result.status == 402 or _NO_QUOTA.search(message):
        return cooldowns.pause(provider, cooldowns.NO_QUOTA, message, probe_every)
    if result.status == 401 or _BAD_KEY.search(message):
        return cooldowns.pause(provider, cooldowns.BAD_KEY, message, probe_every)
    if result.status == 429 or _RATE_LIMIT.search(message):
        return cooldowns.rate_limit(f"{provider}/{label}", None)
    return None


def _output(result: AgentResult, runner: str, returns: TypeAdapter[Any] | None) -> Any:
    if result.capped:
        raise BudgetExceeded(
            f"{runner} stopped at the spending cap that its budget left it. Raise the budget, and "
            "`duly retry` starts it again."
        )
    if result.error:
        raise AgentFailed(f"{runner} failed: {result.error}")
    try:
        if returns:
            return returns.validate_json(json.dumps(result.output))
    except ValidationError as error:
        raise AgentFailed(f"{runner} gave no valid answer: {explain(error, 'returns')}") from None
    output = without_reasoning(result.output) if isinstance(result.output, str) else result.output
    if output is None or not str(output).strip():
        raise AgentFailed(f"{runner} gave an empty reply. {SAY_NO_REPLY}")
    return output
