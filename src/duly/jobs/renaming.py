"""`duly rename`: a job's new name goes into the files, and then into the ledger.

Each part can be done again, so the same command finishes a rename that was interrupted. A scheduler
finishes it too, once the files are written.
"""

import re
from dataclasses import dataclass, replace

from duly.celery.flows import check_name, flow_names
from duly.config.settings import settings_of
from duly.config.snapshot import Snapshot, as_written
from duly.errors import UsageError
from duly.jobs import editing, identity
from duly.jobs.current import job_registry
from duly.jobs.extensions import job_extensions
from duly.jobs.registry import JobRegistry
from duly.jobs.toml_text import with_name
from duly.ledger import Ledger
from duly.operations import audit
from duly.operations.deployment import Deployment


@dataclass
class Renamed:
    old: str
    new: str
    files: list[str]  # those that were changed
    mentions: list[str]  # the files and lines that still have the old name, as in a command


def rename(deployment: Deployment, old: str, new: str) -> Renamed:
    check_name(new)
    workspace, in_force = deployment.workspace, job_registry(deployment)
    ledger = deployment.ledger if deployment.has_history else None
    # The scheduler takes this lock too, so it sees both the files and the ledger before or after.
    with editing.locked(workspace.root / "beat"):
        before = JobRegistry.of(deployment.engine, as_written(workspace))
        is_in_files = _check_names(before, in_force, ledger, old, new)
        after = _with_name(before.config, old, new)
        # If the files were refused, the job would go on under its old name.
        faults = JobRegistry.of(deployment.engine, after).faults
        if faults.keys() - {*in_force.faulty_jobs, *in_force.faulty_files}:
            raise UsageError("\n".join(["Nothing was renamed. Fix this first:", *faults.values()]))
        texts, written = after.beat | after.policies, before.config.beat | before.config.policies
        changed = [file for file, text in texts.items() if text != written[file]]
        if ledger:
            ledger.history.now()  # if it cannot be reached, leave the files as they are
        editing.replace_all({workspace.root / file: texts[file] for file in changed})
        if ledger and ledger.renames.renamed().get(old) != new:
            if is_in_files:  # a removed job of the new name may have left these
                identity.forget(ledger, new)
                ledger.jobs.set_paused([new], False)
            ledger.renames.begin({old: new})
    audit.record_edit(deployment, "job.rename", new, f"from {old}")
    deployment.engine.read_config()  # they are the last good files from now on
    if ledger:
        ledger.renames.finish()
    word = re.compile(rf"(?<![\w.-]){re.escape(old)}(?![\w-])")
    lines = ((k, n, x) for k, text in texts.items() for n, x in enumerate(text.split("\n"), 1))
    mentions = [f"{file}, line {number}" for file, number, line in lines if word.search(line)]
    return Renamed(old, new, changed, mentions)


def _check_names(
    written: JobRegistry, in_force: JobRegistry, ledger: Ledger | None, old: str, new: str
) -> bool:
    """Return whether the files have the old name, and not yet the new one."""
    sources = written.files.sources
    if taken := {old, new} & in_force.dynamic.rows.keys():
        raise UsageError(f"Job {min(taken)!r} was made by schedules.put(), which names it.")
    if old in sources and new in sources:
        raise UsageError(f"{sources[new]} already has a job {new!r}. Choose another name.")
    if old in sources:
        if not sources[old].endswith(".toml"):
            raise UsageError(
                f"Job {old!r} is declared in {sources[old]}. Rename its flow there, and then run "
                "this again to move its history."
            )
        policy = written.files.policies.get(old)
        if new in flow_names() and not (policy and policy.flow == new):
            raise UsageError(f"A flow is named {new!r}, and has runs of its own. Choose another.")
        return True
    is_known = ledger and (
        old in ledger.renames.renamed().keys() | ledger.jobs.paused()
        or ledger.history.latest([old])
        or old in ledger.jobs.published()
    )
    if new not in sources or old in flow_names() or not (is_known or old in in_force.jobs):
        written.get(old)
    if ledger and (since := ledger.renames.renamed().get(old, new)) != new:
        raise UsageError(f"Job {old!r} has been renamed to {since!r} already.")
    return False


def _with_name(config: Snapshot, old: str, new: str) -> Snapshot:
    in_jobs = [("*", key) for x in job_extensions.items for key in x.job_references]
    in_settings = [path for x in job_extensions.items for path in x.setting_references]
    places = [(), ("*", "after"), *in_jobs]
    beat = {file: with_name(text, old, new, places, file) for file, text in config.beat.items()}
    policies = {k: with_name(text, old, new, in_settings, k) for k, text in config.policies.items()}
    return replace(config, settings=settings_of(policies), policies=policies, beat=beat)
