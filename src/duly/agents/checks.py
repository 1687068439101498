"""What is wrong with a prompt's options, found with no key, no network and no model library."""

from pathlib import Path
from typing import Any

from kombu.utils.imports import symbol_by_name

from duly.agents.prompts import instructions, tier_of
from duly.errors import DefinitionError, suggest
from duly.policies.models import KEY_NAMES
from duly.policies.prompts import TOOLS, PromptOptions
from duly.policies.settings import Settings

MCP = "mcp:"
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_THINKING = {"duly": ("off", "minimal", *_EFFORTS), "claude": _EFFORTS}  # OpenClaw's are open-ended
_BEYOND = {
    "duly": ("agent",),
    "claude": ("agent", "max_tokens"),
    "openclaw": ("returns", "max_tokens", "max_turns"),
}


def check(options: PromptOptions, settings: Settings, root: Path, *, unattended: bool) -> None:
    runner = options.runner
    instructions(options, root)
    for option in _BEYOND[runner]:
        if getattr(options, option):
            raise _fault(option, f"runner = {runner!r} cannot honour `{option}`. Remove it.")
    levels = _THINKING.get(runner)
    if options.thinking and levels and options.thinking not in levels:
        hint = suggest(options.thinking, levels)
        raise _fault("thinking", f"thinking = {options.thinking!r} is no level of {runner}.{hint}")
    if options.returns:
        imported(options.returns, "returns")
    _check_tools(options, settings)
    if not (tier := tier_of(options, settings)) and options.fallbacks:
        raise _fault("fallbacks", "`fallbacks` follow a `model`, so give that too.")
    if tier and tier.max_tokens and "max_tokens" in _BEYOND[runner]:
        raise _fault(
            "model",
            f"runner = {runner!r} cannot honour the `max_tokens` of the tier {options.model!r}. "
            "Name the model itself, or a tier that sets none.",
        )
    for model in tier.models if tier else ():
        _check_model(model, runner, settings)
        if unattended and (pattern := settings.denial(model)):
            raise _fault(
                "model",
                f"{model} is denied to jobs that run unattended, by {pattern!r}. Choose a tier "
                "such as 'judgment', or set `deny_models` in policies/ without that pattern.",
            )


def imported(path: str, option: str) -> Any:
    """Return what "module:name" names."""
    try:
        return symbol_by_name(path)
    except Exception as error:
        raise _fault(
            option,
            f"{path!r} in `{option}` cannot be imported: {error}. Write it as 'flows.module:name'.",
        ) from None


def _check_model(model: str, runner: str, settings: Settings) -> None:
    provider, _, name = model.partition("/")
    if runner == "claude" and name and provider != "anthropic":
        raise _fault("model", f"runner = 'claude' cannot use {model}. Name a Claude model.")
    if runner != "duly":
        return
    if not name:
        hint = suggest(model, settings.tiers)
        raise _fault("model", f"{model!r} is neither a tier nor written as provider/model.{hint}")
    own = settings.providers.get(provider)
    if provider not in KEY_NAMES and not (own and own.base_url):
        if "mean" in (hint := suggest(provider, {*settings.providers, *KEY_NAMES})):
            raise _fault("model", f"{model} has no provider {provider!r}.{hint}")
        raise _fault(
            "model",
            f"{model} has no provider {provider!r}. Write 'openrouter/{model}', or give "
            f"[providers.{provider}] a base_url in policies/.",
        )


def _check_tools(options: PromptOptions, settings: Settings) -> None:
    if options.runner == "openclaw" and options.tools != "all":
        raise _fault(
            "tools",
            f"`openclaw agent` cannot be held to tools = {options.tools}. Limit the tools of the "
            'agent in OpenClaw\'s own configuration and write tools = "all" here, or remove '
            "`runner` to have duly run the prompt.",
        )
    for tool in (tool for tool in options.tool_names if tool not in TOOLS):
        if ":" not in tool:
            raise _fault(
                "tools",
                f"there is no tool {tool!r}.{suggest(tool, TOOLS)} A Python function is written "
                "'flows.module:name', and a server 'mcp:NAME'.",
            )
        if options.runner != "duly":
            raise _fault("tools", f"only duly's own runner can offer {tool!r}. Remove one of them.")
        if not tool.startswith(MCP):
            imported(tool, "tools")
        elif (server := tool.removeprefix(MCP)) not in settings.mcp:
            raise _fault("tools", f"{tool!r} needs a table [mcp.{server}] in policies/.")


def _fault(option: str, message: str) -> DefinitionError:
    error = DefinitionError(message)
    error.option = option
    return error
