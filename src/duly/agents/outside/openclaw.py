"""OpenClaw, through `openclaw agent`, whose Gateway gives an agent its workspace and its tools."""

from itertools import chain
from typing import Any

from duly.agents.outside.report import Order, Report
from duly.ledger.spend import Use

HAS_CAP = False
INSTALL = "npm install -g openclaw"

_HEAD_START = 5  # seconds; killing the command would leave the Gateway's run going


def arguments(order: Order) -> list[str]:
    prompt = order.prompt
    options = {
        "message-file": order.message,
        "agent": prompt.agent,
        "session-key": order.session,
        "model": order.model,
        "thinking": prompt.thinking,
        "timeout": prompt.timeout and max(1, int(prompt.timeout - _HEAD_START)),
    }
    given = [(f"--{name}", str(value)) for name, value in options.items() if value]
    return ["agent", "--json", *chain.from_iterable(given)]


def is_report(value: dict[str, Any]) -> bool:
    outcome = value.get("ok") is False or value.get("status") in ("error", "timeout", "in_flight")
    return (
        outcome or "payloads" in value or "runId" in value or isinstance(value.get("result"), dict)
    )


def read(reply: dict[str, Any], model: str) -> Report:
    result = reply.get("result") or reply  # an agent that runs without the Gateway has no wrapper
    payloads, meta = result.get("payloads") or [], result.get("meta") or {}
    agent = meta.get("agentMeta") or {}
    usage = agent.get("usage") or {}
    used = "/".join(filter(None, [agent.get("provider"), agent.get("model")])) or model
    tokens_in = sum(usage.get(count) or 0 for count in ("input", "cacheRead", "cacheWrite"))
    use = Use(used, agent.get("costUsd"), tokens_in, usage.get("output") or 0)
    text = "\n\n".join(payload["text"] for payload in payloads if payload.get("text"))
    report = Report(text, [use])
    error, status = reply.get("error") or meta.get("error"), reply.get("status", "ok")
    only_errors = payloads and all(payload.get("isError") for payload in payloads)
    if error or status != "ok" or meta.get("aborted") or only_errors:
        told = error.get("message") if isinstance(error, dict) else error
        report.error = str(told or text or reply.get("summary") or status)
    return report
