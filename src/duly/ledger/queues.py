"""The steps that wait in Celery's queues, for `celery purge` and `celery inspect`."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from duly.ledger import keys, replies
from duly.ledger.connection import Connection


class WaitingStep(NamedTuple):
    run: str
    address: str
    name: str
    queue: str
    due: int | None = None


def ready(connection: Connection, queues: Collection[str]) -> Iterator[WaitingStep]:
    """Yield the steps that wait for a worker."""
    return _steps(connection, _ready_queues(connection, queues), queues)


def scheduled(connection: Connection, queues: Collection[str]) -> Iterator[WaitingStep]:
    """Yield the steps that wait for a countdown, an ETA or a retry, soonest first."""
    return _steps(connection, [keys.TIMERS], queues, pages=20)


def purge(connection: Connection, queues: Collection[str], served: Collection[str] = ()) -> int:
    """Cancel every run that has a step waiting for a worker, a timer or a permit. Count them.

    Timers stay in the queues that are `served`, since Celery's workers would be holding those.
    """
    cursor, wait_lists = b"0", list[str]()
    while True:
        cursor, page = connection.call("SCAN", cursor, "MATCH", f"{keys.WAIT_LIST}*", "COUNT", 5000)
        wait_lists += (key.decode() for key in page)
        if cursor == b"0":
            break
    # In this order, because a step moves on from a timer or a wait list to a ready queue.
    reason, unserved = "its queue was purged", {*queues} - {*served}
    runs = {step.run for step in _steps(connection, [keys.TIMERS], unserved, purge=reason)}
    runs |= {step.run for step in _steps(connection, wait_lists, queues, purge=reason)}
    lists = _ready_queues(connection, queues)
    runs |= {step.run for step in _steps(connection, lists, queues, purge=reason)}
    return len(runs)


def _ready_queues(connection: Connection, queues: Collection[str]) -> list[str]:
    names = (name.decode() for name in connection.call("ZRANGE", keys.READY_QUEUES, 0, -1))
    return [keys.READY + name for name in names if keys.split_ready_queue(name)[1] in queues]


def _steps(
    connection: Connection,
    lists: Iterable[str],
    queues: Collection[str],
    *,
    pages: int = 2**31,
    **more: str,
) -> Iterator[WaitingStep]:
    for key in lists:
        request = {"key": key, "offset": 0, "queues": dict.fromkeys(queues, True), **more}
        for _ in range(pages):
            reply = connection.run(replies.WAITING, request)
            yield from (WaitingStep(**step) for step in reply["steps"])
            if "offset" not in reply:
                break
            request["offset"] = reply["offset"]
