"""A prompt as it is stored in a step's arguments, with its tier and its text."""

from pathlib import Path
from typing import TypeVar

from duly.ai.settings import DEFAULT_TIER, AiSettings, PromptOptions, Tier
from duly.config.files import read_text
from duly.errors import DefinitionError
from duly.worker.commands import Command

Options = TypeVar("Options", bound=PromptOptions)


class Prompt(PromptOptions):
    """A prompt's options, and those of its job that its tools and runners need."""

    tz: str | None = None
    timeout: float | None = None
    harmless: bool = False
    shell: str = "/bin/sh"
    cwd: str | None = None
    env: dict[str, str] = {}
    inherit_env: bool = True
    wrapper: list[str] = []  # the command that puts its processes in a sandbox

    def folder(self, root: Path) -> Path:
        if not (folder := (root / Path(self.cwd or ".").expanduser()).resolve()).is_dir():
            raise DefinitionError(f"The folder {folder} does not exist. Fix the job's `cwd`.")
        return folder

    def command(
        self, line: str, root: Path, *, stdin: str, inherit_secrets: bool = True
    ) -> Command:
        options = self.model_dump(include={"shell", "env", "inherit_env", "wrapper"})
        options |= {"stdin": stdin, "inherit_secrets": inherit_secrets}
        return Command(line=line, cwd=str(self.folder(root)), **options)


def on_trial(options: Options, model: str) -> Options:
    """With no fallbacks, so that what is compared is this model's work."""
    return options.model_copy(update={"model": model, "fallbacks": [], "deferred": False})


def tier_of(options: PromptOptions, settings: AiSettings) -> Tier | None:
    """Return a prompt's tier, or one made of its own model. An outside agent may have neither."""
    name = options.model or (DEFAULT_TIER if options.runner == "duly" else None)
    if name is None:
        return None
    tier = settings.tiers.get(name) or Tier(model=name)
    usable = [x for x in tier.fallbacks if options.runner != "claude" or x.startswith("anthropic/")]
    tier = tier.model_copy(update={"fallbacks": usable})
    own = {"fallbacks": options.fallbacks, "max_tokens": options.max_tokens}
    return tier.model_copy(update={name: value for name, value in own.items() if value is not None})


def instructions(options: PromptOptions, root: Path) -> str:
    if not (name := options.prompt_file):
        return options.prompt or ""
    if not (text := read_text(root / name, f"prompt_file = {name!r}")).strip():
        raise DefinitionError(f"prompt_file = {name!r} is empty. Write the prompt in it.")
    return text
