"""nanobot's `cron/jobs.json`."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import Field

from duly.importers.agents import chats, prompts, records, timing
from duly.importers.agents.installation import Installation, home_of, in_workspace
from duly.importers.agents.records import Instant, Lowercase, NonNegative, Record, aliases
from duly.importers.entry import Entry, Unsupported

_BOOKKEEPING = re.compile(r"id|name|enabled|(created|updated)(AtMs|_at_ms)")


class Timing(Record):
    kind: Lowercase
    at_ms: Instant | None = None
    every_ms: NonNegative | None = None
    expr: str | None = None
    tz: str | None = None


class Payload(Record):
    kind: Lowercase = "agent_turn"
    message: str = ""
    deliver: bool = False
    channel: str | None = None
    to: str | None = None
    origin_channel: str | None = None
    origin_chat_id: str | None = None
    metadata: dict[str, Any] | None = aliases("originMetadata", "origin_metadata")
    channel_meta: dict[str, Any] = {}
    session_key: str | None = None


class State(Record):
    next_run_at_ms: Instant | None = None


class Job(Record):
    schedule: Timing
    payload: Payload
    state: State = Field(default_factory=State)
    delete_after_run: bool = False


def read(
    jobs: list[object], path: Path | None, tz: str, tz_is_given: bool
) -> tuple[list[Entry], list[str]]:
    """The store is in the workspace, or formerly in the folder above that, beside the settings."""
    folder = home_of(path, "", "~/.nanobot")
    home = folder.parent if (folder.parent / "config.json").is_file() else folder
    nanobot = Installation(home, tz, tz_is_given)
    nanobot.read_config("config.json")
    own = nanobot.text("agents", "defaults", "workspace")
    is_home = folder.name == ".nanobot" or (folder / "config.json").is_file()
    place = in_workspace(folder / "workspace", own) if is_home else in_workspace(folder)
    return list(records.entries(jobs, partial(_translate, nanobot, place))), nanobot.notes


def _translate(
    nanobot: Installation, place: dict[str, object], raw: dict[str, Any], entry: Entry
) -> None:
    job = Job.model_validate(raw)
    payload = job.payload
    if payload.kind == "system_event":
        raise Unsupported("it is nanobot's own housekeeping")
    if payload.kind != "agent_turn" or not payload.message.strip():
        raise Unsupported(f"its payload of kind {payload.kind!r} has no message to run")
    if "command" in (payload.model_extra or {}):
        raise Unsupported(
            "it runs a `command`, which nanobot's jobs cannot. Use `duly add --command`"
        )
    entry.options = {
        **_schedule(job, nanobot, entry),
        "prompt": prompts.prompt(payload.message, entry),
        "model": _model(nanobot, entry),
        "tools": prompts.tools(None, {}, entry),
        **place,
        "timeout": "1h",
    }
    entry.incidental |= {"model", *place}
    if payload.session_key:
        entry.notes.append(
            f"It spoke in the session {payload.session_key!r}. It is now a turn of its own, which "
            "does not see that conversation."
        )
    if job.delete_after_run:
        entry.notes.append("It is not deleted after its run. `duly remove` does that.")
    used = {"cron": "expr", "every": "every_ms", "at": "at_ms"}[job.schedule.kind]
    unused = job.schedule.others(*{"expr", "every_ms", "at_ms"} - {used}, prefix="schedule.")
    unused |= job.others() | payload.others(*_deliver(payload, entry), prefix="payload.")
    records.note_unused(unused, _BOOKKEEPING, entry)


def _schedule(job: Job, nanobot: Installation, entry: Entry) -> dict[str, object]:
    given, due = job.schedule, job.state.next_run_at_ms
    zone = {"tz": given.tz or nanobot.tz}
    if given.kind == "cron" and given.expr:
        if not given.tz:
            entry.notes.append(f"It followed its host's zone, which is taken to be {nanobot.tz}.")
            entry.next_run = due
        return timing.croniter(given.expr, entry) | zone
    if given.kind == "every" and given.every_ms:
        return timing.after_last_run(given.every_ms / 1000, due, entry) | zone
    if given.kind == "at" and given.at_ms:
        return timing.once(given.at_ms, entry) | zone
    raise Unsupported(
        f"its schedule of kind {given.kind!r} is not cron with `expr`, every with `everyMs`, "
        "or at with `atMs`"
    )


def _model(nanobot: Installation, entry: Entry) -> str | None:
    """No job names a model. Unless it is told a provider, nanobot takes one that has a key."""

    def has(provider: str, *spellings: str) -> str | None:
        return next(filter(None, (nanobot.text("providers", provider, x) for x in spellings)), None)

    if not (name := nanobot.text("agents", "defaults", "model")):
        return None
    prefix, _, rest = name.partition("/") if "/" in name else ("", "", name)
    provider = nanobot.text("agents", "defaults", "provider") or "auto"
    if provider == "auto":
        keyed = (x for x in (prefix, "openrouter") if has(x, "apiKey", "api_key"))
        provider = next(keyed, prefix)
    name = rest if provider == prefix else name
    return prompts.model(
        provider, name, entry, lambda x: {"base_url": has(x, "apiBase", "api_base")}
    )


def _deliver(payload: Payload, entry: Entry) -> list[str]:
    """A job answers in the chat that made it. An older one says where. Return the unused fields."""
    older, newer = ["channel", "to"], ["origin_channel", "origin_chat_id"]
    metadata = payload.channel_meta | (payload.metadata or {})
    slack = metadata["slack"] if isinstance(metadata.get("slack"), dict) else {}
    thread = metadata.get("message_thread_id") or slack.get("thread_ts")
    if payload.origin_channel and payload.origin_chat_id:
        entry.channels = [chats.channel(payload.origin_channel, payload.origin_chat_id, thread)]
        unused = older
    elif payload.deliver:
        entry.channels = [chats.channel(payload.channel, payload.to, thread)]
        unused = newer
    else:
        unused = older + newer
    return [*unused, "metadata", "channel_meta"]
