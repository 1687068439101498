"""Claude Code, through `claude -p`."""

import json
from pathlib import Path
from typing import Any

from duly.agents import bounds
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
_INPUTS = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")


def arguments(order: Order) -> list[str]:
    prompt, tools = order.prompt, order.prompt.tool_names
    options = {
        "output-format": "json",
        "permission-mode": "dontAsk",
        "allowedTools": ",".join(dict.fromkeys(_RULES[x] for x in tools if x in _RULES)) or None,
        "disallowedTools": _closed(order.workspace, prompt.folder(order.workspace)),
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


def _closed(workspace: Path, folder: Path) -> str:
    """Deny what duly's own tools are denied. In a rule, //path starts at the file system's root."""
    secret = [f"**/{name}" for name in bounds.SECRET_NAMES if name != ".duly"]
    secret += [f"/{x}" for x in bounds.secret_places(workspace) if x not in folder.parents]
    defining = [f"/{place}" for place in bounds.defining_places(workspace)]
    denied = [*(("Read", x) for x in secret), *(("Edit", x) for x in secret + defining)]
    return ",".join(f"{tool}({path}{below})" for tool, path in denied for below in ("", "/**"))


def is_report(value: dict[str, Any]) -> bool:
    return value.get("type") == "result"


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
