"""Prompt jobs: their work, their checks, and the keys that they need. No model library is imported."""

from collections.abc import Iterator, Mapping

from duly import extras
from duly.ai import steps
from duly.ai.prompts import Prompt, on_trial, tier_of
from duly.ai.runners.step import RUNNERS, outside_agent
from duly.ai.settings import (
    KEY_NAMES,
    PROMPT_ARGUMENT,
    READING_TOOLS,
    SEARCH,
    AiSettings,
    PromptJob,
    PromptOptions,
)
from duly.ai.validation import MCP, check
from duly.config.needs import either, is_set, unset
from duly.errors import DefinitionError
from duly.graph import Node
from duly.graph.step_policy import DEFAULT_TIME_LIMIT
from duly.jobs.extensions import JobDefinition, JobExtension, Plan, isolation_of


class PromptJobs(JobExtension):
    def check(self, job: JobDefinition) -> None:
        runner = job.policy.of(PromptJob).runner
        if runner == "duly" or not (isolation := isolation_of(job)):
            return
        if runner == "openclaw":
            raise DefinitionError(
                "OpenClaw's agents work in their own folders, and not in a `capsule`"
            )
        if not isolation.network:
            raise DefinitionError(f"{runner} needs its API. Write sandbox = {{ network = true }}")

    def check_ready(self, job: JobDefinition) -> None:
        if (policy := job.policy.of(PromptJob)).has_prompt:
            check(policy, job.settings.of(AiSettings), job.root, unattended=policy.is_unattended)

    def check_model(self, job: JobDefinition, model: str) -> None:
        options = on_trial(job.policy.of(PromptJob), model)
        check(options, job.settings.of(AiSettings), job.root, unattended=job.policy.is_unattended)

    def plan(self, job: JobDefinition, plan: Plan) -> None:
        if not (policy := job.policy.of(PromptJob)).has_prompt:
            return
        limit = _time_limit(job)
        spec = policy.model_dump(include=set(Prompt.model_fields), exclude_defaults=True)
        arguments = {PROMPT_ARGUMENT: spec | {"timeout": limit}}
        node = Node("step", steps.prompt.name, kwargs=arguments, time_limit=limit)
        if (
            policy.runner != "duly"
        ):  # an outside agent has no checkpoints, and may already have acted
            node.step, node.interrupted = outside_agent.name, "fail"
        plan.work.append(node)

    def unset(self, job: JobDefinition) -> list[str]:
        asked = filter(None, (node.kwargs.get(PROMPT_ARGUMENT) for node in job.nodes()))
        prompts: list[PromptOptions] = [Prompt.model_validate(options) for options in asked]
        if (policy := job.policy.of(PromptJob)).has_prompt:
            prompts.append(policy)
        return [x for prompt in prompts for x in _unset(prompt, job.settings.of(AiSettings))]

    def remarks(self, job: JobDefinition) -> list[str]:
        policy = job.policy.of(PromptJob)
        if policy.runner != "duly" and not RUNNERS[policy.runner].HAS_CAP:
            return ["its budget is checked between runs, not during one"]
        lacking = policy.calls_models and not extras.is_installed("ai")
        return [f"it needs `{extras.install_command('ai')}`"] if lacking else []

    def side_effects(self, job: JobDefinition) -> str | None:
        if (policy := job.policy.of(PromptJob)).runner != "duly":
            return f"runs {policy.runner}"
        acting = (tool for tool in policy.tool_names if tool not in READING_TOOLS)
        return next((f"has the tool {tool!r}" for tool in acting), None)

    def defaults(self, job: JobDefinition) -> Mapping[str, object]:
        if not (policy := job.policy.of(PromptJob)).has_prompt:
            return {}
        tier = tier_of(policy, job.settings.of(AiSettings))
        return {"timeout": _time_limit(job), "model": tier and tier.model}

    def asks_a_model(self, node: Node) -> bool:
        return PROMPT_ARGUMENT in node.kwargs


JOB_EXTENSIONS = [PromptJobs()]


def _time_limit(job: JobDefinition) -> float:
    tier = tier_of(job.policy.of(PromptJob), job.settings.of(AiSettings))
    return job.policy.timeout or (tier and tier.timeout) or DEFAULT_TIME_LIMIT


def _unset(prompt: PromptOptions, settings: AiSettings) -> Iterator[str]:
    for server in (x.removeprefix(MCP) for x in prompt.tool_names if x.startswith(MCP)):
        yield from unset(settings.mcp.get(server))
    yield from unset(settings.search) if SEARCH in prompt.tool_names else ()
    # An outside agent has a login of its own.
    if prompt.runner == "duly" and (tier := tier_of(prompt, settings)):
        models = [tier.model] if prompt.deferred else tier.models  # a fallback is never deferred
        yield from either([_unset_keys(x.partition("/")[0], settings) for x in models])


def _unset_keys(provider: str, settings: AiSettings) -> list[str]:
    own, keys = settings.providers.get(provider), KEY_NAMES.get(provider, ())
    if own and (own.api_key or own.base_url):
        return unset(own)
    return [] if any(map(is_set, keys)) else list(keys[:1])
