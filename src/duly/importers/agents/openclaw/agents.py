"""What an OpenClaw job takes from its agent in `openclaw.json`: a workspace, models and tools."""

from collections.abc import Iterator
from typing import Any

from duly.importers.agents import prompts
from duly.importers.agents.installation import Installation, in_workspace, within, words
from duly.importers.agents.openclaw.models import Automation, Payload
from duly.importers.entry import Entry

_TOOLS = {
    **{name: name for name in ("read", "write", "edit", "exec")},
    "apply_patch": "write edit",
    "bash": "exec",
    "process": "",  # it only manages what `exec` has started
    "web_fetch": "fetch",
    "web_search": "search",
    "?*_web_fetch": "fetch",  # a plug-in's
    "?*_web_search": "search",
    "group:fs": "read write edit",
    "group:runtime": "exec",
    "group:web": "fetch search",
    "group:openclaw": "fetch search",  # all that is built in, but for files and the shell
}
# Denying `apply_patch` or a plug-in's tool takes nothing away, since another does the same.
_DENIABLE = {key: x for key, x in _TOOLS.items() if key != "apply_patch" and "*" not in key}
_PROFILES_WITHOUT_TOOLS = ("minimal", "messaging")
_NICKNAMES = {  # that OpenClaw has built in
    "opus": "anthropic/claude-opus-5",
    "sonnet": "anthropic/claude-sonnet-5",
    "gpt": "openai/gpt-5.4",
    "gpt-mini": "openai/gpt-5.4-mini",
    "gpt-nano": "openai/gpt-5.4-nano",
    "gemini": "google/gemini-3.1-pro-preview",
    "gemini-flash": "google/gemini-3-flash-preview",
    "gemini-flash-lite": "google/gemini-3.1-flash-lite",
}


def options(
    job: Automation, tools: list[str] | None, claw: Installation, entry: Entry
) -> dict[str, object]:
    """Return the options with which duly's own runner stands in for the job's agent."""
    id, defaults = job.agent_id or "main", claw.setting("agents", "defaults")
    agent = _agent(claw, id)
    named = agent.get("workspace") or (within(defaults, "workspace") if id == "main" else None)
    usual = claw.home / ("workspace" if id == "main" else f"workspace-{id}")
    place = in_workspace(named and str(named), usual, shared=claw.home / "skills")
    if id != "main" and not agent:
        entry.notes.append(f"It ran as the agent {id!r}, whose settings were not found.")
    entry.incidental |= {*place} | (set() if job.payload.model else {"model", "fallbacks"})
    found = _models(job.payload, agent.get("model") or within(defaults, "model"), claw, entry)
    found["thinking"] = prompts.thinking(job.payload.thinking, entry)
    withheld = set(_withheld(claw.setting("tools"), agent.get("tools")))
    found["tools"] = given = prompts.tools(tools, _TOOLS, withheld, entry)
    sandbox = within(agent, "sandbox", "mode") or within(defaults, "sandbox", "mode")
    security = within(agent, "tools", "exec", "security") or claw.text("tools", "exec", "security")
    if "exec" in given and (sandbox in ("all", "non-main") or security == "allowlist"):
        entry.notes.append(
            'Its shell had a sandbox or an allowlist, and now has neither. Take "exec" out of its '
            "`tools` unless you trust it with this host."
        )
    return found | place


def _agent(claw: Installation, id: str) -> dict[str, Any]:
    """Agents are a table by id, and were a list."""
    table, listed = claw.setting("agents", "entries"), claw.setting("agents", "list")
    agents = list(table.items()) if isinstance(table, dict) else []
    agents += [(within(x, "id"), x) for x in listed] if isinstance(listed, list) else []
    own = (x for name, x in agents if str(name).lower() == id and isinstance(x, dict))
    return next(({"id": id} | x for x in own), {})


def _withheld(shared: object, own: object) -> Iterator[str]:
    """An agent's profile replaces the shared one. Each list, of either, only takes tools away."""
    also = words(within(own, "alsoAllow") or within(shared, "alsoAllow"))
    if (within(own, "profile") or within(shared, "profile")) in _PROFILES_WITHOUT_TOOLS:
        yield from set(prompts.ALL_TOOLS) - prompts.matching(also, _TOOLS)
    for policy in (shared, own):
        if allowed := words(within(policy, "allow")):
            yield from set(prompts.ALL_TOOLS) - prompts.matching([*allowed, *also], _TOOLS)
        yield from prompts.matching(words(within(policy, "deny")), _DENIABLE)
        yield from ["exec"] * (within(policy, "exec", "security") == "deny")
        yield from (x for x in ("fetch", "search") if within(policy, "web", x, "enabled") is False)


def _models(payload: Payload, usual: object, claw: Installation, entry: Entry) -> dict[str, object]:
    def provider(name: str) -> dict[str, str | None]:
        is_anthropic = claw.text("models", "providers", name, "api") == "anthropic-messages"
        url = claw.text("models", "providers", name, "baseUrl")
        return {"base_url": url, "api": "anthropic" if is_anthropic else None}

    def model(given: object) -> str | None:
        prefix, _, name = nicknames.get(str(given).lower(), str(given)).partition("/")
        return prompts.model(prefix if name else None, name or prefix, entry, provider)

    known = claw.setting("agents", "defaults", "models")
    nicknames = _NICKNAMES | {
        str(claw.text("agents", "defaults", "models", name, "alias")).lower(): name
        for name in (known if isinstance(known, dict) else ())
    }
    defaults = usual if isinstance(usual, dict) else {"primary": usual}
    first = payload.model or defaults.get("primary")
    # A job with a model of its own has not agreed to the agent's fallbacks.
    others = payload.fallbacks or (None if payload.model else defaults.get("fallbacks"))
    fallbacks = list(filter(None, map(model, others))) if isinstance(others, list) else None
    return {"model": model(first) if first else None, "fallbacks": fallbacks or None}
