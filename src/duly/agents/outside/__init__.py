"""The step that hands a prompt to an outside agent, and reads its text, cost and errors."""

import hashlib
import json
import re
import shlex
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from duly.agents import holds
from duly.agents.checks import imported
from duly.agents.errors import AgentFailed, BudgetExceeded, ModelRefused
from duly.agents.meter import Meter
from duly.agents.outside import claude, openclaw
from duly.agents.outside.report import Order, Report
from duly.agents.prompts import Prompt, tier_of
from duly.agents.steps import prepare
from duly.celery.steps import step
from duly.errors import DefinitionError
from duly.ledger.spend import Hold, Need, Refusal, Unit, Use
from duly.ledger.values import as_one_value
from duly.ledger.work import Claim
from duly.policies.base import explain
from duly.policies.models import Provider
from duly.policies.reasoning import without_reasoning
from duly.runtime import commands, processes
from duly.runtime.context import current_attempt
from duly.secrets import redact

RUNNERS: dict[str, Any] = {"claude": claude, "openclaw": openclaw}
_LEAST_USD = 0.01
_NOT_STARTED = (126, 127)  # what a shell exits with
_COMPLAINED = (1, 2)
_TRIED = "models tried"
_NO_QUOTA = re.compile(
    r"(?i)credit balance|insufficient.(quota|credit)|billing|(spending|usage) limit"
)
_BAD_KEY = re.compile(r"(?i)invalid.(x-)?api.key|authentication.error|not logged in")
_RATE_LIMIT = re.compile(r"(?i)rate.limit")


@step(name="duly.agent")
def agent(*args: Any, duly_prompt: Prompt, **kwargs: Any) -> Any:
    runner = RUNNERS[duly_prompt.runner]
    prompt, meter, text = prepare(duly_prompt, as_one_value(args, kwargs))
    returns = TypeAdapter(imported(prompt.returns, "returns")) if prompt.returns else None
    model, tries = _next_model(prompt, meter)
    label = model or prompt.runner
    # Its keys and quotas are its own, and it has a set for each provider that it uses.
    provider = prompt.runner + (f":{label.partition('/')[0]}" if "/" in label else "")
    needs = _needs(meter, runner.HAS_CAP)
    reservation = meter.reserve(label, needs, [provider, f"{provider}/{label}"])
    if isinstance(reservation, Refusal):
        meter.stop(reservation)
    attempt = current_attempt()
    attempt.context.client.checkpoint(_in_any_era(attempt.claim), _TRIED, b"%d" % (tries + 1))
    usd = None if "unpriced" in needs else reservation.granted["usd"]
    try:
        ending = _run(prompt, meter, text, model, usd, returns and returns.json_schema())
    except (commands.CommandFailed, DefinitionError):
        meter.settle(reservation, ())
        raise
    if ending.status in _NOT_STARTED:
        meter.settle(reservation, ())
        raise ModelRefused(
            f"`{prompt.runner}` did not start: {ending.complaint}. Install it with "
            f"`{runner.INSTALL}`, and put it on the PATH of the workers."
        )
    reply = _json_in(ending.output, runner.is_report)
    report = _report(ending, reply, prompt.runner, label)
    hold = _hold(report, provider, label, meter.settings.providers.get(prompt.runner) or Provider())
    # If it ended before it could say what it spent, its worst case stands, as after a crash.
    untold = reply is None and ending.status not in _COMPLAINED and usd is not None
    meter.settle(reservation, None if untold else report.uses, answered=not report.error, hold=hold)
    if report.capped and usd:
        _tell_of_cap(meter, label, usd)
    return _output(report, prompt.runner, returns)


def _tell_of_cap(meter: Meter, label: str, usd: float) -> None:
    """Ask for as much again, so that the cap which was met raises its own alert and error."""
    again = meter.reserve(label, {"usd": Need(usd, usd)}, ())
    if not isinstance(again, Refusal):
        meter.settle(again, ())
    elif again.kind == "over":
        meter.stop(again)


