"""What is running, and whether any work has no worker."""

from collections import Counter
from dataclasses import dataclass, field

from duly.ledger import Ledger, keys, notices
from duly.ledger.connection import without_secrets
from duly.ledger.work import lease


@dataclass
class Worker:
    name: str
    pid: int
    queues: list[str]
    executors: int
    steps: int


@dataclass
class Unserved:
    """Ready work that no running worker can take."""

    step: str
    queue: str
    count: int

    def __str__(self) -> str:
        return self.step + (f" on the queue {self.queue!r}" if self.queue else "")


@dataclass
class Queue:
    name: str
    workers: int = 0
    ready: Counter[str] = field(default_factory=Counter)  # by step; a fan-out counts as one
    unserved: bool = False


@dataclass
class Status:
    ready: bool
    server: dict[str, str]
    workers: list[Worker]
    beat: bool
    runs: int
    open: int
    inbox: int
    unserved: list[Unserved]
    hold: str | None


def status(ledger: Ledger) -> Status:
    info, running, beat = ledger.history.server(), workers(ledger), ledger.history.beat_is_running()
    version = info.get("valkey_version") or info["redis_version"]
    program = "Valkey" if "valkey_version" in info else "Redis"
    server = {"url": without_secrets(ledger.connection.url), "version": f"{program} {version}"}
    return Status(
        bool(running and beat),
        server,
        running,
        beat,
        **ledger.history.counts(),
        unserved=unserved(ledger),
        hold=hold(ledger),
    )


def hold(ledger: Ledger) -> str | None:
    """Return a warning if schedules are on hold until a restore is approved."""
    if not ledger.notices.get(keys.HOLD):
        return None
    item = notices.item_id(keys.HOLD, notices.ADDRESS)
    return f"a restore holds the schedules; `duly approve {item}` releases them"


def workers(ledger: Ledger) -> list[Worker]:
    found: dict[tuple[str, int], Worker] = {}
    for executor in ledger.history.executors(silent_for=lease()):
        name, pid = executor["worker"], executor["worker_pid"]
        if not name:  # a scheduler that is sending an alert
            continue
        worker = found.setdefault((name, pid), Worker(name, pid, executor["queues"], 0, 0))
        worker.executors += 1
        worker.steps += executor["holds"]
    return [found[key] for key in sorted(found)]


def queues(ledger: Ledger, now: Status) -> list[Queue]:
    """Return the queues that a worker serves, or in which work waits."""
    served = Counter(name for worker in now.workers for name in worker.queues)
    found = {name: Queue(name, count) for name, count in served.items()}
    for ready_queue, count in ledger.history.ready_queues().items():
        step, name = keys.split_ready_queue(ready_queue)
        found.setdefault(name, Queue(name, 0 if name else len(now.workers))).ready[step] += count
    for work in now.unserved:
        found.setdefault(work.queue, Queue(work.queue)).unserved = True
    return [found[name] for name in sorted(found)]


def unserved(ledger: Ledger) -> list[Unserved]:
    executors = [executor["id"] for executor in ledger.history.executors(silent_for=lease())]
    ready_queues, served = (
        ledger.history.ready_queues(),
        ledger.history.ready_queues_served(executors),
    )
    return [
        Unserved(*keys.split_ready_queue(ready_queue), n)
        for ready_queue, n in ready_queues.items()
        if ready_queue not in served
    ]
