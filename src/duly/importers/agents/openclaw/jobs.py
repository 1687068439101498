"""Translates an OpenClaw job into duly's options."""

import re
import shlex
from functools import partial
from pathlib import Path

from duly.config.durations import in_words
from duly.importers.agents import chats, prompts, records
from duly.importers.agents.installation import Installation, home_of
from duly.importers.agents.openclaw import agents, schedules
from duly.importers.agents.openclaw.models import Automation, Payload
from duly.importers.entry import LONG_TIMEOUT, Channel, Entry, Unsupported, fingerprint

# OpenClaw's own records, which say nothing of what a job does.
_BOOKKEEPING = re.compile(
    r"id|jobId|name|enabled|state|status|configRevision|effectiveAgentId|payload.toolsAllowIsDefault|"
    r"(created|updated|running|nextRun)At(Ms)?|(last|consecutive)[A-Z]\w*"
)
_UNSUPPORTED_KINDS = {
    "heartbeat": "it is OpenClaw's own heartbeat",
    "script": "it is JavaScript that calls OpenClaw's tools, which only OpenClaw can run",
}
# A session that belongs to one chat, as in agent:main:telegram:group:-100:topic:5.
_CHAT_SESSION = re.compile(r"agent:[^:]+:(telegram|discord|slack):(?:direct|dm|group|channel):(.+)")
_OF_COMMANDS = ("argv", "cwd", "env", "input")
_OF_PROMPTS = ("message", "model", "fallbacks", "thinking", "tools_allow")
_OF_SCHEDULES = {"cron": {"expr", "stagger_ms"}, "every": {"every_ms", "anchor_ms"}, "at": {"at"}}


def read(
    jobs: list[object], path: Path | None, tz: str, keeps_runner: bool
) -> tuple[list[Entry], list[str]]:
    """With `keeps_runner`, prompts still run in OpenClaw."""
    claw = Installation(home_of(path, "OPENCLAW_STATE_DIR", "~/.openclaw"), tz, True)
    claw.read_config("openclaw.json")
    notes = [
        "OpenClaw retried passing errors, and disabled a job after ten failures. duly records a "
        'failure and waits for the next slot, unless the job has on_failure = "retry".'
    ]
    translate = partial(_translate, claw, keeps_runner)
    return list(records.entries(jobs, translate)), claw.notes + notes


def _translate(
    claw: Installation, keeps_runner: bool, raw: dict[str, object], entry: Entry
) -> None:
    job = Automation.model_validate(raw)
    payload, is_command = job.payload, job.payload.kind == "command"
    _refuse_what_stays(job)
    entry.options = {
        "description": job.description or job.display_name,
        **schedules.schedule(job, records.id_of(raw), claw.tz, entry),
        **(_command(payload, entry) if is_command else _prompt(job, claw, keeps_runner, entry)),
        "timeout": _timeout(payload, entry.notes),
        "alerts": False if job.failure_alert is False else None,
    }
    _deliver(job, entry)
    if job.wake_mode != "now":
        entry.notes.append(f"With wakeMode {job.wake_mode!r} it could wait. It now runs on time.")
    if job.delete_after_run and "at" in entry.options:
        entry.notes.append("It is not deleted after its run. `duly remove` does that.")
    idle = ["declaration_key", "session_key", *(["display_name"] if job.description else [])]
    idle += ["agent_id", "session_target"] if is_command else []
    idle += [] if "at" in entry.options else ["delete_after_run"]
    others = (x for kind, keys in _OF_SCHEDULES.items() if kind not in entry.options for x in keys)
    unused = job.others(*idle) | job.schedule.others(*others, prefix="schedule.")
    unused |= payload.others(*(_OF_PROMPTS if is_command else _OF_COMMANDS), prefix="payload.")
    records.note_unused(unused, _BOOKKEEPING, entry)


def _refuse_what_stays(job: Automation) -> None:
    if job.payload.kind in _UNSUPPORTED_KINDS:
        raise Unsupported(_UNSUPPORTED_KINDS[job.payload.kind])
    if job.declaration_key.startswith("skill-collection-review:"):
        raise Unsupported("it is OpenClaw's own review of skills")
    is_token = re.fullmatch(r"\s*__openclaw_\w+__\s*", job.payload.message or "")
    if is_token or (job.description or "").startswith("[managed-by="):
        raise Unsupported("it is OpenClaw's own housekeeping, which one of its plug-ins manages")
    if job.trigger:
        raise Unsupported(
            "a JavaScript trigger decides when it runs, and without that it would run every time. "
            "Add it by hand, with a `when` check"
        )


