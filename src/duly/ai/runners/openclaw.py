"""OpenClaw, through `openclaw agent`, whose Gateway gives an agent its workspace and its tools."""

from itertools import chain

from duly.ai.runners.base import AgentRequest, AgentResult, Invocation, Json
from duly.ledger.spend import Use

HAS_CAP = False
INSTALL = "npm install -g openclaw"

# Seconds by which it is told to stop early, so that it can still report what it has spent.
_TIMEOUT_MARGIN = 5


def invocation(request: AgentRequest) -> Invocation:
    prompt = request.prompt
    options = {
        "message-file": request.message_file,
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
    if error or status != "ok" or meta.get("aborted") or only_errors:
        message = error.get("message") if isinstance(error, dict) else error
        result.error = str(message or text or reply.get("summary") or status)
    return result
