"""nanobot's `cron/jobs.json`."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import Field
from pydantic.alias_generators import to_camel, to_snake

from duly.importers.agents import chats, prompts, records, timing
from duly.importers.agents.installation import Installation, home_of, in_workspace, within
from duly.importers.agents.records import Instant, Lowercase, NonNegative, Record, aliases
from duly.importers.entry import Entry, Unsupported

_BOOKKEEPING = re.compile(
    r"id|name|enabled|(created|updated)(AtMs|_at_ms)|payload.binding_?[vV]ersion"
)
_THREADS = ("message_thread_id", "thread_ts")
_MAX_TURNS = 200  # nanobot's default
_TOOLS = {"file": "read write edit", "exec": "exec", "web": "fetch search"}
# The providers that nanobot picks for a word in a model's name, beside their own names.
_MAKERS = {"claude": "anthropic", "gpt": "openai", "glm": "zhipu", "qwen": "dashscope"}
_MAKERS |= {"kimi": "moonshot", "gemma": "gemini"}
_KEYLESS = ("openai_codex", "github_copilot", "xai_grok", "ollama", "vllm", "lm_studio", "custom")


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
    nanobot: Installation, place: dict[str, object], raw: dict[str, object], entry: Entry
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
    off = (x for x in _TOOLS if nanobot.setting("tools", x, "enable") is False)
    entry.options = {
        **_schedule(job, nanobot, entry),
        "prompt": prompts.prompt(payload.message, entry),
        **_models(nanobot, entry),
        "max_turns": nanobot.count("agents", "defaults", "maxToolIterations") or _MAX_TURNS,
        "tools": prompts.tools(None, _TOOLS, prompts.matching(off, _TOOLS), entry),
        **place,
        "timeout": "1h",
    }
    entry.incidental |= {"model", "fallbacks", "max_turns", *place}
    if payload.session_key:
        entry.notes.append(
            f"It spoke in the session {payload.session_key!r}. It is now a turn of its own, which "
            "does not see that conversation."
        )
    if job.delete_after_run:
        entry.notes.append("It is not deleted after its run. `duly remove` does that.")
    used = {"cron": "expr", "every": "every_ms", "at": "at_ms"}[job.schedule.kind]
    unused = job.schedule.others(*{"expr", "every_ms", "at_ms"} - {used}, prefix="schedule.")
    unused |= job.others() | _deliver(payload, entry)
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


def _models(nanobot: Installation, entry: Entry) -> dict[str, object]:
    """No job names a model. The settings do, by themselves or by the name of a preset."""

    def model(given: object) -> str | None:
        preset = nanobot.setting("modelPresets", given) if isinstance(given, str) else given
        if not isinstance(name := within(preset, "model"), str):
            return None
        prefix, _, rest = name.partition("/") if "/" in name else ("", "", name)
        provider = str(within(preset, "provider") or "auto")
        provider = _provider(nanobot, name.lower()) or prefix if provider == "auto" else provider
        name = rest if to_snake(provider) == to_snake(prefix) else name
        url = nanobot.text("providers", to_camel(to_snake(provider)), "apiBase")
        return prompts.model(provider, name, entry, lambda _: {"base_url": url})

    defaults = nanobot.setting("agents", "defaults")
    others = within(defaults, "fallbackModels")
    first = model(within(defaults, "modelPreset")) or model(defaults)
    fallbacks = list(filter(None, map(model, others))) if first and isinstance(others, list) else []
    return {"model": first, "fallbacks": fallbacks or None}


def _provider(nanobot: Installation, model: str) -> str | None:
    """As nanobot chooses: the model's prefix, else its maker, else any provider that is set up."""
    known = nanobot.setting("providers")
    ready = [
        to_snake(name)
        for name in (known if isinstance(known, dict) else ())
        if any(nanobot.text("providers", name, key) for key in ("apiKey", "apiBase"))
    ]
    if (prefix := to_snake(model.partition("/")[0])) in (*ready, *_KEYLESS):
        return prefix
    makers = [x for word, x in _MAKERS.items() if word in model] + [x for x in ready if x in model]
    return next((x for x in (*makers, "openrouter", *ready) if x in ready), None)


def _deliver(payload: Payload, entry: Entry) -> dict[str, object]:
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
    fields = payload.others(*unused, prefix="payload.")
    for name, table in {
        "channelMeta": payload.channel_meta,
        "originMetadata": payload.metadata,
    }.items():
        fields[f"payload.{name}"] = _without_thread(table or {}) if entry.channels else table or {}
    return fields


def _without_thread(metadata: dict[str, object]) -> dict[str, object]:
    rest = {k: _without_thread(x) if isinstance(x, dict) else x for k, x in metadata.items()}
    return {k: x for k, x in rest.items() if k not in _THREADS and x != {}}
