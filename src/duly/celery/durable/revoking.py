"""`revoke` for the tasks of a durable app. It is kept in the ledger, so no worker need be up."""

import signal
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from kombu.utils.functional import maybe_list

from duly.celery.durable.messages import Message
from duly.celery.engine import Engine
from duly.ledger import Ledger


def note(engine: Engine, command: str, arguments: Mapping[str, object]) -> None:
    """Record a control command, if it is one that revokes tasks."""
    terminate = command == "terminate" or bool(arguments.get("terminate"))
    terminate &= not is_soft(arguments.get("signal"))  # which is for the task's worker to do
    if command in ("revoke", "terminate"):
        ids = list(map(str, maybe_list(arguments.get("task_id")) or ()))
        # Celery fails a chord's body and then revokes it. A worker must find it failed already.
        engine.app.backend.flush_results()  # type: ignore[attr-defined]
        engine.ledger.tasks.revoke(ids, terminate=terminate)
    elif command == "revoke_by_stamped_headers":
        stamps = arguments["headers"]
        if isinstance(stamps, list):  # from the command line
            stamps = dict(x.split("=", 1) for x in stamps)
        engine.ledger.tasks.revoke_stamps(stamps_of({"stamped_headers": stamps, "stamps": stamps}))


def is_soft(name: object) -> bool:
    """Whether it names the signal that Celery's children take for a soft time limit."""
    return name == signal.SIGUSR1 or str(name).upper() in ("SIGUSR1", "USR1")


def with_revoked_stamp(ledger: Ledger, runs: Iterable[str]) -> list[str]:
    return [
        run["id"]
        for run in ledger.history.in_redis(list(runs))
        if "delivery_tag" in run
        and ledger.tasks.has_revoked_stamp(stamps_of(Message.of(ledger, run).headers))
    ]


def stamps_of(headers: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    stamps = headers.get("stamps") or {}
    for name in headers.get("stamped_headers") or ():
        yield from ((name, value) for value in maybe_list(stamps.get(name)) or ())
