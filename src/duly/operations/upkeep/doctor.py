"""`duly doctor`: looks for what would break the promise, and says how to fix each."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from duly import extras
from duly.errors import DulyError
from duly.ledger import repairs, safety
from duly.ledger.link import without_secrets
from duly.operations.deployment import Deployment
from duly.operations.processes import status
from duly.operations.processes.queues import queues_in_use
from duly.operations.schedule import jobs

_SKEW_SECONDS, _LOW_DISK, _NO_DISK = 2, 2**30, 100 * 2**20
_INSPECTION_SECONDS, _MOST_FAULTS = 5, 10


@dataclass
class Finding:
    check: str
    level: Literal["ok", "warning", "error"]
    message: str
    fix: str | None = None


Findings = Iterator[Finding]


def doctor(deployment: Deployment) -> list[Finding]:
    findings: list[Finding] = []
    for name, check in _CHECKS.items():
        try:
            findings += check(deployment)
        except DulyError as error:  # its message holds its fix
            if all(str(error) != finding.message for finding in findings):
                findings.append(Finding(name, "error", str(error)))
    return findings


def _configuration(deployment: Deployment) -> Findings:
    catalogue = deployment.catalogue
    for problem in catalogue.problems:
        yield Finding("configuration", "error", problem)
    for job in catalogue.jobs.values():
        folder = deployment.workspace.root / os.path.expanduser(job.policy.cwd or ".")
        if not folder.is_dir():
            message = f"Job {job.name!r} runs in {folder}, which does not exist on this host."
            yield Finding(
                "configuration", "warning", message, f"Make it, or fix `cwd` in {job.source}."
            )
    if off := [job for job in catalogue.jobs.values() if job.lacks]:
        named = ", ".join(f"{job.name} ({', '.join(job.lacks)})" for job in off[:3])
        message = f"Jobs that are off for want of a setting: {len(off):,}, such as {named}."
        yield Finding("configuration", "warning", message, "Set them in .env; `duly list` has all.")
    if not catalogue.problems:
        yield Finding("configuration", "ok", f"Jobs read: {len(catalogue.jobs):,}.")


def _ledger(deployment: Deployment) -> Findings:
    deployment.ledger.history.now()  # so that a server which cannot be reached is reported here
    where = without_secrets(deployment.ledger.link.url)
    if deployment.uses_private_server:
        message = "The ledger is private: no other host shares it."
        yield Finding("ledger", "ok", message)
    elif deployment.has_private_data:
        message = (
            f"The ledger is at {where}, and an earlier, private one lies unused in .duly/data."
        )
        fix = (
            "To bring its runs along, `DULY_REDIS_URL=private duly backup` and `duly restore`. "
            "Then delete .duly/data."
        )
        yield Finding("ledger", "warning", message, fix)
    else:
        yield Finding("ledger", "ok", f"The ledger is at {where}.")


def _hooks(deployment: Deployment) -> Findings:
    from duly.operations import hooks

    for name, wiring in hooks.wirings(deployment).items():
        if not (reason := hooks.why_off(wiring)):
            yield Finding("hooks", "ok", f"The hook {name} takes events.")
        else:  # one with no secret has not been set up yet, and nobody sends to it
            level: Literal["warning", "error"] = "warning" if wiring.hook.lacks() else "error"
            yield Finding("hooks", level, f"The hook {name} is off: {reason}")


def _channels(deployment: Deployment) -> Findings:
    from duly.policies.needs import unset

    for name, channel in deployment.catalogue.settings.channels.items():
        if channel.url and not unset(channel):
            from duly.delivery.sender import Message
            from duly.delivery.services import Service

            try:
                Service(name, channel, Message("doctor", "", None, "", ""))
                yield Finding("channels", "ok", f"Apprise can read the URL of channel {name!r}.")
            except DulyError as error:
                yield Finding("channels", "error", str(error))


def _models(deployment: Deployment) -> Findings:
    from duly.agents import LONG_PROMPT, lacks_libraries, unpriced

    for job in deployment.catalogue.jobs.values():
        if (length := len(job.policy.prompt or "")) > LONG_PROMPT:
            message = f"Job {job.name!r} has a prompt of {length:,} characters in {job.source}."
            fix = f'Move it to a file, and write prompt_file = "flows/{job.name}.md".'
            yield Finding("prompts", "warning", message, fix)
    policies = {x.name: x.policy for x in deployment.catalogue.jobs.values() if not x.lacks}
    if asking := [name for name, policy in policies.items() if lacks_libraries(policy)]:
        message = f"Job {asking[0]!r} asks a model, and the libraries for that are not installed."
        yield Finding("models", "error", message, f"Run `{extras.install_command('ai')}`.")
    for model, name in unpriced(policies, deployment.catalogue.settings).items():
        message = f"{model}, which {name!r} uses, has no price, so only token caps hold it."
        fix = f'Give it `input` and `output` under [prices."{model}"] in policies/.'
        yield Finding("prices", "warning", message, fix)
    if deployment.has_history:
        for provider in sorted(deployment.ledger.notices.names("provider:")):
            if notice := deployment.ledger.notices.get(f"provider:{provider}"):
                yield Finding("providers", "error", notice["text"])


def _risk(deployment: Deployment, name: str, check: str) -> Finding | None:
    info, sentinels = deployment.ledger.history.server(), deployment.ledger.link.address.primary
    for risk in safety.risks(info, has_sentinels=bool(sentinels)):
        if risk.name == name:
            fix = f"In redis-cli, run `{risk.command}`, and then `CONFIG REWRITE`."
            level: Literal["warning", "error"] = "warning" if name in safety.accepted() else "error"
            return Finding(check, level, f"The server {risk.problem}.", fix)
    return None


def _invariants(deployment: Deployment) -> Findings:
    faults, whole = repairs.inspect(deployment.ledger.link, _INSPECTION_SECONDS)
    for run, what in list(faults.items())[:_MOST_FAULTS]:
        fix = "A running worker mends such a run, or fails it with the reason."
        yield Finding("runs", "error", f"Run {run} is stuck: {what}.", fix)
    if len(faults) > _MOST_FAULTS:
        yield Finding("runs", "error", f"{len(faults) - _MOST_FAULTS:,} more runs are stuck.")
    if not faults:
        which = "Every open run" if whole else f"Each run that was read in {_INSPECTION_SECONDS} s"
        yield Finding("runs", "ok", f"{which} has a step that is ready, running or will be woken.")


def _persistence(deployment: Deployment) -> Findings:
    info = deployment.ledger.history.server()
    fsync = deployment.ledger.history.server_setting("appendfsync")
    if risk := _risk(deployment, "no-persistence", "persistence"):
        yield risk
    elif info.get("aof_enabled") != "1":
        message = "The append-only file is off, so the ledger lasts only while a replica has it."
        yield Finding("persistence", "warning", message, "Set `appendonly yes` on each server.")
    elif info.get("aof_last_write_status", "ok") != "ok":
        yield Finding("persistence", "error", "The server cannot write its file.", "Free its disk.")
    elif fsync != "always":
        loss = {"everysec": "the last second or two", None: "an unknown time"}.get(fsync, "minutes")
        message = f"appendfsync is {fsync or 'hidden'}: a power cut can undo {loss} of the ledger."
        yield Finding("persistence", "warning", message, "Set `appendfsync always` on the server.")
    else:
        yield Finding("persistence", "ok", "Every write is on disk before it is answered.")
    have, wanted = int(info.get("connected_slaves", 0)), deployment.ledger.link.address.replicas
    if have < wanted:
        message = f"Writes wait for {wanted} replicas, and the server has {have}: no work is done."
        fix = "Bring a replica back, or lower `replicas` in DULY_REDIS_URL."
        yield Finding("replicas", "error", message, fix)
    elif have and not wanted:
        message = "The server has replicas. A failover can undo its last writes."
        yield Finding("replicas", "warning", message, "Add ?replicas=1 to DULY_REDIS_URL.")


def _eviction(deployment: Deployment) -> Findings:
    info = deployment.ledger.history.server()
    most = int(info.get("maxmemory", 0))
    if risk := _risk(deployment, "eviction", "eviction"):
        yield risk
    elif most > 1 and int(info["used_memory"]) > 0.8 * most:  # 1 stands for a full disk
        message = "The server has used over 80% of its maxmemory, and will refuse new runs at 100%."
        yield Finding("eviction", "warning", message, "Raise `maxmemory`.")
    else:
        yield Finding("eviction", "ok", "The server never drops a key.")


def _workers(deployment: Deployment) -> Findings:
    running = status.workers(deployment.ledger)
    for queue in queues_in_use(deployment):
        if names := [worker.name for worker in running if queue in worker.queues]:
            yield Finding("workers", "ok", f"The queue {queue!r} is served by {', '.join(names)}.")
        else:
            fix = f"Run `duly up`, or `celery -A {deployment.app_name} worker -Q {queue}`."
            yield Finding("workers", "error", f"No worker serves the queue {queue!r}.", fix)
    for lack in status.unserved(deployment.ledger):
        if any(lack.queue in ("", *worker.queues) for worker in running):
            message = f"No worker knows {lack}, and {lack.count:,} wait for it."
            yield Finding(
                "workers", "error", message, "Restart the workers with the code that has it."
            )


def _beat(deployment: Deployment) -> Findings:
    if deployment.ledger.history.beat_is_running():
        yield Finding("beat", "ok", "A scheduler is running.")
        for job in (job for job in jobs.overview(deployment) if jobs.NOT_LOADED in job.notes):
            message = f"The scheduler has not taken up the job {job.name!r}, so it does not fire."
            yield Finding("beat", "error", message, "Restart beat, so that it loads new code.")
    elif any(job.policy.is_scheduled for job in deployment.catalogue.jobs.values()):
        fix = f"Run `duly up`, or `celery -A {deployment.app_name} beat`."
        yield Finding("beat", "error", "No scheduler is running, so no job fires.", fix)
    else:
        yield Finding("beat", "ok", "No job has a schedule, so no scheduler is needed.")


def _restore(deployment: Deployment) -> Findings:
    if hold := status.hold(deployment.ledger):
        fix = "Read in `duly inbox` what may repeat, and approve it."
        yield Finding("restore", "error", f"No job fires: {hold}.", fix)


def _clocks(deployment: Deployment) -> Findings:
    deployment.ledger.history.now()  # connects, which would otherwise count as a difference
    before, theirs, after = time.time(), deployment.ledger.history.now(), time.time()
    if (skew := max(before - theirs, theirs - after)) > _SKEW_SECONDS:
        message = (
            f"This host's clock and the server's differ by {skew:.0f} s. Slots follow the server's."
        )
        yield Finding(
            "clocks", "warning", message, "Turn on NTP on both: `timedatectl set-ntp true`."
        )
    else:
        yield Finding("clocks", "ok", "This host and the server agree on the time.")


def _disk(deployment: Deployment) -> Findings:
    free = shutil.disk_usage(deployment.workspace.root).free
    message = f"{free / 2**30:,.1f} GiB is free for the workspace."
    if free < _LOW_DISK:
        fix = "Free some space: on a full disk the private server takes no writes."
        yield Finding("disk", "error" if free < _NO_DISK else "warning", message, fix)
    else:
        yield Finding("disk", "ok", message)


_CHECKS: dict[str, Callable[[Deployment], Findings]] = {
    "configuration": _configuration,
    "ledger": _ledger,
    "hooks": _hooks,
    "channels": _channels,
    "models": _models,
    "persistence": _persistence,
    "eviction": _eviction,
    "runs": _invariants,
    "workers": _workers,
    "beat": _beat,
    "restore": _restore,
    "clocks": _clocks,
    "disk": _disk,
}
