"""Models of an OpenClaw job. They accept every older format that OpenClaw itself still reads."""

from typing import Any

from duly.importers.agents.records import Instant, Lowercase, NonNegative, Record, Words, aliases

_DELIVERY_HINTS = {"provider": "channel", "channel": "channel", "to": "to"}
_DELIVERY_HINTS |= {"threadId": "threadId", "bestEffortDeliver": "bestEffort"}
_FORMERLY_TOP_LEVEL: tuple[str, ...] = (
    "model",
    "thinking",
    "timeoutSeconds",
    "toolsAllow",
    "deliver",
)
_FORMERLY_TOP_LEVEL += tuple(_DELIVERY_HINTS)
_PAYLOAD_KINDS = {"argv": "command", "message": "agentturn", "text": "systemevent"}


class Timing(Record):
    kind: Lowercase = ""
    expr: str | None = aliases("expr", "cron")
    tz: str | None = None
    stagger_ms: NonNegative | None = None
    every_ms: NonNegative | None = aliases("everyMs", "ms")
    anchor_ms: Instant | None = None
    at: Instant | None = aliases("atMs", "at")


class Payload(Record):
    kind: Lowercase = ""
    message: str | None = aliases("message", "text")
    model: str | None = None
    fallbacks: list[str] | None = aliases("fallbacks", "modelFallbacks")
    thinking: str | None = None
    tools_allow: Words | None = None
    timeout_seconds: NonNegative | None = None
    argv: list[str] = []
    cwd: str | None = None
    env: dict[str, str] | None = None
    input: str | None = None

    @staticmethod
    def upgrade(raw: dict[str, object]) -> dict[str, Any]:
        kind = next((kind for key, kind in _PAYLOAD_KINDS.items() if key in raw), "")
        return {"kind": kind} | raw


class Automation(Record):
    schedule: Timing
    payload: Payload
    description: str | None = None
    agent_id: Lowercase | None = aliases("agentId", "effectiveAgentId")
    created_at_ms: Instant | None = aliases("createdAtMs", "updatedAtMs")
    declaration_key: str = ""
    session_key: str | None = None
    session_target: Lowercase | None = None
    delivery: dict[str, Any] | None = None
    failure_alert: dict[str, Any] | bool | None = None
    trigger: Any = None
    display_name: str | None = None
    wake_mode: Lowercase = "now"
    delete_after_run: bool = False
    next_run_at_ms: Instant | None = None

    @staticmethod
    def upgrade(raw: dict[str, Any]) -> dict[str, Any]:
        if isinstance(state := raw.get("state"), dict) and type(state.get("nextRunAtMs")) is int:
            raw["nextRunAtMs"] = state["nextRunAtMs"]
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
            raw.setdefault("delivery", {"mode": "webhook"})
        return raw | {"payload": payload}
