"""Translates a Hermes Agent job into duly's options."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from duly.config.schedules import Schedule
from duly.errors import DefinitionError
from duly.importers.agents import prompts, records, timing
from duly.importers.agents.hermes import delivery, scripts, zones
from duly.importers.agents.hermes.models import Job
from duly.importers.agents.installation import Installation, home_of, skills_in, within, words
from duly.importers.entry import Entry, Unsupported, slug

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
_MAX_TURNS = 90  # Hermes's default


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

    def translate(self, raw: dict[str, object], entry: Entry) -> None:
        job = Job.model_validate(raw)
        entry.options = {"description": job.description, **self._schedule(job, entry)}
        entry.options |= {"when": scripts.countdown(job, entry)}
        entry.options |= self._command(job, entry) if job.no_agent else self._prompt(job, entry)
        # Scripts and skills find their files by this variable.
        needs_home = entry.files or entry.options.get("skills") or "HERMES_HOME" in job.prompt
        own = {"HERMES_HOME": str(self.hermes.home)} if needs_home else None
        entry.options |= {"cwd": job.workdir, "env": own, "timeout": "1h"}
        entry.channels = delivery.channels(job.deliver or [], job, self.hermes)
        if job.failure_deliver:
            entry.alert_channels = delivery.channels(job.failure_deliver, job, self.hermes)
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
        entry.incidental |= {"skills", "max_turns", "fallbacks", *([] if job.model else ["model"])}
        return {
            "hydrate": next(iter(sources.values())) if alone else sources or None,
            "remember": 1 if reads & {"self", entry.key} or "monitor" in sources else None,
            "prompt": prompts.prompt(job.prompt, entry) if job.prompt.strip() else implied,
            "model": self._model(job, entry),
            "fallbacks": None if job.model else self._fallbacks(entry) or None,
            "thinking": prompts.thinking(job.reasoning_effort, entry),
            "max_turns": self.hermes.count("agent", "max_turns") or _MAX_TURNS,
            "tools": self._tools(job, entry),
            "skills": [self._skill(name) for name in skills or self._mentioned(job)] or None,
        }

    def _tools(self, job: Job, entry: Entry) -> list[str]:
        usual = self.hermes.setting("platform_toolsets", "cron")
        allowed = job.enabled_toolsets or (words(usual) if isinstance(usual, list) else None)
        # With only `code_execution` off, the terminal is left.
        off = set(words(self.hermes.setting("agent", "disabled_toolsets"))) - {"code_execution"}
        return prompts.tools(allowed, _TOOLSETS, prompts.matching(off, _TOOLSETS), entry)

    def _model(self, job: Job, entry: Entry) -> str | None:
        text = self.hermes.text
        usual = text("model") or text("model", "default") or text("model", "model")
        usual = usual or self.hermes.variables.get("HERMES_MODEL")
        if not (name := job.model or text("cron", "model") or job.model_snapshot or usual):
            unused = job.others("provider", "provider_snapshot", "base_url", camel=False)
            if route := {k: x for k, x in unused.items() if k in Job.model_fields}:
                entry.notes.append(f"It names no model to go with {records.quoted(route, entry)}.")
            return None
        providers = job.provider, text("cron", "model_provider"), job.provider_snapshot
        named = (x for x in (*providers, text("model", "provider")) if x not in (None, "auto"))
        provider = next(named, "openrouter" if "/" in name and not job.base_url else None)
        return self._at(provider, name, job.base_url, entry)

    def _fallbacks(self, entry: Entry) -> list[str]:
        given = (self.hermes.setting(key) for key in ("fallback_providers", "fallback_model"))
        found = []
        for route in (x for each in given for x in (each if isinstance(each, list) else [each])):
            provider, name, url = (within(route, key) for key in ("provider", "model", "base_url"))
            if provider and name:
                found.append(self._at(str(provider), str(name), url and str(url), entry))
        return list(dict.fromkeys(filter(None, found)))

    def _at(self, provider: str | None, name: str, url: str | None, entry: Entry) -> str | None:
        is_usual = provider == self.hermes.text("model", "provider")
        url = url or self._address(provider or "", is_usual=is_usual)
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

    def _mentioned(self, job: Job) -> list[str]:
        """Hermes lets a job load any skill, so many only name theirs in the prompt."""
        if job.enabled_toolsets and "skills" not in job.enabled_toolsets:
            return []
        return sorted(self._skills.keys() & set(re.findall(r"[a-z0-9_-]+", job.prompt.lower())))

    def _skill(self, name: str) -> str:
        """A skill that is not found keeps its name, which is then looked for in `skills/`."""
        if os.path.isfile(path := self.hermes.home / "skills" / name / "SKILL.md"):
            return str(path.parent)
        return self._skills.get(name := name.rstrip("/").rpartition("/")[2], name)

    @cached_property
    def _skills(self) -> dict[str, str]:
        return skills_in(self.hermes.home / "skills")


def _unused(job: Job, entry: Entry) -> dict[str, object]:
    kinds = {"cron": "expr", "every": "minutes", "at": "run_at"}
    times = (field for kind, field in kinds.items() if kind not in entry.options)
    idle = [*(_FOR_THE_AGENT if job.no_agent else ()), *([] if entry.files else ["interpreter"])]
    idle += ["model_snapshot"] * bool(job.model) + ["provider_snapshot"] * bool(job.provider)
    unused = job.schedule.others(*times, prefix="schedule.", camel=False)
    return unused | job.others(*idle, camel=False)
