"""Which settings a job lacks. While it lacks any it is off: no schedule, event or job starts it."""

from duly.celery import registry
from duly.celery.steps import Step
from duly.config.needs import either, is_set, unset
from duly.config.settings import Settings
from duly.errors import DefinitionError, UsageError, suggest
from duly.jobs.extensions import JobDefinition, job_extensions


def off_error(name: str, lacks: list[str]) -> UsageError:
    return UsageError(
        f"Job {name!r} is off: it needs {', '.join(lacks)}, in the environment or .env."
    )


def unmet_needs(job: JobDefinition) -> list[str]:
    """Return what is unset of the `needs` of a job and of its steps."""
    steps = (registry.tasks.get(node.step) for node in job.nodes())
    needs = [*job.policy.needs, *(x for s in steps if isinstance(s, Step) for x in s.policy.needs)]
    return list(
        dict.fromkeys(x for need in dict.fromkeys(needs) for x in _unset(need, job.settings))
    )


def lacks(job: JobDefinition) -> list[str]:
    """Return all that is unset: in its `needs`, its `env`, and what plug-ins use for it."""
    found = unmet_needs(job) + unset(job.policy.env)
    found += [name for extension in job_extensions.items for name in extension.unset(job)]
    return list(dict.fromkeys(found))


def _unset(need: str, settings: Settings) -> list[str]:
    if " or " in need:
        return either([_unset(way, settings) for way in need.split(" or ")])
    if "." not in need:
        return [] if is_set(need) else [need]
    tables = {
        f"{table}.{key}": value
        for table in settings.unexpanded()
        for key, value in getattr(settings, table).items()
    }
    if need not in tables:
        hint = suggest(need, tables)
        raise DefinitionError(f"it needs a table [{need}] in policies/.{hint}", option="needs")
    return unset(tables[need])
