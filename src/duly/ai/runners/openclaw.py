"""OpenClaw, through `openclaw agent`, whose Gateway gives an agent its workspace and its tools."""

import re
from itertools import chain

from duly.ai.runners.base import AgentRequest, AgentResult, Invocation, Json
from duly.jobs.silence import is_silent
from duly.ledger.spend import Use

HAS_CAP = False
INSTALL = "npm install -g openclaw"

# Seconds by which it is told to stop early, so that it can still report what it has spent.
_TIMEOUT_MARGIN = 5
# It takes $name for an order to use that skill, unless an odd number of backslashes comes first.
_SKILL_REFERENCE = re.compile(r"(?<!\\)((?:\\\\)*)(?=\$[\w:-]*[a-z])")


def invocation(request: AgentRequest) -> Invocation:
    prompt, file = request.prompt, request.scratch / "message.md"
    data = _SKILL_REFERENCE.sub(r"\1\\", request.data)
    file.write_text(request.instructions + data, encoding="utf-8")
    options = {
        "message-file": file,
        "agent": prompt.agent,
        "session-key": request.session,
        "model": request.model,
        "thinking": prompt.thinking,
        "timeout": max(1, round(request.seconds - _TIMEOUT_MARGIN)),  # or it stops after 600 s
    }
    given = [(f"--{name}", str(value)) for name, value in options.items() if value]
    return Invocation(["agent", "--json", *chain.from_iterable(given)])


def is_result(value: Json) -> bool:
    outcome = value.get("ok") is False or value.get("status") in ("error", "timeout", "in_flight")
    return (
        outcome or "payloads" in value or "runId" in value or isinstance(value.get("result"), dict)
    )


def parse(reply: Json, model: str) -> AgentResult:
    body = reply.get("result") or reply  # an agent that runs without the Gateway has no wrapper
    payloads, meta = body.get("payloads") or [], body.get("meta") or {}
    agent = meta.get("agentMeta") or {}
    usage = agent.get("usage") or {}
    used = "/".join(filter(None, [agent.get("provider"), agent.get("model")])) or model
    tokens_in = sum(usage.get(count) or 0 for count in ("input", "cacheRead", "cacheWrite"))
    use = Use(used, agent.get("costUsd"), tokens_in, usage.get("output") or 0)
    text = "\n\n".join(payload["text"] for payload in payloads if payload.get("text"))
    result = AgentResult(text, [use])
    error, status = reply.get("error") or meta.get("error"), reply.get("status", "ok")
    only_errors = payloads and all(payload.get("isError") for payload in payloads)
    said = meta.get("finalAssistantVisibleText") or ""
    incomplete = isinstance(error, dict) and error.get("kind") == "incomplete_turn"
    if incomplete and said.strip() and is_silent(said, from_model=True):
        result.output = said  # it expects a reply to a command, and so calls NO_REPLY a failure
    elif meta.get("stopReason") == "length":
        result.error = "its reply was cut off at the model's output limit. Ask for less."
    elif error or status != "ok" or meta.get("aborted") or only_errors:
        message = error.get("message") if isinstance(error, dict) else error
        result.error = str(message or text or reply.get("summary") or status)
    return result
