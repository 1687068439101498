"""Models of an OpenClaw job. They accept every older format that OpenClaw itself still reads."""

from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)
from pydantic.alias_generators import to_camel

_DELIVERY_HINTS = {"provider": "channel", "channel": "channel", "to": "to"}
_DELIVERY_HINTS |= {"threadId": "threadId", "bestEffortDeliver": "bestEffort"}
_FORMERLY_TOP_LEVEL = ("model", "thinking", "timeoutSeconds", "deliver", *_DELIVERY_HINTS)
_PAYLOAD_KINDS = {"argv": "command", "message": "agentturn", "text": "systemevent"}


def _from_milliseconds(value: Any) -> object:
    is_number = isinstance(value, int | float) or (isinstance(value, str) and value.isdecimal())
    try:
        return datetime.fromtimestamp(int(value) // 1000, UTC) if is_number else value
    except (OverflowError, OSError):
        raise ValueError("that is not a time in milliseconds") from None


Lowercase = Annotated[str, AfterValidator(lambda word: word.strip().lower())]
Instant = Annotated[datetime, BeforeValidator(_from_milliseconds)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def _aliases(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


class _Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, coerce_numbers_to_str=True, extra="allow", defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, raw: object) -> object:
        if not isinstance(raw, dict):
            return raw
        return cls.upgrade({key: value for key, value in raw.items() if value not in (None, "")})

    @staticmethod
    def upgrade(raw: dict[str, Any]) -> dict[str, Any]:
        """Rewrite older formats into the current one."""
        return raw


class Timing(_Model):
    kind: Lowercase = ""
    expr: str | None = _aliases("expr", "cron")
    tz: str | None = None
    stagger_ms: NonNegative | None = None
    every_ms: NonNegative | None = _aliases("everyMs", "ms")
    anchor_ms: Instant | None = None
    at: Instant | None = _aliases("atMs", "at")


class Payload(_Model):
    kind: Lowercase = ""
    message: str | None = _aliases("message", "text")
    model: str | None = None
    fallbacks: list[str] | None = _aliases("fallbacks", "modelFallbacks")
    thinking: str | None = None
    tools_allow: list[str] | None = None
    timeout_seconds: NonNegative | None = None
    argv: list[str] = []
    cwd: str | None = None
    env: dict[str, str] | None = None
    input: str | None = None

    @staticmethod
    def upgrade(raw: dict[str, Any]) -> dict[str, Any]:
        kind = next((kind for key, kind in _PAYLOAD_KINDS.items() if key in raw), "")
        return {"kind": kind} | raw


class Automation(_Model):
    schedule: Timing
    payload: Payload
    description: str | None = None
    agent_id: Lowercase | None = _aliases("agentId", "effectiveAgentId")
    created_at_ms: Instant | None = _aliases("createdAtMs", "updatedAtMs")
    declaration_key: str = ""
    session_target: Lowercase | None = None
    delivery: dict[str, Any] | None = None
    failure_alert: dict[str, Any] | bool | None = None
    trigger: Any = None

    @staticmethod
    def upgrade(raw: dict[str, Any]) -> dict[str, Any]:
        if isinstance(raw.get("schedule"), str):
            raw["schedule"] = {"expr": raw["schedule"]}
        if not isinstance(raw.get("payload"), dict):
            # `command` was never for a shell: it is text for the main conversation.
            if not (key := next(filter(raw.get, ("message", "text", "command")), None)):
                return raw
            raw["payload"] = {"message" if key == "message" else "text": raw.pop(key)}
        payload = {key: raw.pop(key) for key in _FORMERLY_TOP_LEVEL if key in raw} | raw["payload"]
        hints = {new: payload.pop(old) for old, new in _DELIVERY_HINTS.items() if old in payload}
        if (deliver := payload.pop("deliver", None)) is not None or hints:
            stated = raw["delivery"] if isinstance(raw.get("delivery"), dict) else {}
            raw["delivery"] = stated | {"mode": "none" if deliver is False else "announce"} | hints
        if raw.pop("notify", None) is True:
            raw.setdefault("delivery", {"mode": "webhook", "to": "cron.webhook in its settings"})
        return raw | {"payload": payload}
