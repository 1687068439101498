"""Sends a flow's plain tasks through their own `apply_async`, if the app has hooked into that.

An overridden `apply_async`, a publish signal and tracing all expect what Celery does: a task is
sent by whoever comes before it, while that one's context still stands. So the caller sends a
flow's first tasks, and each step sends the next. Nothing reaches the broker. What each message
would have said becomes a `MessageRecord`, which is stored with the sender's own result.

A task that nobody has sent, such as one after a `sleep`, is sent just before it starts.
"""

import logging
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from inspect import unwrap
from itertools import islice
from types import SimpleNamespace
from typing import Any

from celery import Celery, Task, signals
from celery.app.task import Context
from celery.utils.saferepr import saferepr

from duly.celery import binding, kombu_json, positions
from duly.celery.engine import Engine
from duly.celery.interception import Intercepted, intercept
from duly.celery.options import headers_in
from duly.celery.registry import AnySignature
from duly.config.durations import instant
from duly.graph import Graph, Node
from duly.ledger import Ledger, NewRun, keys, values
from duly.ledger.graphs import milliseconds
from duly.ledger.records import Address, MessageRecord, frame_of
from duly.ledger.runs import Submission, new_id
from duly.worker.attempt import Arguments, Attempt, EndAttempt

logger = logging.getLogger("duly")

Headers = dict[str, Any]

_MOST = 500  # messages for one script. The rest of a larger group are sent as they start.
_BEFORE, _AFTER, _SENT = signals.before_task_publish, signals.after_task_publish, signals.task_sent
_APPLY_ASYNC, _SEND_TASK = unwrap(Task.apply_async), unwrap(Celery.send_task)  # Sentry wraps both
# The headers that the ledger has its own values for.
_OF_THE_LEDGER = frozenset(
    {"lang", "task", "id", "root_id", "retries", "timelimit", "ignore_result", "group"}
    | {"group_index", "replaced_task_nesting"}
)
_OF_ONE_MESSAGE = frozenset(
    {"parent_id", "eta", "expires", "shadow", "argsrepr", "kwargsrepr", "stamps", "stamped_headers"}
)
_NO_EVENTS = SimpleNamespace(publish=lambda *_, **__: None)


class _Hooks:
    """Which of an app's tasks have to be sent. For the others, nothing could tell."""

    def __init__(self, app: Celery) -> None:
        self._app, self._sends_events = app, bool(app.conf.task_send_sent_event)
        self._has_headers: bool = app.conf.task_protocol != 1
        self._own_send_task = not type(app).send_task.__module__.startswith(("celery.", "duly."))

    def cover(self, node: Node) -> bool:
        if node.adopted and node.kind == "step" and (task := self._app.tasks.get(node.step)):
            is_overridden = getattr(task.apply_async, "__func__", None) is not _APPLY_ASYNC
            return self._has_headers and (is_overridden or self._sends_events or self.cover_all())
        return False

    def cover_all(self, *, has_tasks: bool = True) -> bool:
        if _BEFORE.receivers or _AFTER.receivers or _SENT.receivers:
            return self._has_headers
        is_overridden = self._own_send_task or Celery.send_task is not _SEND_TASK
        return has_tasks and is_overridden and self._has_headers


_hooks = lru_cache(maxsize=1)(_Hooks)


