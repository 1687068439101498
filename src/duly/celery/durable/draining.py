"""The way back to stock Celery: empty the ledger of an app that is no longer durable."""

import time
from collections import Counter
from collections.abc import Iterator

from kombu import serialization

from duly.celery.durable.execution import HANDED_BACK
from duly.celery.durable.messages import Message
from duly.celery.engine import Engine
from duly.errors import UsageError
from duly.ledger import RunRecord, keys


def drain(engine: Engine) -> Iterator[Counter[str]]:
    """Have the workers hand waiting tasks back to the broker, and finish the rest.

    Yield what the open runs wait for, now and then, until there are none.
    """
    if engine.durable:
        raise UsageError(
            "This app is still durable. Deploy it without durable=True, and then drain."
        )
    ledger, handed_back = engine.ledger, dict[str, str]()  # the run of each task
    while True:
        left, waiting = Counter[str](), []
        for run in (
            x for ids in ledger.history.pages(keys.OPEN) for x in ledger.history.in_redis(ids)
        ):
            task_id, why = _reason_to_stay(engine, run)
            if not why and handed_back.setdefault(task_id, run["id"]) != run["id"]:
                raise UsageError(
                    f"A worker has recorded task {task_id} again, so it is still durable. "
                    "Restart it without durable=True."
                )
            left[why or "on their way to the broker"] += 1
            waiting += [] if why else [run["id"]]
        if not left:
            return
        ledger.tasks.withdraw(waiting, HANDED_BACK)
        yield left
        time.sleep(0.5)


def _reason_to_stay(engine: Engine, run: RunRecord) -> tuple[str, str | None]:
    """Return a run's task id, and why the ledger must keep it for now."""
    if run.get("asking"):
        return run["id"], "waiting in `duly inbox`"
    if "delivery_tag" not in run:
        return run["id"], "of flows"
    if run["state"] != "waiting" or "ending" in run:
        return run["id"], "queued or running"
    message = Message.of(engine.ledger, run)
    accepted = serialization.prepare_accept_content(engine.app.conf.accept_content) or set()
    embed = message.decode(accepted)[2] or {}
    # A stock worker could not count it in the ledger.
    is_part = embed.get("chord") or any(x["options"].get("chord") for x in embed.get("chain") or ())
    return message.headers["id"], "waiting as parts of chords" if is_part else None
