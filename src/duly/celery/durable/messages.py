"""A Celery message as the ledger keeps it: `[args, kwargs, embed, envelope]`, in kombu's JSON.

The first three are the body of Celery's protocol 2. A body in another format is in the envelope.
"""

from base64 import b64decode, b64encode
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from celery import Celery
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu import compression, serialization
from kombu.utils import json
from kombu.utils.encoding import ensure_bytes

from duly import limits
from duly.celery import binding, kombu_json
from duly.celery.registry import AnyTask
from duly.errors import UsageError
from duly.graph import Graph, Node
from duly.ledger import Ledger, RunRecord
from duly.ledger.records import RunSpec, TaskSpec
from duly.ledger.tasks import run_id

SETTING = "duly_interrupted"
JSON = "application/json"
_USUAL_PRIORITY = 5  # the ledger's, so that tasks and flows take turns
_encode = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(slots=True)
class Message:
    """It has the attributes that Celery's `Request` reads from one of kombu's."""

    body: str | bytes | None  # none if it was stored as JSON, and so is decoded already
    content_type: str
    content_encoding: str
    headers: dict[str, Any]
    properties: dict[str, Any]  # with `delivery_info`, `delivery_tag` and `priority`
    queue: str
    payload: Any = None

    @property
    def delivery_info(self) -> dict[str, Any]:
        info: dict[str, object] = self.properties["delivery_info"]
        return info

    @classmethod
    def read(cls, text: bytes) -> Self:
        """Return a stored message. Its body is not decoded until `decode` has accepted its type."""
        try:
            *payload, envelope = kombu_json.load(text)
        except ValueError:  # such as a lone surrogate, which only Python's own parser takes
            *payload, envelope = json.loads(text)
        if "body" in envelope:
            return cls(**envelope | {"body": b64decode(envelope["body"])})
        return cls(None, JSON, "utf-8", **envelope, payload=payload)

    @classmethod
    def of(cls, ledger: Ledger, run: RunRecord) -> Self:
        return cls.read(ledger.values.load(run["id"], run["input"][1:]))

    def encoded(self) -> str | bytes:
        return _encode(self.payload) if self.body is None else self.body

    def decode(self, accept: set[str]) -> Any:
        if self.payload is None or JSON not in accept:
            body = self.encoded()
            if method := self.headers.get("compression"):
                body = compression.decompress(ensure_bytes(body), method)
            self.payload = serialization.loads(
                body, self.content_type, self.content_encoding, accept=accept
            )
        return self.payload

    def text(self) -> str:
        envelope = {"headers": self.headers, "properties": self.properties, "queue": self.queue}
        body = self.encoded()
        if self.content_type == JSON and _is_kombus_json() and not self.headers.get("compression"):
            body = body if isinstance(body, str) else body.decode()
            return f"{body.strip()[:-1]},{_encode(envelope)}]"
        envelope["body"] = b64encode(ensure_bytes(body)).decode()
        envelope |= {"content_type": self.content_type, "content_encoding": self.content_encoding}
        shown = [self.headers.get("argsrepr"), self.headers.get("kwargsrepr")]
        return _encode([shown, {}, None, envelope])

    def time(self, header: str, app: Celery) -> float | None:
        """Return its `eta` or `expires`, in seconds since the epoch."""
        moment = maybe_iso8601(self.headers.get(header))
        return maybe_make_aware(moment, app.timezone).timestamp() if moment else None

    def spec(self, task: AnyTask) -> tuple[TaskSpec, Graph]:
        app, text = task.app, self.text()
        limits.VALUE_BYTES.check(len(text), f"The message for {task.name}")
        graph = _graph(task, self.queue, *self.headers.get("timelimit") or (None, None))
        run: RunSpec = {
            "id": run_id(self.headers["id"]),
            "name": task.name,
            "graph": graph.hash,
            "delivery_tag": self.properties["delivery_tag"],
        }
        priority = max(0, min(int(self.properties.get("priority") or 0), 9))
        # The highest number goes first on RabbitMQ, and last on Redis. Below 0 is for alerts.
        if _uses_amqp(app):
            run["priority"] = 9 - priority
        elif priority:
            run["priority"] = _USUAL_PRIORITY + priority
        if self.headers.get("eta") and (eta := self.time("eta", app)):
            run["due"] = int(eta * 1000) + 1
        return {"run": run, "message": text}, graph


@lru_cache(maxsize=1)  # reading the setting is a twentieth of the cost of a call
def _uses_amqp(app: Celery) -> bool:
    return "amqp" in str(app.conf.broker_write_url).partition(":")[0]


def _is_kombus_json() -> bool:
    return serialization.registry._decoders.get(JSON) is json.loads  # type: ignore[attr-defined]


def on_interruption(app: Celery) -> Any:
    """Return what becomes of an interrupted task that does not say that it is safe to repeat."""
    if (choice := app.conf.get(SETTING, "ask")) not in ("ask", "rerun", "fail"):
        raise UsageError(f"The setting {SETTING} is {choice!r}. Make it 'ask', 'rerun' or 'fail'.")
    return choice


@lru_cache(maxsize=1024)
def _graph(task: Any, queue: str, hard: float | None, soft: float | None) -> Graph:
    # Celery's own tasks only pass values on, except those that call the user's.
    passes_on = task.name in ("celery.accumulate", "celery.chord_unlock", "celery.backend_cleanup")
    repeats = task.acks_late or task.retry_on_worker_lost or passes_on
    report = Node("step", task.name, adopted=True, durable=True, queue=queue, priority=0)
    node = Node("step", task.name, adopted=True, durable=True, queue=queue, handlers=[[report]])
    node.interrupted = "rerun" if repeats else on_interruption(task.app)
    node.time_limit, node.soft_time_limit, node.semaphores = hard, soft, binding.rate_of(task)
    return Graph([node])
