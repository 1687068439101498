"""The worker's side of `celery control` and `celery inspect`, extended to steps.

Each command here takes the place of Celery's of the same name, and calls that too.
"""

import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, partial, wraps
from itertools import islice
from signal import SIGUSR2
from typing import Any

from celery.worker import state as worker_state
from celery.worker.control import Panel, nok, ok  # type: ignore[attr-defined]
from kombu.utils.functional import maybe_list

from duly.celery import control
from duly.celery.durable import revoking
from duly.celery.durable.messages import Message
from duly.celery.worker import Executors
from duly.errors import DefinitionError, Unavailable
from duly.graph.semaphores import StartPolicy
from duly.ledger import Connection, keys, queues
from duly.ledger.tasks import run_id

_MOST_LISTED = 1000
Command = Callable[..., Any]
_Info = dict[str, Any]
_Listed = tuple[str, str, str, _Info]  # a run, an address, a step's name, and more fields
_Finder = Callable[[Connection, list[str]], Iterator[queues.WaitingStep]]


@cache
def install() -> None:
    inspections = active, reserved, scheduled, query_task, stats
    revokes = revoke, terminate, revoke_by_stamped_headers
    controls = rate_limit, time_limit, add_consumer, cancel_consumer
    for extension in (*inspections, *revokes, *controls):
        _extend(extension)


def _extend(extension: Command) -> None:
    """The extension gets the worker's bootstep, Celery's own command, and the arguments."""
    panel: Any = Panel
    stock = panel.data[name := extension.__name__]

    @wraps(stock)
    def command(state: Any, *args: object, **arguments: object) -> object:
        executors = getattr(state.consumer.controller, "duly", None)
        call = partial(stock, state, *args, **arguments)
        return extension(executors, call, *args, **arguments) if executors else call()

    for each in filter(None, (name, panel.meta[name].alias)):
        panel.data[each] = command


def _requests(executors: Executors, steps: Sequence[_Listed], safe: bool = False) -> list[_Info]:
    """Describe steps as Celery does requests. Only a durable app's tasks show their arguments."""
    texts: list[bytes | None] = [None] * len(steps)
    with suppress(Unavailable):
        if executors.engine.durable:
            reads = [("HGET", keys.RUN + run, "task") for run, *_ in steps]
            texts = executors.ledger.connection.pipeline(reads)
    found = []
    for (run, address, name, more), text in zip(steps, texts, strict=True):
        info: _Info = {"id": f"{run}:{address}", "root_id": run, "name": name, "type": name}
        info |= {"args": [], "kwargs": {}, "hostname": executors.config.name, "delivery_info": {}}
        info |= {"time_start": None, "acknowledged": False, "worker_pid": None, **more}
        if text:
            message = Message.read(text)
            headers = message.headers
            shown = headers.get("argsrepr"), headers.get("kwargsrepr")
            info["args"], info["kwargs"], *_ = shown if safe else message.payload or shown
            info |= {"id": headers["id"], "root_id": headers.get("root_id")}
            info |= {"name": headers.get("shadow") or name, "delivery_info": message.delivery_info}
        found.append(info)
    return found


def _running(executors: Executors, safe: bool = False) -> list[_Info]:
    steps = list[_Listed]()
    for table in executors.config.all_tables():
        for step in table.running_steps() if table.pid else ():
            more = {"time_start": time.time() - step.age, "acknowledged": True}
            more["worker_pid"] = table.pid
            steps.append((step.claim.run, step.claim.address, step.step, more))
    return _requests(executors, steps, safe)


def _waiting(executors: Executors, find: _Finder) -> list[tuple[queues.WaitingStep, _Info]]:
    steps = []
    with suppress(Unavailable):
        found = find(executors.ledger.connection, executors.options["queues"])
        steps = list(islice(found, _MOST_LISTED))
    listed: list[_Listed] = [
        (x.run, x.address, x.name, {"delivery_info": {"exchange": "", "routing_key": x.queue}})
        for x in steps
    ]
    return list(zip(steps, _requests(executors, listed), strict=True))


def active(executors: Executors, stock: Command, safe: bool = False, **_: object) -> list[object]:
    return [*stock(), *_running(executors, safe)]


def reserved(executors: Executors, stock: Command, **_: object) -> list[object]:
    """No worker reserves a step, so these are the ones that it would take next."""
    return [*stock(), *(info for _, info in _waiting(executors, queues.ready))]


def scheduled(executors: Executors, stock: Command, **_: object) -> list[object]:
    return list(stock()) + [
        {
            "eta": datetime.fromtimestamp((step.due or 0) / 1000, UTC).isoformat(),
            "priority": 6,  # what Celery gives each of its timers
            "request": info,
        }
        for step, info in _waiting(executors, queues.scheduled)
    ]


