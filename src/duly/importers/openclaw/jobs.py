"""Translates an OpenClaw job into duly's options."""

import json
import re
import shlex
from collections.abc import Iterator

from pydantic import ValidationError

from duly.config.base import explain
from duly.config.durations import in_words
from duly.importers.entry import LONG_TIMEOUT, Entry, Unsupported, fingerprint, slug
from duly.importers.openclaw import channels, schedules
from duly.importers.openclaw.models import Automation, Payload

# OpenClaw's bookkeeping, which says nothing of what a job does.
_BOOKKEEPING = re.compile(
    r"id|jobId|name|displayName|enabled|state|status|wakeMode|deleteAfterRun|configRevision|"
    r"effectiveAgentId|toolsAllowIsDefault|\w+AtMs|(last|consecutive)[A-Z]\w*"
)
_UNSUPPORTED_KINDS = {
    "heartbeat": "it is OpenClaw's own heartbeat",
    "script": "it is JavaScript that calls OpenClaw's tools, which only OpenClaw can run",
}


def identify(raw: object, number: int) -> Entry:
    """Return the key, label and name of an item in a store, however malformed it is."""
    job = raw if isinstance(raw, dict) else {}
    id, name = _id(job), " ".join(str(job.get("name") or "").split())
    key = id or fingerprint(name or {**job, "enabled": None, "state": None, "updatedAtMs": None})
    label = " ".join(filter(None, [name, f"(id {id})" if id else f"(job {number}, no id)"]))
    return Entry(key, label, slug(name or id or ""), enabled=job.get("enabled") is not False)


def entries(jobs: list[object], tz: str) -> Iterator[Entry]:
    for number, raw in enumerate(jobs, 1):
        entry = identify(raw, number)
        try:
            if not isinstance(raw, dict):
                raise Unsupported(f"it is {json.dumps(raw)[:40]}, and not an object")
            _translate(Automation.model_validate(raw), entry, _id(raw), tz)
        except ValidationError as error:
            entry.reason = explain(error)
        except Unsupported as reason:
            entry.reason = str(reason)
        yield entry


def _id(job: dict[str, object]) -> str | None:
    ids = (str(job[key]).strip() for key in ("id", "jobId") if job.get(key) is not None)
    return next(filter(None, ids), None)


def _translate(job: Automation, entry: Entry, id: str | None, tz: str) -> None:
    payload, notes = job.payload, entry.notes
    if payload.kind in _UNSUPPORTED_KINDS:
        raise Unsupported(_UNSUPPORTED_KINDS[payload.kind])
    if job.declaration_key.startswith("skill-collection-review:"):
        raise Unsupported("it is OpenClaw's own review of skills")
    if job.trigger:
        raise Unsupported(
            "a JavaScript trigger decides when it runs, and without that it would run every time. "
            "Add it by hand, with a `when` check"
        )
    entry.options = {
        "description": job.description,
        **schedules.schedule(job, id, tz, notes),
        **(_command(payload, notes) if payload.kind == "command" else _prompt(job, notes)),
        "timeout": _timeout(payload, notes),
        "alerts": False if job.failure_alert is False else None,
    }
    notes += _other_settings(job, entry)


def _timeout(payload: Payload, notes: list[str]) -> str:
    if payload.timeout_seconds is None:
        return "10m" if payload.kind == "command" else "1h"  # as in OpenClaw
    if not payload.timeout_seconds:
        notes.append(f"It had no time limit, and now has {LONG_TIMEOUT}.")
        return LONG_TIMEOUT
    return in_words(payload.timeout_seconds)


def _command(payload: Payload, notes: list[str]) -> dict[str, object]:
    if not payload.argv:
        raise Unsupported("its command has no `argv`")
    if not (payload.cwd or "").startswith(("/", "~")):
        notes.append("It started from the Gateway's folder, and now does from the workspace's.")
    plain = (
        len(payload.argv) == 3 and payload.argv[0] in ("sh", "/bin/sh") and payload.argv[1] == "-c"
    )
    command = payload.argv[2] if plain else shlex.join(payload.argv)
    return {"command": command, "stdin": payload.input, "cwd": payload.cwd, "env": payload.env}


