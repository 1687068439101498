"""Model steps, and the work of prompt jobs. Nothing here imports a model library until it is used."""

from collections.abc import Mapping
from pathlib import Path

from duly import extras
from duly.agents import outside, steps
from duly.agents.checks import check
from duly.agents.prompts import Prompt, tier_of
from duly.errors import DefinitionError
from duly.graph import Chain, Node
from duly.policies.jobs import JobPolicy
from duly.policies.prompts import PROMPT_ARGUMENT
from duly.policies.settings import Settings
from duly.policies.steps import DEFAULT_TIME_LIMIT

LONG_PROMPT = 1000  # characters, beyond which an inline prompt is better kept in a file


def prompt_work(name: str, policy: JobPolicy, settings: Settings) -> Chain:
    """Return the nodes that do a prompt job's work."""
    tier = tier_of(policy, settings)
    limit = policy.timeout or (tier and tier.timeout) or DEFAULT_TIME_LIMIT
    spec = policy.model_dump(include=set(Prompt.model_fields), exclude_defaults=True)
    own = {PROMPT_ARGUMENT: spec | {"timeout": limit}}
    if policy.runner == "duly":
        return [Node("step", steps.prompt.name, kwargs=own, time_limit=limit)]
    # An outside agent keeps no checkpoints with us, and may have acted.
    return [Node("step", outside.agent.name, kwargs=own, time_limit=limit, interrupted="fail")]


def check_job(policy: JobPolicy, settings: Settings, root: Path) -> None:
    """Refuse a faulty prompt job. One that is paused, as imported jobs are, is refused if it runs."""
    if not policy.paused and (fault := fault_of(policy, settings, root)):
        raise fault


def fault_of(policy: JobPolicy, settings: Settings, root: Path) -> DefinitionError | None:
    try:
        if policy.prompt or policy.prompt_file:
            check(
                policy,
                settings,
                root,
                unattended=policy.is_scheduled or bool(policy.after or policy.on),
            )
    except DefinitionError as error:
        return error
    return None


def unpriced(jobs: Mapping[str, JobPolicy], settings: Settings) -> dict[str, str]:
    """Return each model that no dollar cap can hold, with a job that uses it."""
    found: dict[str, str] = {}
    for name, policy in jobs.items():
        own = (policy.prompt or policy.prompt_file) and policy.runner == "duly"
        if own and (tier := tier_of(policy, settings)):
            found |= dict.fromkeys(tier.models, name)
    if not found or not extras.is_installed("ai"):
        return {}
    from duly.agents.prices import is_priced

    return {model: job for model, job in found.items() if not is_priced(model, settings)}


def lacks_libraries(policy: JobPolicy) -> bool:
    """Whether it is a prompt job that this host could not run for want of the `ai` extra."""
    own = (policy.prompt or policy.prompt_file) and policy.runner == "duly"
    return bool(own) and not extras.is_installed("ai")


def remarks(policy: JobPolicy, settings: Settings, root: Path) -> list[str]:
    """Return what a list of jobs should say of a prompt job."""
    found = []
    if policy.runner != "duly" and not outside.RUNNERS[policy.runner].HAS_CAP:
        found.append("its budget is checked between runs, not during one")
    if lacks_libraries(policy):
        found.append(f"it needs `{extras.install_command('ai')}`")
    if policy.paused and (fault := fault_of(policy, settings, root)):
        found.append(f"it cannot run yet: {fault}")
    return found
