"""Skills in the open Agent Skills format: folders with a SKILL.md.

A model is told only each skill's name and description, and loads the rest with the tool `skill`.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from duly.config.files import read_text
from duly.errors import DefinitionError, suggest

FILE = "SKILL.md"
_HOMES = ("skills", ".agents/skills")  # in the workspace, where a bare name is looked for
_MAX_SKILLS, _MAX_DEPTH, _MAX_DESCRIPTION = 500, 4, 1024
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^(?:---|\.\.\.)[ \t]*$", re.S | re.M)


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    file: Path


def find(
    given: Sequence[str], root: Path, warn: Callable[[str], None] = lambda _: None
) -> dict[str, Skill]:
    """Return a job's skills by name. A faulty one is an error if it is named, and else a warning."""
    found: dict[str, Skill] = {}
    for entry in given:
        files = list(_files(folder := _folder(entry, root)))
        if not 0 < len(files) <= _MAX_SKILLS:
            raise DefinitionError(
                f"{folder} holds {len(files):,} skills. Name a folder with a {FILE}, or one that "
                f"holds up to {_MAX_SKILLS} such folders.",
                option="skills",
            )
        for file in files:
            try:
                skill = read(file)
                if (first := found.setdefault(skill.name, skill)) != skill:
                    raise DefinitionError(f"{file} has the name of {first.file}. Rename one.")
            except DefinitionError as error:
                if file.parent == folder:
                    raise DefinitionError(str(error), option="skills") from None
                warn(f"A skill is left out: {error}")
    return found


def _folder(entry: str, root: Path) -> Path:
    path = Path(os.path.expanduser(entry.removesuffix(f"/{FILE}")))
    homes = [root / home for home in _HOMES]
    if folder := next((x / path for x in [*homes, root] if os.path.isdir(x / path)), None):
        return folder
    nested = {file.parent.name: file.parent for home in homes for file in _files(home)}
    if entry not in nested:
        raise DefinitionError(
            f"the skill {entry!r} is not in skills/, and is no folder.{suggest(entry, nested)}",
            option="skills",
        )
    return nested[entry]


def _files(folder: Path, depth: int = _MAX_DEPTH) -> Iterator[Path]:
    if os.path.isfile(folder / FILE):
        yield folder / FILE
    elif depth and os.path.isdir(folder) and os.access(folder, os.R_OK):
        for inner in sorted(folder.iterdir()):
            if not inner.name.startswith(".") and inner.name != "node_modules":
                yield from _files(inner, depth - 1)


def read(file: Path) -> Skill:
    return _read(file, (status := file.stat()).st_mtime_ns, status.st_size)


@lru_cache(maxsize=4096)
def _read(file: Path, *_version: int) -> Skill:
    """With no front matter, the folder names the skill and the first line describes it."""
    body, fields = read_text(file, str(file)), {}
    if found := _FRONT_MATTER.match(body):
        body, fields = body[found.end() :], _fields(found[1], file)
    elif body.lstrip().startswith("---"):
        raise DefinitionError(f"{file}: its front matter has no closing line of ---.")
    name, description = (fields.get(key, "") for key in ("name", "description"))
    description = description or body.strip().partition("\n")[0].lstrip("# ")
    if not description:
        raise DefinitionError(f"{file} is empty. Give it a `description` and instructions.")
    return Skill(name or file.parent.name, description[:_MAX_DESCRIPTION], file.resolve())


def _fields(text: str, file: Path) -> dict[str, str]:
    import yaml

    def as_block(found: re.Match[str]) -> str:
        return f"{found[1]} >-\n {found[2]}"

    # Other agents accept `description: Use when: ...`, which is not YAML, so many skills have it.
    lenient = re.sub(r"""(?m)^(description:) +([^\s"'|>].*)""", as_block, text)
    try:
        fields = yaml.load(lenient, yaml.BaseLoader) or {}  # which reads every value as text
    except (yaml.YAMLError, RecursionError) as error:
        problem = getattr(error, "problem", None) or "it cannot be read"
        raise DefinitionError(f"{file}: its front matter is not YAML: {problem}.") from None
    if not isinstance(fields, dict):
        raise DefinitionError(f"{file}: its front matter must have `name: ` and `description: `.")
    return {key: " ".join(x.split()) for key, x in fields.items() if isinstance(x, str)}


def catalogue(skills: dict[str, Skill]) -> str:
    lines = (f"- {skill.name}: {skill.description}" for skill in skills.values())
    advice = (
        "Before you begin, load each of these skills that the task needs with the tool `skill`:"
    )
    return "\n".join([advice, *lines])
