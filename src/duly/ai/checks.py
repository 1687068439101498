"""What `duly doctor` checks of prompt jobs and model providers."""

from duly import extras
from duly.ai.prompts import tier_of
from duly.ai.settings import AiSettings, PromptJob
from duly.jobs.current import job_registry
from duly.operations.checks import Check, Finding, Findings
from duly.operations.deployment import Deployment

_LONG_PROMPT = 1000  # characters, beyond which an inline prompt is better kept in a file


def check_models(deployment: Deployment) -> Findings:
    registry = job_registry(deployment)
    for job in registry.jobs.values():
        if (length := len(job.policy.of(PromptJob).prompt or "")) > _LONG_PROMPT:
            message = f"Job {job.name!r} has a prompt of {length:,} characters in {job.source}."
            fix = f'Move it to a file, and write prompt_file = "flows/{job.name}.md".'
            yield Finding("prompts", "warning", message, fix)
    policies = {x.name: x.policy.of(PromptJob) for x in registry.jobs.values() if not x.lacks}
    if asking := {name: policy for name, policy in policies.items() if policy.calls_models}:
        yield from _check_prices(asking, registry.settings.of(AiSettings))
    if deployment.has_history:
        for provider in sorted(deployment.ledger.notices.names("provider:")):
            if notice := deployment.ledger.notices.get(f"provider:{provider}"):
                yield Finding("providers", "error", notice["text"])


def _check_prices(jobs: dict[str, PromptJob], settings: AiSettings) -> Findings:
    if not extras.is_installed("ai"):
        name = next(iter(jobs))
        message = f"Job {name!r} asks a model, and the libraries for that are not installed."
        yield Finding(
            "models",
            "error",
            message,
            f"Run `{extras.install_command('ai')}`, and restart the workers.",
        )
        return
    from duly.ai.prices import is_priced

    tiers = {name: tier_of(policy, settings) for name, policy in jobs.items()}
    users = {model: name for name, tier in tiers.items() if tier for model in tier.models}
    for model, name in users.items():
        if not is_priced(model, settings):
            message = f"{model}, which {name!r} uses, has no price, so only token caps hold it."
            fix = f'Give it `input` and `output` under [prices."{model}"] in policies/.'
            yield Finding("prices", "warning", message, fix)


CHECKS = [Check("models", check_models)]