def _prompt(job: Automation, notes: list[str]) -> dict[str, object]:
    payload, text = job.payload, job.payload.message
    if payload.kind not in ("agentturn", "systemevent") or not text or not text.strip():
        raise Unsupported(
            f"its payload of kind {payload.kind!r} has no message, text or command to run"
        )
    if payload.kind == "systemevent" or job.session_target not in (None, "isolated"):
        notes.append(
            f"It spoke in the session {job.session_target or 'main'!r}. It is now a turn of its "
            "own, which does not see that conversation."
        )
    if found := re.search(r"\$\(\s*date\b[^)\n]*\)|`date\b[^`\n]*`", text):
        form = re.search(r"""date\s+["']?\+["']?([^"')`]+)""", found[0])
        notes.append(
            f"Nothing expands the {found[0]} in its prompt, here as in OpenClaw. "
            f"duly fills in {{slot:{form[1] if form else '%Y-%m-%d'}}}, if you write that."
        )
    if "{slot:" in text:
        notes.append("duly will expand the {slot:...} in its prompt, which OpenClaw left alone.")
    tools = payload.tools_allow
    return {
        "prompt": text,
        "runner": "openclaw",
        "agent": job.agent_id,
        "model": payload.model,
        "fallbacks": payload.fallbacks,
        "thinking": payload.thinking,
        "tools": "all" if tools is None or "*" in tools else tools,
    }


def _other_settings(job: Automation, entry: Entry) -> Iterator[str]:
    """Translate the delivery, and quote in notes each setting that duly has no option for."""

    def quoted(settings: object) -> str:
        def hidden(url: re.Match[str]) -> str:  # whoever knows a webhook's URL can post to it
            name = f"URL{len(entry.secrets) + 1}"
            entry.secrets[name] = url[0]
            return f"${{{name}}}"

        return re.sub(r'\w+://[^"\\\s]+', hidden, json.dumps(settings, ensure_ascii=False))

    announces = job.payload.kind != "systemevent" and job.session_target != "main"
    delivery = job.delivery or {"mode": "announce" if announces else "none"}
    mode = str(delivery.get("mode")).lower()
    entry.announces = mode not in ("none", "webhook")
    if entry.announces and (channel := channels.channel_for(delivery)):
        entry.options["deliver"], entry.channels = channel[0], dict([channel])
        yield (
            f"Its output goes to the channel {channel[0]} in policies/, which calls `openclaw "
            f"message send`. OpenClaw had delivery = {quoted(delivery)}"
        )
    elif mode != "none" or "failureDestination" in delivery:
        yield f"Its output is kept, and sent nowhere. OpenClaw had delivery = {quoted(delivery)}"
        if mode == "webhook":
            yield (
                "To post it again, add a channel with that `webhook` to policies/, and name it in "
                "`deliver`. The body differs: `text` holds what `summary` did."
            )
        elif entry.announces:
            yield "To send it again, add a channel to policies/, and name it in `deliver`."
    entry.alerts = job.failure_alert is not False and bool(
        job.failure_alert or entry.announces or "failureDestination" in delivery
    )
    if job.failure_alert:
        yield (
            "Its first failure raises one alert, in the inbox and on the channels that are your "
            f"`own`. OpenClaw had failureAlert = {quoted(job.failure_alert)}"
        )
    extras = (job.model_extra or {}) | (job.payload.model_extra or {})
    extras |= job.schedule.model_extra or {}
    if unused := {key: value for key, value in extras.items() if not _BOOKKEEPING.fullmatch(key)}:
        yield f"These have no effect here: {quoted(unused)}"
