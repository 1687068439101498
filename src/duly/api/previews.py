"""What a change to a job would do, for the person who decides on it: a diff, and the projected cost."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from difflib import unified_diff
from itertools import islice, takewhile
from typing import Any

from duly.api.steps import digest_of
from duly.celery.flows import check_name
from duly.config.files import parse_toml
from duly.config.schedules import Schedule
from duly.errors import Conflict, DefinitionError, blaming
from duly.jobs import changes, scheduling
from duly.jobs.current import job_registry
from duly.jobs.job import Job
from duly.jobs.registry import JobRegistry
from duly.jobs.toml_text import statements, table_text
from duly.ledger import Ledger
from duly.ledger.spend import Total
from duly.operations.deployment import Deployment
from duly.operations.formatting import cost_text
from duly.secrets import redact
from duly.secrets.variables import looks_secret
from duly.simulate.extensions import paid_call

_MONTH, _MOST_SLOTS, _PAST_RUNS = 30 * 86_400, 10_000, 20
_FREE_KEYS = {*Schedule.model_fields, "description", "paused", "deliver"}  # no run's cost has these


@dataclass
class Preview:
    verb: str
    before: str  # digests of the job
    after: str
    text: str


def of(deployment: Deployment, operation: str, arguments: Mapping[str, Any]) -> Preview:
    """Raise what the operation itself would, so that nobody is asked about what cannot be done."""
    verb, name = operation.removesuffix("_job"), arguments["name"]
    before, ledger = job_registry(deployment).as_written(), deployment.ledger
    with blaming("name"):
        if verb == "add":
            check_name(name)
        source = "beat/jobs.toml" if verb == "add" else before.source_of(name)
        if verb == "remove":
            scheduling.check_removable(before, name)
    job = before.jobs.get(name)
    is_paused = name in ledger.jobs.paused()
    if job and verb == ("pause" if is_paused or job.policy.paused else "resume"):
        raise Conflict(f"Job {name!r} is {'paused already' if verb == 'pause' else 'not paused'}.")
    old = new = before.config.beat.get(source, "")
    if verb == "add":
        with blaming("definition", DefinitionError):
            scheduling.check_new(before, name, arguments["definition"], source)
            new = f"{old}\n{table_text(name, arguments['definition'], [])}\n"
            parse_toml(new, source)
    elif verb == "edit":
        with blaming("set", DefinitionError):
            new = changes.editor(before, name, arguments["set"], arguments["unset"])(old)
        if new == old:
            raise Conflict(f"Job {name!r} has those values already.", field="set")
    elif verb == "resume" and old and job and job.policy.paused:
        new = changes.editor(before, name, {}, ["paused"])(old)
    elif verb == "remove":
        new = "".join(x.text for x in statements(old) if x.path[:1] != (name,))
    config = replace(before.config, beat=before.config.beat | {source: new})
    after = before if new == old else JobRegistry.of(before.engine, config, before)

    changed = after.jobs.get(name)
    lines = [f"Projected cost: {_cost(ledger, after, changed, job)}."] if changed else []
    if verb in ("pause", "remove") and job:
        lines = [f"It would no longer run. Its schedule is: {job.policy.in_words()}."]
    elif job and verb == "resume":
        lines.insert(0, f"It would run again. Its schedule is: {job.policy.in_words()}.")
    elif job and verb == "edit":
        lines.append(f"Before: {_cost(ledger, before, job, job)}.")
    lines += ["It stays paused."] * (is_paused and verb == "edit")
    old_lines, new_lines = (_job_lines(text, name, job) for text in (old, new))
    diff = list(unified_diff(old_lines, new_lines, source, source, lineterm=""))
    text = "\n".join([*lines, "", *diff]).strip()
    digests = digest_of(before, name), digest_of(None if verb == "remove" else after, name)
    return Preview(verb, *digests, redact(_visible(text)))


def _job_lines(text: str, name: str, job: Job | None) -> list[str]:
    """Return a job's own lines of a file, without the secrets that its `env` has had."""
    hidden = [x for key, x in (job.policy.env if job else {}).items() if looks_secret(key, x)]
    own = ""
    for statement in (x for x in statements(text) if x.path[:1] == (name,)):
        for secret in hidden if statement.path[1:2] in ((), ("env",)) else ():
            statement.text = re.sub(
                f"(?<=[\"']){re.escape(secret)}(?=[\"'])", "[hidden]", statement.text
            )
        own += statement.text
    return own.removesuffix("\n").split("\n") if own else []


def _visible(text: str) -> str:
    """Spell out characters that would hide or reorder what the person reads."""
    return "".join(x if x.isprintable() or x in "\n\t" else ascii(x)[1:-1] for x in text)


def _cost(ledger: Ledger, registry: JobRegistry, job: Job, was: Job | None) -> str:
    """The job's own `estimate` does not count, since the agent could have written that."""
    same = was and was.policy.model_dump(exclude=_FREE_KEYS) == job.policy.model_dump(
        exclude=_FREE_KEYS
    )
    runs = list(islice(ledger.history.runs(job.name, "succeeded"), _PAST_RUNS)) if same else []
    past = [Total.of(x.get("spend", {})).cost for x in runs if "sample" not in x]
    nodes = [*job.plan().work, *job.nodes()]
    prices = [x.price() for x in (paid_call(node, registry.config) for node in nodes) if x]
    if not prices and not any(past):
        return "nothing for models" if past or job.policy.command else "unknown until it has run"
    if None in (amounts := past or prices):
        return "unknown, as a model has no price"
    each = sum(filter(None, amounts)) / (len(past) or 1)
    basis = f"by its last {len(past)} runs" if past else "if each prompt takes one call"
    if not job.policy.is_scheduled:
        return f"about {cost_text(each)} a run, {basis}"
    count = _runs_a_month(job)
    return f"about {cost_text(each)} a run, {basis}, and {cost_text(each * count)} for {count:,} a month"


def _runs_a_month(job: Job) -> int:
    now = time.time()
    slots = list(islice(takewhile((now + _MONTH).__ge__, job.policy.slots(now)), _MOST_SLOTS))
    return (
        len(slots) if len(slots) < _MOST_SLOTS else round(len(slots) * _MONTH / (slots[-1] - now))
    )