@dataclass
class _Sender:
    """Sends tasks of one run, and collects the large values that their records refer to."""

    app: Celery
    ledger: Ledger
    run: str
    given: Headers  # by the flow's caller, for every task
    fields: values.Fields = field(default_factory=dict)
    added: Headers = field(default_factory=dict)  # by hooks, to the last message
    answer: object = None  # what the last `apply_async` returned

    def send_all(
        self, graph: Graph, start: Address, call: bytes, but: Mapping[Address, object] = {}
    ) -> dict[Address, MessageRecord]:
        """Send the tasks that get `call`, which is [args, kwargs], when `start` is entered."""
        found, hooks = {}, _hooks(self.app)
        for address, node in islice(_receivers(graph, start, but), _MOST):
            if hooks.cover(node):
                args, kwargs = ([], {}) if node.immutable else kombu_json.load(call)
                own, named = kombu_json.copy([node.args, node.kwargs])
                found[address] = self.send(node, address, ([*args, *own], named | kwargs))
        return found

    def send(
        self,
        node: Node,
        address: Address,
        call: Arguments,
        over: Headers | None = None,
        **more: object,
    ) -> MessageRecord:
        """Send one task. The headers in `over` replace any that hooks give."""
        task: Any = self.app.tasks[node.step]
        subject = f"The input of {node.step}"
        before = kombu_json.dump_input(call, subject)
        headers = self.given | kombu_json.copy(node.headers)
        options = self._options(node, headers) | {"task_id": f"{self.run}:{address}"} | more
        message = self.publish(node.step, partial(task.apply_async, *call, **options), headers)
        if message is None:
            return {"dropped": f"the apply_async of {node.step} did not send it"}
        record = self._record(node, message, over or {})
        if (after := kombu_json.dump_input(message.body[:2], subject)) != before:
            record["arguments"] = values.pack_arguments(after, uuid.uuid4().hex, self.fields)
        return record

    def publish(self, name: str, send: Callable[[], object], given: Headers) -> Intercepted | None:
        message = intercept(self.app, name, send)
        self.answer, headers = message.answer, message.headers
        added = headers.keys() - _OF_THE_LEDGER - _OF_ONE_MESSAGE
        self.added |= {x: headers[x] for x in added if headers[x] != given.get(x)}
        return None if message.body is None else message

    def pack(self, value: object, subject: str) -> str:
        return values.pack(kombu_json.dump(value, subject), uuid.uuid4().hex, self.fields, subject)

    def _now(self) -> float:
        return (self.ledger.connection.clock or time.time)()

    def _options(self, node: Node, headers: Headers) -> dict[str, object]:
        headers = dict(headers)
        options = {name: headers.pop(name, None) for name in ("shadow", "argsrepr", "kwargsrepr")}
        options |= {"stamped_headers": headers.pop("stamped_headers", None)}
        options |= headers.pop("stamps", {})
        options |= {"headers": headers or None, "root_id": self.run, "priority": node.priority}
        options["ignore_result"] = True  # or the backend would begin to listen for it
        options |= {"time_limit": node.time_limit, "soft_time_limit": node.soft_time_limit}
        options["countdown"] = node.at - self._now() if node.at else node.delay
        # Celery leaves out the default queue too, so that `setdefault` in a base class works.
        options["queue"] = None if node.queue == self.app.conf.task_default_queue else node.queue
        return {name: value for name, value in options.items() if value is not None}

    def _record(self, node: Node, message: Intercepted, over: Headers) -> MessageRecord:
        headers = {k: x for k, x in message.headers.items() if k not in _OF_THE_LEDGER and x != {}}
        headers = {name: x for name, x in headers.items() if x is not None} | over
        # Celery's own text of the arguments could hold a secret that the ledger has left out.
        for name, value in zip(("argsrepr", "kwargsrepr"), message.body, strict=False):
            if headers.get(name) == saferepr(value, self.app.amqp.argsrepr_maxsize):
                del headers[name]
        hard, soft = message.headers["timelimit"]
        queue, priority = message.queue or node.queue, binding.clamp(message.priority)
        changed = {"headers": headers, "queue": queue, "priority": priority}
        changed |= {"time_limit": hard, "soft_time_limit": soft}
        record: MessageRecord = {"fields": self.pack(changed, f"A header of {node.step}")}
        if queue != node.queue:
            record["ready_queue"] = keys.ready_queue(queue, node.step)
        if priority is not None:
            record["priority"] = priority
        # These go by this host's clock, which need not be the ledger's.
        if eta := headers.get("eta"):
            record["delay"] = milliseconds(instant(eta) - time.time()) or 0
        if (expires := headers.get("expires")) and not (node.expires or node.expires_in):
            record["expires"] = milliseconds(instant(expires) - time.time() + self._now()) or 0
        return record


def _receivers(
    graph: Graph, address: Address, but: Mapping[Address, object] = {}
) -> Iterator[tuple[Address, Node]]:
    """Yield the nodes that get a value as soon as the one at `address` does."""
    number = int(address.rpartition("/")[2].partition(".")[0])
    position = graph.positions[number]
    if address in but:
        return
    if position.node.kind != "group":
        yield address, position.node
        return
    after_links = [position.next] if position.node.through and position.next else []
    for inner in (*graph.heads(number), *after_links):
        yield from _receivers(graph, positions.address_of(inner, address), but)


def may_hook(new_run: NewRun, given: Headers) -> bool:
    """Whether `prepare` may run the app's own code, or use the ledger."""
    return bool(given or new_run.graph.adopts or _BEFORE.receivers or _AFTER.receivers)


