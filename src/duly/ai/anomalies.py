"""Has `duly costs` flag a prompt job that used a model from outside its tier."""

from datetime import date

from duly.ai.prompts import tier_of
from duly.ai.settings import DEFAULT_TIER, AiSettings, PromptJob
from duly.budgets.accounts import Day
from duly.budgets.anomalies import Anomaly
from duly.jobs.extensions import JobDefinition
from duly.operations.formatting import dollars


def unexpected_model(job: JobDefinition, days: dict[date, Day]) -> Anomaly | None:
    policy = job.policy.of(PromptJob)
    if not policy.has_prompt or not (tier := tier_of(policy, job.settings.of(AiSettings))):
        return None
    spent = [day for day in days.values() if not day.samples]  # a sample may try any model
    used = {model for day in spent for model in day.models if "/" in model}
    used = {model for model in used if not model.startswith("search/")}  # an engine's fees
    if policy.runner == "duly":
        others = used - set(tier.models)
    else:  # an outside agent reports an alias by its full name, and Claude Code also uses Haiku
        expected = [*map(_normalized, tier.models), *["haiku"] * (policy.runner == "claude")]
        others = {model for model in used if not any(x in _normalized(model) for x in expected)}
    if not others:
        return None
    cost = sum(day.models[x].spent for day in spent for x in others & set(day.models))
    own = f"its tier {policy.model or DEFAULT_TIER!r}" if tier.model != policy.model else tier.model
    price = f", for {dollars(cost)}" if cost else ""
    return Anomaly(job.name, "model", f"used {', '.join(sorted(others))} in place of {own}{price}")


def _normalized(model: str) -> str:
    return model.rpartition("/")[2].lower().replace(".", "-")


ANOMALY_FINDERS = [unexpected_model]