def _next_model(prompt: Prompt, meter: Meter) -> tuple[str | None, int]:
    """An agent that failed may have acted, so a fallback waits for the job's next try."""
    attempt, tier = current_attempt(), tier_of(prompt, meter.settings)
    tries = int(attempt.context.client.recall(_in_any_era(attempt.claim), _TRIED) or 0)
    return (tier.models[tries % len(tier.models)] if tier else None), tries


def _in_any_era(claim: Claim) -> Claim:
    """A try in a new capsule forgets the step's checkpoints, but not which models have failed."""
    return claim._replace(era=0)


def _needs(meter: Meter, has_cap: bool) -> dict[Unit, Need]:
    if has_cap and (limits := [cap.limit for cap in meter.caps if cap.unit == "usd"]):
        return {"usd": Need(max(min(limits), _LEAST_USD), _LEAST_USD)}
    # With no cap there is no worst case: it may start while anything is left, at an unknown cost.
    return {"usd": Need(1e-9, 1e-9), "unpriced": Need(1, 1)}


def _run(
    prompt: Prompt, meter: Meter, text: str, model: str | None, usd: float | None, schema: Any
) -> commands.Ending:
    claim = current_attempt().claim
    session = "duly-" + hashlib.sha256(f"{claim.key} {claim.attempt}".encode()).hexdigest()[:16]
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".md") as message:
        message.write(text)
        message.flush()
        order = Order(prompt, meter.rules.root, model, Path(message.name), session, usd, schema)
        line = shlex.join(["exec", prompt.runner, *RUNNERS[prompt.runner].arguments(order)])
        return commands.run(prompt.command(line, meter.rules.root, stdin=text))


def _report(
    ending: commands.Ending, reply: dict[str, Any] | None, runner: str, label: str
) -> Report:
    told = ending.complaint or redact(ending.output).strip()[-500:] or "it printed nothing"
    failure = f"it {processes.describe_exit(ending.status)}: {told}"
    if reply is None:
        return Report(
            uses=[Use(label, None)], error=failure if ending.status else f"no JSON: {told}"
        )
    report: Report = RUNNERS[runner].read(reply, label)
    report.error = report.error or (failure if ending.status else None)
    return report


def _json_in(output: str, is_report: Callable[[dict[str, Any]], bool]) -> dict[str, Any] | None:
    """Return the last report that begins a line: plugins and hooks may print around it."""
    for start in reversed(
        [found.start(1) for found in re.finditer(r"(?m)^\ufeff?([{\[])", output)]
    ):
        with suppress(ValueError):
            value = json.JSONDecoder().raw_decode(output, start)[0]
            # Set to be verbose, Claude Code prints all of its messages, and the result last.
            value = value[-1] if isinstance(value, list) and value else value
            if isinstance(value, dict) and is_report(value):
                return value
    return None


def _hold(report: Report, provider: str, label: str, settings: Provider) -> Hold | None:
    said = report.error or ""
    if report.capped:
        return None
    if report.status == 402 or _NO_QUOTA.search(said):
        return holds.pause(provider, holds.NO_QUOTA, said, settings.probe_every)
    if report.status == 401 or _BAD_KEY.search(said):
        return holds.pause(provider, holds.BAD_KEY, said, settings.probe_every)
    if report.status == 429 or _RATE_LIMIT.search(said):
        return holds.rate_limit(f"{provider}/{label}", None)
    return None


def _output(report: Report, runner: str, returns: TypeAdapter[Any] | None) -> Any:
    if report.capped:
        raise BudgetExceeded(
            f"{runner} stopped at the spending cap that its budget left it. Raise the budget, and "
            "`duly retry` starts it again."
        )
    if report.error:
        raise AgentFailed(f"{runner} failed: {report.error}")
    try:
        if returns:
            return returns.validate_json(json.dumps(report.output))
        return without_reasoning(report.output) if isinstance(report.output, str) else report.output
    except ValidationError as error:
        raise AgentFailed(f"{runner} gave no valid answer: {explain(error, 'returns')}") from None
