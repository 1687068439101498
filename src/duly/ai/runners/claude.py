"""Claude Code, through `claude -p`."""

import json
import re
from pathlib import Path

from duly.ai import protected_paths
from duly.ai.runners import claude_settings
from duly.ai.runners.base import AgentRequest, AgentResult, Invocation, Json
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
# Or it would attach each file that the message names as @path, whatever tools it has.
_NO_ATTACHMENTS = {"CLAUDE_CODE_DISABLE_ATTACHMENTS": "1"}
_NO_MEMORY = {"CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1"}  # notes that it would keep between runs
_INPUTS = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")


def invocation(request: AgentRequest) -> Invocation:
    prompt, tools = request.prompt, request.prompt.tool_names
    options = {
        "output-format": "json",
        "permission-mode": "dontAsk",
        "allowedTools": ",".join(dict.fromkeys(_RULES[x] for x in tools if x in _RULES)) or None,
        "disallowedTools": _denied_rules(request.workspace, prompt.folder(request.workspace)),
        "model": request.model and request.model.removeprefix("anthropic/"),
        "effort": prompt.thinking,
        "max-turns": prompt.max_turns,
        "max-budget-usd": request.max_usd and f"{request.max_usd:.6f}",
        "json-schema": request.schema and json.dumps(request.schema),
    }
    flags, user = ["-p", "--no-session-persistence"], claude_settings.read(prompt)
    settings: Json = {"env": _NO_ATTACHMENTS} if request.data else {}
    if prompt.tools != "all":  # its own settings and servers could bring others
        flags.append("--strict-mcp-config")
        # It changes only a file that it has seen with Read, and a shell could read it anyway.
        tools += ["read"] * ("exec" in tools and bool({"write", "edit"} & {*tools}))
        offered = ",".join(dict.fromkeys(_TOOLS[x] for x in tools))
        options |= {"tools": offered, "setting-sources": ""}
        settings = claude_settings.kept(user) | {"env": _NO_ATTACHMENTS | _NO_MEMORY}
    options["settings"] = json.dumps(settings)
    flags += [f"--{name}={value}" for name, value in options.items() if value is not None]
    variables = claude_settings.variables(prompt, user, request.scratch)
    variables |= settings.get("env", {})  # too, since it ignores settings that have any fault
    return Invocation(
        flags, request.instructions + request.data, inherit_secrets=False, variables=variables
    )


def _denied_rules(workspace: Path, folder: Path) -> str:
    """Deny what duly's own tools are denied."""
    secret = [f"**/{name}" for name in protected_paths.SECRET_NAMES if name != ".duly"]
    secret += [_pattern(x) for x in protected_paths.secrets(workspace) if x not in folder.parents]
    defining = [_pattern(x) for x in protected_paths.definitions(workspace)]
    denied = [*(("Read", x) for x in secret), *(("Edit", x) for x in secret + defining)]
    return ",".join(f"{tool}({path}{below})" for tool, path in denied for below in ("", "/**"))


def _pattern(path: Path) -> str:
    """In a rule, //path starts at the root. A bracket would end the rule, and ? matches one."""
    return "/" + re.sub(r"[\\*\[\]()]", "?", str(path))


def is_result(value: Json) -> bool:
    return value.get("type") == "result"


def parse(reply: Json, model: str) -> AgentResult:
    # Unlike `usage`, `modelUsage` counts its subagents too.
    uses = [
        Use(
            f"anthropic/{name}",
            used.get("costUSD"),
            sum(used.get(count, 0) for count in _INPUTS),
            used.get("outputTokens", 0),
        )
        for name, used in (reply.get("modelUsage") or {}).items()
    ]
    if not uses and (usd := reply.get("total_cost_usd")) != 0:
        uses = [Use(model, usd)]
    subtype = reply.get("subtype")
    result = AgentResult(reply.get("structured_output", reply.get("result")), uses)
    if subtype != "success" or reply.get("is_error"):
        message = reply.get("result") or "; ".join(map(str, reply.get("errors") or ()))
        result.error, result.status = str(message or subtype), reply.get("api_error_status")
        result.capped = subtype == "error_max_budget_usd"
    return result