def _timeout(payload: Payload, notes: list[str]) -> str:
    if payload.timeout_seconds is None:
        return "10m" if payload.kind == "command" else "1h"  # as in OpenClaw
    if not payload.timeout_seconds:
        notes.append(f"It had no time limit, and now has {LONG_TIMEOUT}.")
        return LONG_TIMEOUT
    return in_words(payload.timeout_seconds)


def _command(payload: Payload, entry: Entry) -> dict[str, object]:
    if not payload.argv:
        raise Unsupported("its command has no `argv`")
    if not (payload.cwd or "").startswith(("/", "~")):
        entry.notes.append(
            "It started from the Gateway's folder, and now does from the workspace's."
        )
    plain = (
        len(payload.argv) == 3 and payload.argv[0] in ("sh", "/bin/sh") and payload.argv[1] == "-c"
    )
    command = payload.argv[2] if plain else shlex.join(payload.argv)
    return {"command": command, "stdin": payload.input, "cwd": payload.cwd, "env": payload.env}


def _prompt(
    job: Automation, claw: Installation, keeps_runner: bool, entry: Entry
) -> dict[str, object]:
    payload, text = job.payload, job.payload.message
    if payload.kind not in ("agentturn", "systemevent") or not text or not text.strip():
        raise Unsupported(
            f"its payload of kind {payload.kind!r} has no message, text or command to run"
        )
    if payload.kind == "systemevent" or job.session_target not in (None, "isolated"):
        entry.notes.append(
            f"It spoke in the session {job.session_target or 'main'!r}. It is now a turn of its "
            "own, which does not see that conversation."
        )
    options: dict[str, object] = {"prompt": prompts.prompt(text, entry)}
    tools = None if "*" in (payload.tools_allow or ()) else payload.tools_allow
    if keeps_runner:
        options |= {"runner": "openclaw", "agent": job.agent_id}
        options |= payload.model_dump(include={"model", "fallbacks", "thinking"})
        return options | {"tools": "all" if tools is None else tools}
    return options | agents.options(job, tools, claw, entry)


def _deliver(job: Automation, entry: Entry) -> None:
    # A job in the main session answered in whichever chat was last used.
    delivery = dict(job.delivery or {})
    if not delivery and job.payload.kind == "command":
        delivery["mode"] = "none"
        entry.notes.append("It names no chat, so its output is only kept. `deliver` would send it.")
    session = _CHAT_SESSION.fullmatch(job.session_key or "")
    is_open = not delivery.get("to") and delivery.get("mode") != "webhook"
    if session and is_open and delivery.get("channel") in (None, "last", session[1]):
        chat = session[2].upper() if session[1] == "slack" else session[2]
        delivery |= {"channel": session[1], "to": chat.partition(":THREAD:")[0]}
    failures = delivery.pop("failureDestination", None)
    if str(delivery.get("mode") or "announce").lower() != "none":
        entry.channels = [_channel(delivery, entry)]
    for told in (x for x in (job.failure_alert, failures) if isinstance(x, dict)):
        if told.get("to") and told.get("mode") != "webhook":
            entry.alert_channels.append(_channel(told, entry))
    if job.delivery and job.delivery != {"mode": "none"}:
        entry.notes.append(f"OpenClaw had delivery = {records.quoted(job.delivery, entry)}")
    if job.failure_alert:
        entry.notes.append(
            "Its first failure raises one alert. "
            f"OpenClaw had failureAlert = {records.quoted(job.failure_alert, entry)}"
        )


def _channel(delivery: dict[str, object], entry: Entry) -> Channel:
    if str(delivery.get("mode")).lower() == "webhook":
        url = entry.hide(str(delivery["to"])) if delivery.get("to") else "${WEBHOOK_URL}"
        about = "its webhook, which gets no bearer token now, and `text` in place of `summary`"
        return Channel(f"webhook-{fingerprint(entry.key, entry.name)[:6]}", {"webhook": url}, about)
    to = delivery.get("to")
    to = entry.hide(to) if isinstance(to, str) and "://" in to else to
    channel = chats.channel(
        delivery.get("channel"), to, delivery.get("threadId"), delivery.get("accountId")
    )
    channel.through_openclaw = chats.through_openclaw(delivery)
    return channel
