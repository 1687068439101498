"""Translates a Hermes Agent job into duly's options."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from duly.config.schedules import Schedule
from duly.errors import DefinitionError
from duly.importers.agents import chats, prompts, records, timing
from duly.importers.agents.hermes import scripts, zones
from duly.importers.agents.hermes.models import Job
from duly.importers.agents.installation import Installation, home_of
from duly.importers.entry import Channel, Entry, Unsupported, slug

# Hermes's own records, which say nothing of what a job does.
_BOOKKEEPING = re.compile(
    r"id|name|enabled|state|schedule[_.]display|(created|updated|paused)_at|last_\w+|"
    r"failure_streak|\w+_claim|monitor_state|latest_execution"
)
_EVERYTHING = " ".join(prompts.ALL_TOOLS)
_TOOLSETS = {
    "web": "fetch search",
    "search": "search",
    "safe": "fetch search",
    "hermes-webhook": "fetch search",
    "terminal": "exec",
    "code_execution": "exec",
    "file": "read write edit",
    "skills": "",  # a job's `skills` bring their own tool
    **dict.fromkeys(["all", "debugging", "coding", "hermes-cli", "hermes-cron"], _EVERYTHING),
}
_FOR_THE_AGENT = ["prompt", "skills", "model", "provider", "base_url", "reasoning_effort"]
_FOR_THE_AGENT += ["enabled_toolsets", "context_from", "monitor_script", "monitor_url"]
_FOR_THE_AGENT += ["model_snapshot", "provider_snapshot"]
_NOWHERE = ("local", "none", "[silent]", "silent")


def read(
    jobs: list[object], path: Path | None, tz: str, tz_is_given: bool
) -> tuple[list[Entry], list[str]]:
    hermes = Installation(home_of(path, "HERMES_HOME", "~/.hermes"), tz, tz_is_given)
    hermes.read_config("config.yaml")
    translator = _Translator(hermes, *zones.zone(hermes, jobs))
    notes = [
        "Hermes stopped a job that was idle for ten minutes. Each now has an hour in all.",
        f"Scripts and skills stay in {hermes.home}. Copy the variables that they need to .env.",
    ]
    return list(records.entries(jobs, translator.translate)), hermes.notes + notes


@dataclass
class _Translator:
    hermes: Installation
    tz: str
    tz_note: str | None

    def translate(self, raw: dict[str, Any], entry: Entry) -> None:
        job = Job.model_validate(raw)
        entry.options = {"description": job.description, **self._schedule(job, entry)}
        entry.options |= {"when": scripts.countdown(job, entry)}
        entry.options |= self._command(job, entry) if job.no_agent else self._prompt(job, entry)
        # Scripts and skills find their files by this variable.
        own = {"HERMES_HOME": str(self.hermes.home)} if entry.files or job.skills else None
        entry.options |= {"cwd": job.workdir, "env": own, "timeout": "1h"}
        entry.channels = _channels(job.deliver or ["origin" if job.origin else "local"], job)
        if job.failure_deliver:
            entry.alert_channels = _channels(job.failure_deliver, job)
            entry.options["alerts"] = None if entry.alert_channels else False
        records.note_unused(_unused(job, entry), _BOOKKEEPING, entry)

    def _schedule(self, job: Job, entry: Entry) -> dict[str, object]:
        given, own = job.schedule, job.schedule.tz or job.tz
        zone = {"tz": own or self.tz}
        if given.kind in ("cron", "") and given.expr:
            if self.tz_note and not own:
                entry.notes.append(self.tz_note)
                entry.next_run = job.next_run_at
            return timing.croniter(given.expr, entry) | zone
        if given.kind in ("interval", "") and given.minutes:
            due = job.next_run_at or job.last_run_at
            return timing.after_last_run(given.minutes * 60, due, entry) | zone
        if given.kind in ("once", "") and (at := given.run_at):
            try:
                return (
                    timing.once(at.replace(tzinfo=at.tzinfo or Schedule.parse(zone).zone), entry)
                    | zone
                )
            except DefinitionError as error:
                raise Unsupported(str(error)) from None
        raise Unsupported(
            f"its schedule of kind {given.kind!r} is not cron with `expr`, interval with "
            "`minutes`, or once with `run_at`"
        )

    def _command(self, job: Job, entry: Entry) -> dict[str, object]:
        if not job.script:
            raise Unsupported(
                "it has `no_agent` and no `script`, so Hermes could not run it either"
            )
        return {"command": scripts.line(job.script, job, self.hermes.home, entry)}

    def _prompt(self, job: Job, entry: Entry) -> dict[str, object]:
        skills = [name.strip() for name in job.skills if name.strip()]
        if not (job.prompt.strip() or skills or job.script):
            raise Unsupported("it has no prompt, skill or script")
        implied = f"Follow the skill {', '.join(skills)}." if skills else "Report on this data."
        sources = scripts.sources(job, self.hermes.home, entry)
        reads = {x.strip() for x in job.context_from}
        entry.reads = sorted(reads - {"self", entry.key})
        alone = len(sources) == 1 and not entry.reads
        entry.incidental |= {"skills"} | (set() if job.model else {"model"})
        return {
            "hydrate": next(iter(sources.values())) if alone else sources or None,
            "remember": 1 if reads & {"self", entry.key} or "monitor" in sources else None,
            "prompt": prompts.prompt(job.prompt, entry) if job.prompt.strip() else implied,
            "model": self._model(job, entry),
            "thinking": prompts.thinking(job.reasoning_effort, entry),
            "tools": prompts.tools(job.enabled_toolsets or None, _TOOLSETS, entry),
            "skills": [self._skill(name) for name in skills] or None,
        }

    def _model(self, job: Job, entry: Entry) -> str | None:
        hermes = self.hermes
        usual = hermes.text("model") or hermes.text("model", "default")
        if not (name := job.model or job.model_snapshot or usual):
            unused = job.others("provider", "provider_snapshot", "base_url", camel=False)
            if route := {k: x for k, x in unused.items() if k in Job.model_fields}:
                entry.notes.append(f"It names no model to go with {records.quoted(route, entry)}.")
            return None
        configured = hermes.text("model", "provider")
        named = (
            x for x in (job.provider, job.provider_snapshot, configured) if x not in (None, "auto")
        )
        provider = next(named, "openrouter" if "/" in name and not job.base_url else None)
        url = job.base_url or self._address(provider or "", is_usual=provider == configured)
        return prompts.model(provider, name, entry, lambda _: {"base_url": url})

    def _address(self, provider: str, *, is_usual: bool) -> str | None:
        hermes, name = self.hermes, provider.removeprefix("custom:")
        listed = hermes.setting("custom_providers")
        for own in listed if isinstance(listed, list) else ():
            if isinstance(own, dict) and slug(str(own.get("name"))) == slug(name):
                return str(own.get("base_url") or "") or None
        usual = hermes.text("model", "base_url") if is_usual else None
        # OpenRouter's is in the example settings, and stays there when the provider is changed.
        return hermes.text("providers", name, "base_url") or (
            None if "openrouter.ai" in (usual or "") else usual
        )

    def _skill(self, name: str) -> str:
        """A skill that is not found keeps its name, which is then looked for in `skills/`."""
        if os.path.isfile(path := self.hermes.home / "skills" / name / "SKILL.md"):
            return str(path.parent)
        return self._skills.get(name := name.rstrip("/").rpartition("/")[2], name)

    @cached_property
    def _skills(self) -> dict[str, str]:
        """Hermes keeps its skills in folders by category."""
        patterns = ("*/*/*/SKILL.md", "*/*/SKILL.md")
        files = (x for each in patterns for x in sorted((self.hermes.home / "skills").glob(each)))
        shown = (x for x in files if "/skills/." not in str(x))  # not its archive
        return {file.parent.name: str(file.parent) for file in shown}


def _unused(job: Job, entry: Entry) -> dict[str, object]:
    kinds = {"cron": "expr", "every": "minutes", "at": "run_at"}
    times = (field for kind, field in kinds.items() if kind not in entry.options)
    idle = [*(_FOR_THE_AGENT if job.no_agent else ()), *([] if entry.files else ["interpreter"])]
    idle += ["model_snapshot"] * bool(job.model) + ["provider_snapshot"] * bool(job.provider)
    unused = job.schedule.others(*times, prefix="schedule.", camel=False)
    return unused | job.others(*idle, camel=False)


def _channels(targets: list[str], job: Job) -> list[Channel]:
    """A target is `origin`, `PLATFORM` for the home chat there, or `PLATFORM:CHAT[:THREAD]`."""
    found = []
    for target in (x.strip() for x in targets if x.strip().lower() not in ("", *_NOWHERE)):
        platform, _, chat = target.partition(":")
        if target.lower() == "origin" and (origin := job.origin):
            found.append(chats.channel(origin.platform, origin.chat_id, origin.thread_id))
        elif thread := re.fullmatch(r"([\w-]+):([\d.]+)", chat):
            found.append(chats.channel(platform, thread[1], thread[2]))
        else:
            found.append(chats.channel(platform, chat))
    return found
