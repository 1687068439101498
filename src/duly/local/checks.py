"""What `duly doctor` checks of the ledger's server, the workers and this host."""

import shutil
import time

from duly.errors import HistoryUnavailable
from duly.ledger import repairs, safety
from duly.ledger.connection import without_secrets
from duly.local.queues import queues_in_use
from duly.operations import status
from duly.operations.checks import Check, Finding, Findings, Level
from duly.operations.deployment import Deployment

_MAX_SKEW_SECONDS, _LOW_DISK, _NO_DISK = 2, 2**30, 100 * 2**20
_INSPECTION_SECONDS, _MOST_FAULTS = 5, 10


def _ledger(deployment: Deployment) -> Findings:
    deployment.ledger.history.now()  # so that a server which cannot be reached is reported here
    where = without_secrets(deployment.ledger.connection.url)
    if deployment.uses_private_server:
        yield Finding("ledger", "ok", "The ledger is private: no other host shares it.")
    elif deployment.has_private_data:
        message = (
            f"The ledger is at {where}, and an earlier, private one lies unused in .duly/data."
        )
        fix = (
            "Unless you have moved its runs already, bring them along with "
            "`DULY_REDIS_URL=private duly move --redis URL`. Then delete .duly/data."
        )
        yield Finding("ledger", "warning", message, fix)
    else:
        yield Finding("ledger", "ok", f"The ledger is at {where}.")


def _history(deployment: Deployment) -> Findings:
    try:
        database = deployment.ledger.store.existing()
    except HistoryUnavailable as error:
        yield Finding(
            "history", "error", str(error), "Finished runs wait in Redis until it is back."
        )
    else:
        where = f"is at {database.place}" if database else "will begin with the first run that ends"
        yield Finding("history", "ok", f"The history {where}.")


def _risk(deployment: Deployment, name: str, check: str) -> Finding | None:
    """Report the unsafe server setting of this name, if the server has it."""
    info = deployment.ledger.history.server()
    sentinels = deployment.ledger.connection.address.primary
    for risk in safety.risks(info, has_sentinels=bool(sentinels)):
        if risk.name == name:
            fix = f"In redis-cli, run `{risk.command}`, and then `CONFIG REWRITE`."
            level: Level = "warning" if name in safety.accepted() else "error"
            return Finding(check, level, f"The server {risk.problem}.", fix)
    return None


def _stuck_runs(deployment: Deployment) -> Findings:
    faults, whole = repairs.inspect(deployment.ledger.connection, _INSPECTION_SECONDS)
    for run, what in list(faults.items())[:_MOST_FAULTS]:
        fix = "A running worker repairs such a run, or fails it with the reason."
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
    have = int(info.get("connected_slaves", 0))
    wanted = deployment.ledger.connection.address.replicas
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
    elif most > 1 and int(info["used_memory"]) > 0.8 * most:  # server/daemon.py sets 1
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
            fix = "Restart the workers with the code that has it."
            yield Finding("workers", "error", message, fix)


def _clocks(deployment: Deployment) -> Findings:
    deployment.ledger.history.now()  # connects, which would otherwise count as a difference
    before, theirs, after = time.time(), deployment.ledger.history.now(), time.time()
    if (skew := max(before - theirs, theirs - after)) > _MAX_SKEW_SECONDS:
        message = (
            f"This host's clock and the server's differ by {skew:.0f} s. Slots follow the server's."
        )
        fix = "Turn on NTP on both: `timedatectl set-ntp true`."
        yield Finding("clocks", "warning", message, fix)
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


CHECKS = [
    Check("ledger", _ledger, 20),
    Check("history", _history, 60),
    Check("persistence", _persistence, 60),
    Check("eviction", _eviction, 60),
    Check("runs", _stuck_runs, 60),
    Check("workers", _workers, 60),
    Check("clocks", _clocks, 80),
    Check("disk", _disk, 80),
]
