"""Checks a prompt's options. It needs no key, no network and no model library."""

from pathlib import Path

from duly.ai import skills
from duly.ai.prompts import instructions, tier_of
from duly.ai.settings import KEY_NAMES, SEARCH, TOOLS, AiSettings, PromptOptions
from duly.config.imports import import_object
from duly.errors import DefinitionError, suggest

MCP = "mcp:"
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_THINKING = {"duly": ("off", "minimal", *_EFFORTS), "claude": _EFFORTS}  # OpenClaw's are open-ended
_BATCH_APIS = {"openai": "responses", "anthropic": "anthropic", "google": "google"}
_UNSUPPORTED = {
    "duly": ("agent",),
    "claude": ("agent", "deferred", "max_tokens", "skills"),
    "openclaw": ("deferred", "returns", "max_tokens", "max_turns", "skills"),
}


def check(options: PromptOptions, settings: AiSettings, root: Path, *, unattended: bool) -> None:
    runner = options.runner
    instructions(options, root)
    for option in _UNSUPPORTED[runner]:
        if getattr(options, option):
            raise DefinitionError(
                f"runner = {runner!r} cannot honour `{option}`. Remove it.", option=option
            )
    levels = _THINKING.get(runner)
    if options.thinking and levels and options.thinking not in levels:
        hint = suggest(options.thinking, levels)
        raise DefinitionError(
            f"thinking = {options.thinking!r} is no level of {runner}.{hint}", option="thinking"
        )
    if options.returns:
        import_object(options.returns, "returns")
    _check_tools(options, settings)
    skills.find(options.skills, root)
    if not (tier := tier_of(options, settings)) and options.fallbacks:
        raise DefinitionError("`fallbacks` follow a `model`, so give that too.", option="fallbacks")
    if tier and tier.max_tokens and "max_tokens" in _UNSUPPORTED[runner]:
        raise DefinitionError(
            f"runner = {runner!r} cannot honour the `max_tokens` of the tier {options.model!r}. "
            "Name the model itself, or a tier that sets none.",
            option="model",
        )
    if tier and options.deferred:
        _check_model(tier.model, runner, settings)
        _check_batches(tier.model, settings)
    for model in tier.models if tier else ():
        _check_model(model, runner, settings)
        if unattended and (pattern := settings.denied_by(model)):
            raise DefinitionError(
                f"{model} is denied to jobs that run unattended, by {pattern!r}. Choose a tier "
                "such as 'judgment', or set `deny_models` in policies/ without that pattern.",
                option="model",
            )


def _check_batches(model: str, settings: AiSettings) -> None:
    provider = model.partition("/")[0]
    api = (own := settings.providers.get(provider)) and own.api
    if (api or _BATCH_APIS.get(provider)) not in _BATCH_APIS.values():
        raise DefinitionError(
            f"{model} cannot be deferred, since duly uses only the batch APIs of openai/, "
            "anthropic/ and google/. Choose one of their models, or remove `deferred`.",
            option="deferred",
        )


def _check_model(model: str, runner: str, settings: AiSettings) -> None:
    provider, _, name = model.partition("/")
    if runner == "claude" and name and provider != "anthropic":
        raise DefinitionError(
            f"runner = 'claude' cannot use {model}. Name a Claude model.", option="model"
        )
    if runner != "duly":
        return
    if not name:
        # pydantic-ai writes provider:model.
        slashed = model.replace(":", "/", 1)
        hint = f" Did you mean {slashed!r}?" if ":" in model else suggest(model, settings.tiers)
        raise DefinitionError(
            f"{model!r} is neither a tier nor written as provider/model.{hint}", option="model"
        )
    own = settings.providers.get(provider)
    if provider not in KEY_NAMES and not (own and own.base_url):
        if "mean" in (hint := suggest(provider, {*settings.providers, *KEY_NAMES})):
            raise DefinitionError(f"{model} has no provider {provider!r}.{hint}", option="model")
        raise DefinitionError(
            f"{model} has no provider {provider!r}. Write 'openrouter/{model}', or give "
            f"[providers.{provider}] a base_url in policies/.",
            option="model",
        )


def _check_tools(options: PromptOptions, settings: AiSettings) -> None:
    if options.runner == "openclaw" and options.tools != "all":
        raise DefinitionError(
            f"`openclaw agent` cannot be held to tools = {options.tools}. Limit the tools of the "
            'agent in OpenClaw\'s own configuration and write tools = "all" here, or remove '
            "`runner` to have duly run the prompt.",
            option="tools",
        )
    listed = set(options.tool_names)
    if options.runner == "claude" and listed & {"write", "edit"} and not listed & {"read", "exec"}:
        raise DefinitionError(
            'Claude Code changes no file that it has not read. Add "read" to `tools`.',
            option="tools",
        )
    for tool in (tool for tool in options.tool_names if tool not in TOOLS):
        if ":" not in tool and tool != SEARCH:
            raise DefinitionError(
                f"there is no tool {tool!r}.{suggest(tool, [*TOOLS, SEARCH])} A Python function is written "
                "'flows.module:name', and a server 'mcp:NAME'.",
                option="tools",
            )
        if options.runner != "duly":
            raise DefinitionError(
                f"only duly's own runner can offer {tool!r}. Remove one of them.", option="tools"
            )
        if tool == SEARCH:
            _check_search(options, settings)
        elif not tool.startswith(MCP):
            import_object(tool, "tools")
        elif (server := tool.removeprefix(MCP)) not in settings.mcp:
            raise DefinitionError(
                f"{tool!r} needs a table [mcp.{server}] in policies/.", option="tools"
            )


def _check_search(options: PromptOptions, settings: AiSettings) -> None:
    tier = tier_of(options, settings)
    if tier and not settings.search and not settings.can_search(tier.model):
        raise DefinitionError(
            f"{tier.model} cannot search by itself, so the tool 'search' needs an engine in "
            "policies/: [search.brave], [search.tavily] or [search.searxng].",
            option="tools",
        )