def query_task(executors: Executors, stock: Command, ids: object, **_: object) -> object:
    known = {
        "scheduled": [info for _, info in _waiting(executors, queues.scheduled)],
        "reserved": [info for _, info in _waiting(executors, queues.ready)],
        "active": _running(executors),
    }
    wanted = maybe_list(ids) or ()
    found = {x["id"]: (state, x) for state in known for x in known[state] if x["id"] in wanted}
    return found | stock()


def stats(executors: Executors, stock: Command, **_: object) -> object:
    reply = stock()
    return reply | {"total": executors.config.totals() + Counter(reply["total"])}


def revoke(
    executors: Executors,
    stock: Command,
    task_id: object,
    terminate: bool = False,
    signal: object = None,
    **_: object,
) -> object:
    """Its sender may not have duly, as when Flower is given only the broker's URL."""
    ledger, ids, runs = executors.ledger, list(map(str, maybe_list(task_id) or ())), list[str]()
    with suppress(Unavailable):  # plain tasks are revoked all the same
        runs += control.revoke(ledger, ids, terminate)
        if executors.engine.durable:
            is_soft = terminate and revoking.is_soft(signal)
            ledger.tasks.revoke(ids, terminate=terminate and not is_soft)
            if is_soft:
                _stop_softly(executors, set(map(run_id, ids)))
            runs += (x for x in ids if "running" in (ledger.runs.find(x) or ()))
    # Celery knows of no request for a run, and would store REVOKED for one that is running.
    worker_state.revoked.update(runs)
    others = [each for each in ids if each not in runs]
    reply = stock(task_id=others) if others or not runs else None
    return ok(f"tasks {set(ids)} flagged as revoked") if runs else reply


def terminate(
    executors: Executors, stock: Command, signal: str, task_id: object, **_: object
) -> Any:
    return revoke(executors, stock, task_id, terminate=True, signal=signal)


def _stop_softly(executors: Executors, runs: Collection[str]) -> None:
    """Raise SoftTimeLimitExceeded in these tasks, as SIGUSR1 does in a child of Celery's."""
    for table in executors.config.all_tables():
        for step in table.running_steps() if (pid := table.pid) else ():
            if step.claim.run not in runs or step.claim.cleanup:
                continue
            if table.is_async:  # the signal would reach every task in the process
                executors.ledger.tasks.revoke([step.claim.run], terminate=True)
                continue
            table.soft_stop = True
            with suppress(ProcessLookupError):
                os.kill(pid, SIGUSR2)


def revoke_by_stamped_headers(executors: Executors, stock: Command, **arguments: object) -> object:
    if executors.engine.durable:
        revoking.note(executors.engine, "revoke_by_stamped_headers", arguments)
        if arguments.get("terminate"):
            tables = executors.config.all_tables()
            runs = [x.claim.run for table in tables if table.pid for x in table.running_steps()]
            stamped = revoking.with_revoked_stamp(executors.ledger, runs)
            is_soft = revoking.is_soft(arguments.get("signal"))
            executors.ledger.tasks.revoke(stamped, terminate=not is_soft)
            if is_soft:
                _stop_softly(executors, stamped)
    return stock()


def rate_limit(
    executors: Executors, stock: Command, task_name: str, rate_limit: Any, **_: object
) -> object:
    if "ok" not in (reply := stock()) or task_name not in executors.config.app.definitions:
        return reply
    rate = rate_limit if rate_limit and float(str(rate_limit).partition("/")[0]) else None
    try:
        StartPolicy.parse({"rate_limit": rate}, task_name)
    except DefinitionError as error:
        return nok(str(error))
    executors.options["rate_limits"][task_name] = rate
    executors.publish_options()
    limits = executors.config.app.limits()[task_name]
    # Without one, a run from a sender that has the old limit in its code would bring that back.
    limits.setdefault("rate", {"kind": "rate", "name": "", "rank": 0, "limit": 10**9, "per": 1})
    executors.ledger.leases.publish_limits({task_name: limits})
    return reply


def time_limit(
    executors: Executors,
    stock: Command,
    task_name: str = "",
    hard: float | None = None,
    soft: float | None = None,
    **_: object,
) -> object:
    if "ok" in (reply := stock()) and task_name in executors.config.app.definitions:
        executors.options["time_limits"][task_name] = hard, soft
        executors.publish_options()
    return reply


def add_consumer(
    executors: Executors, stock: Command, queue: str, *_: object, **__: object
) -> object:
    executors.options["queues"] = list(dict.fromkeys([*executors.options["queues"], queue]))
    executors.publish_options()
    return stock()


def cancel_consumer(executors: Executors, stock: Command, queue: str, **_: object) -> object:
    executors.options["queues"] = [name for name in executors.options["queues"] if name != queue]
    executors.publish_options()
    return stock()