def prepare(
    engine: Engine, new_run: NewRun, task_id: str | None, given: Headers
) -> Submission | str:
    """Send a run's first tasks, and return it to be recorded, or the id of a run that stands for it."""
    if not may_hook(new_run, given):
        return Submission(new_run, task_id)
    app, runs, hooks = engine.app, engine.ledger.runs, _hooks(engine.app)
    covers_flow = hooks.cover_all(has_tasks=new_run.graph.adopts)
    is_hooked = covers_flow or any(map(hooks.cover, positions.first_tasks(new_run.graph)))
    # A second call with the same id starts nothing, so it must take no lock in `apply_async`.
    if not (is_hooked or given) or (task_id and runs.is_taken(task_id)):
        return Submission(new_run, task_id)
    sender = _Sender(app, engine.ledger, task_id or new_id(), given, new_run.fields)
    new_run.messages = sender.send_all(new_run.graph, "0", new_run.arguments)
    if covers_flow and not new_run.messages:
        # The run's headers, such as those of its trace, come from sending the flow itself.
        args, kwargs = kombu_json.load(new_run.arguments)
        options: Any = {
            "task_id": sender.run,
            "ignore_result": True,
            "event_dispatcher": _NO_EVENTS,
        }
        send = partial(Celery.send_task, app, new_run.name, args, kwargs, **options)
        sender.publish(new_run.name, send, given)
    elif new_run.messages and all("dropped" in x for x in new_run.messages.values()):
        # A base class that drops a duplicate answers with the result of the call under way.
        other = str(getattr(sender.answer, "id", "")).rpartition(":")[0]
        found = not task_id and engine.ledger.history.in_redis([other])
        if found and found[0]["name"] == new_run.name:
            return other
    new_run.headers = sender.pack([sender.added, given], f"A header of {new_run.name}")
    return Submission(new_run, sender.run, named=task_id is not None)


def run_headers(attempt: Attempt) -> tuple[Headers, Headers]:
    """Return the headers that hooks added to the flow's call, and those that its caller gave."""
    if not (claim := attempt.claim).headers:
        return {}, {}
    added, given = kombu_json.load(attempt.context.ledger.values.load(claim.run, claim.headers))
    return added, given


def _sender(app: Celery, attempt: Attempt) -> _Sender:
    ledger, given = attempt.context.ledger, run_headers(attempt)[1]
    return _Sender(app, ledger, attempt.claim.run, given, attempt.sent().fields)


def send_next(app: Celery, attempt: Attempt, result: object) -> None:
    """Send the tasks that get a step's result. One that cannot be sent now fails as it starts."""
    if not any(map(_hooks(app).cover, positions.next_tasks(attempt))):
        return
    if attempt.node.kind != "step" or attempt.hides_secrets:
        return
    claim, graph, following = attempt.claim, attempt.graph, attempt.position.next
    address = None if following is None else positions.address_of(following, claim.address)
    try:
        output = attempt.definition.contract.dump_output(result)
        if address is None:
            reply = attempt.context.client.arrive(claim, output)
            if "address" not in reply:
                return
            ledger, address = attempt.context.ledger, reply["address"]
            graph = ledger.graphs.load(reply["graph"])
            output = ledger.values.load(claim.run, reply["input"])
        dropped = positions.dropped_by(attempt)
        sent = _sender(app, attempt).send_all(graph, address, b"[[%s],{}]" % output, dropped)
    except Exception as error:
        logger.debug("What follows %s was not sent: %r", attempt.node.step, error)
    else:
        attempt.sent().update({"messages": sent})


def send_replacement(app: Celery, attempt: Attempt, canvas: AnySignature) -> None:
    if _hooks(app).cover(attempt.node):
        graph = attempt.context.app.compile(canvas, attempt)
        sent = _sender(app, attempt).send_all(graph, frame_of(attempt.claim) + "0", b"[[],{}]")
        attempt.sent().update({"messages": sent})


def send_retry(app: Celery, attempt: Attempt, retry: AnySignature) -> None:
    """Send a task again for `self.retry()`, whose options may differ from the last attempt's."""
    node, options = attempt.node, retry.options
    wanted: dict[str, Any] = {
        name: options.get(name) for name in ("priority", "time_limit", "soft_time_limit")
    }
    wanted |= {"queue": binding.queue_of(app, options) or app.conf.task_default_queue}
    again = replace(node, **wanted, headers=headers_in(options), delay=None, at=None)
    if again == replace(node, delay=None, at=None) and not _hooks(app).cover(node):
        return
    if any(isinstance(argument, Context) for argument in retry.args):
        return  # an errback that Celery would call directly
    timing = {name: options[name] for name in ("retries", "countdown", "eta") if options.get(name)}
    call = list(retry.args), dict(retry.kwargs)
    message = _sender(app, attempt).send(again, attempt.claim.address, call, **timing)
    message.pop("delay", None)  # the commit has it
    if "dropped" not in message:  # as a duplicate of itself, which would lose it
        attempt.sent().update({"message": message})


def send_late(app: Celery, attempt: Attempt, call: Arguments) -> None:
    """If a task has not been sent and must be, send it, and give up the claim."""
    if attempt.claim.message or not _hooks(app).cover(attempt.node):
        return
    # No context stands here, so hooks would find nothing, or what another run has left behind.
    added, given = run_headers(attempt)
    node, sender = replace(attempt.node, delay=None, at=None), _sender(app, attempt)
    over = {name: value for name, value in (given | added).items() if name not in node.headers}
    message = sender.send(node, attempt.claim.address, call, over)
    raise EndAttempt(outcome="sent", message=message)
