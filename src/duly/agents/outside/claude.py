"""Claude Code, through `claude -p`."""

import json
from typing import Any

from duly.agents.outside.report import Order, Report
from duly.ledger.spend import Use

HAS_CAP = True
INSTALL = "npm install -g @anthropic-ai/claude-code"

_TOOLS = {
    "read": "Read,Glob,Grep",
    "write": "Write",
    "edit": "Edit",
    "exec": "Bash",
    "fetch": "WebFetch",
}
# Reading inside its folder needs no rule, and a rule for Read would open every other folder.
_RULES = {"write": "Edit(./**)", "edit": "Edit(./**)", "exec": "Bash", "fetch": "WebFetch"}
_CLOSED = "Read(./.env),Read(./.duly/**),Edit(./.env),Edit(./.duly/**)"
_INPUTS = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")


def arguments(order: Order) -> list[str]:
    prompt, tools = order.prompt, order.prompt.tool_names
    options = {
        "output-format": "json",
        "permission-mode": "dontAsk",
        "allowedTools": ",".join(dict.fromkeys(_RULES[x] for x in tools if x in _RULES)) or None,
        "disallowedTools": _CLOSED,
        "model": order.model and order.model.removeprefix("anthropic/"),
        "effort": prompt.thinking,
        "max-turns": prompt.max_turns,
        "max-budget-usd": order.usd and f"{order.usd:.6f}",
        "json-schema": order.schema and json.dumps(order.schema),
    }
    words = ["-p", "--no-session-persistence"]
    if prompt.tools != "all":  # its own settings and servers could bring others
        words.append("--strict-mcp-config")
        options |= {"tools": ",".join(_TOOLS[x] for x in tools), "setting-sources": ""}
    return words + [f"--{name}={value}" for name, value in options.items() if value is not None]


def read(result: dict[str, Any], model: str) -> Report:
    # Unlike `usage`, `modelUsage` counts its subagents too.
    uses = [
        Use(
            f"anthropic/{name}",
            used.get("costUSD"),
            sum(used.get(count, 0) for count in _INPUTS),
            used.get("outputTokens", 0),
        )
        for name, used in (result.get("modelUsage") or {}).items()
    ]
    if not uses and (usd := result.get("total_cost_usd")) != 0:
        uses = [Use(model, usd)]
    subtype = result.get("subtype")
    report = Report(result.get("structured_output", result.get("result")), uses)
    if subtype != "success" or result.get("is_error"):
        told = result.get("result") or "; ".join(map(str, result.get("errors") or ()))
        report.error, report.status = str(told or subtype), result.get("api_error_status")
        report.capped = subtype == "error_max_budget_usd"
    return report
