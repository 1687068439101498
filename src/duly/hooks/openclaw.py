"""The requests and replies of OpenClaw's `/hooks/agent`."""

import math
import uuid
from typing import Annotated, Literal

from pydantic import BaseModel, Field, StrictBool, ValidationError
from pydantic_core import to_json

from duly.config.base import explain
from duly.errors import InvalidValue
from duly.hooks.auth import Headers
from duly.hooks.contract import checked_name, digest_of
from duly.hooks.event_log import Event
from duly.hooks.settings import Hook

_STATUS = {"succeeded": "ok", "skipped": "skipped", "failed": "error", "cancelled": "error"}


class Request(BaseModel):
    message: Annotated[str, Field(pattern=r"\S")]
    name: str | None = None
    agentId: str | None = None
    sessionKey: str | None = None
    sessionMode: Literal["isolated", "persistent"] = "isolated"
    idempotencyKey: str | None = None
    waitForCompletion: StrictBool = False
    wakeMode: Literal["now", "next-heartbeat"] = "now"
    deliver: StrictBool = True
    channel: str | None = None
    to: str | None = None
    accountId: str | None = None
    model: Annotated[str, Field(max_length=200)] | None = None
    thinking: Annotated[str, Field(pattern=r"^[A-Za-z]{0,20}$")] | None = None
    timeoutSeconds: float | None = None

    def ignored(self, *, prompted: bool) -> list[str]:
        """Name the fields that mean nothing to its job."""
        names = ("accountId",) if prompted else ("model", "thinking", "accountId")
        return [name for name in names if getattr(self, name)]


def read(hook: Hook, body: object, headers: Headers) -> tuple[Event, Request]:
    try:
        request = Request.model_validate(body)
    except ValidationError as error:
        raise InvalidValue(f"{explain(error)}.") from None
    if request.sessionMode == "persistent":
        raise InvalidValue('No conversation is kept between runs. Send sessionMode "isolated".')
    if request.sessionKey and not hook.session_keys:
        raise InvalidValue("sessionKey is not allowed. Set session_keys = true on the hook.")
    digest = digest_of(request.model_dump(exclude={"idempotencyKey", "waitForCompletion"}))
    key = headers.get("idempotency-key") or headers.get("x-openclaw-idempotency-key")
    key = key or request.idempotencyKey
    # To these senders a changed message under an old key is a new request, and no conflict.
    name = f"{checked_name(key, 'idempotency key')}#{digest[:12]}" if key else str(uuid.uuid4())
    payload = to_json(request.model_dump(include={"name", "message"}, exclude_none=True)).decode()
    event = Event(name, payload, digest, variant=_variant(hook, request))
    event.key = checked_name(request.sessionKey, "sessionKey") if request.sessionKey else name
    return event, request


def agent_job(hook: Hook, request: Request) -> str:
    if (agent := (request.agentId or "").strip() or "main") not in hook.agents:
        raise InvalidValue(f"agentId {agent[:60]!r} is not among the hook's `agents`.")
    return hook.agents[agent]


def _variant(hook: Hook, request: Request) -> str:
    """Return the job and the overrides of its options. `Router` checks and applies them."""
    overrides = {
        "job": agent_job(hook, request),
        "deliver": _channels(hook, request),
        "model": (request.model or "").strip() or None,
        "thinking": (request.thinking or "").lower() or None,
        "timeout": max(0, math.ceil(request.timeoutSeconds or 0)) or None,
    }
    return to_json({name: value for name, value in overrides.items() if value is not None}).decode()


def _channels(hook: Hook, request: Request) -> list[str] | None:
    """Return None for the job's own."""
    if not request.deliver:
        return []
    channel = None if request.channel == "last" else request.channel
    if bool(channel) != bool(request.to):
        raise InvalidValue("Send both channel and to, or neither.")
    if not channel:
        return None
    if (destination := f"{channel}:{request.to}") not in hook.destinations:
        raise InvalidValue(f"{destination[:80]!r} is not among the hook's `destinations`.")
    return [hook.destinations[destination]]


def completion(request: Request, state: str, reply: str, delivery: str) -> dict[str, object] | None:
    """Say how a run ended, if it has. As in OpenClaw, this never holds the reply's text."""
    status = _STATUS.get(state)
    fields: dict[str, object] = {
        "status": status,
        "replyDisposition": reply,
        "delivered": delivery == "delivered",
    }
    fields["deliveryAttempted"] = delivery in ("delivered", "failed", "retrying", "unknown")
    if delivery == "failed":
        fields["deliveryError"] = "delivery-failed"
    elif request.deliver and reply != "visible" and status == "ok":
        fields["deliverySuppressionReason"] = reply
    return fields if status else None
