"""A job's options, as a person would write them and without their secrets."""

from pydantic_core import to_json

from duly.config.durations import in_words
from duly.jobs.job import Job
from duly.secrets import looks_secret, redact

_TRIGGER = ("cron", "every", "at", "tz", "on", "after")
_DURATIONS = ("every", "offset", "timeout", "max_late", "host_wait", "approve", "takes")


def definition(job: Job) -> dict[str, str]:
    """Return the options that are not at their defaults, with what starts the job first."""
    table = job.policy.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    if env := table.get("env"):
        table["env"] = {key: "[hidden]" if looks_secret(key, x) else x for key, x in env.items()}
    order = sorted(table, key=lambda key: key not in _TRIGGER)
    return {key: redact(_text(key, table[key])) for key in order}


def _text(key: str, value: object) -> str:
    if key in _DURATIONS and isinstance(value, float):
        return in_words(value)
    return value if isinstance(value, str) else to_json(value).decode()
