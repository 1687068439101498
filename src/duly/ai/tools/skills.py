"""The tool `skill`, which reads a job's skills and the files beside them, and nothing else."""

from dataclasses import dataclass
from pathlib import Path

from duly.ai.skills import FILE, Skill
from duly.ai.tools.files import FileTools
from duly.errors import suggest


@dataclass
class SkillTools:
    skills: dict[str, Skill]
    workspace: Path

    def skill(self, name: str, path: str = "", offset: int = 0) -> str:
        """Load a skill's instructions. With `path`, read a file or list a folder of that skill."""
        if name not in self.skills:
            raise LookupError(f"there is no skill {name!r}.{suggest(name, self.skills)}")
        folder = (file := self.skills[name].file).parent
        files = FileTools(folder, self.workspace)
        if path not in ("", FILE) or offset:
            return files.read(path or file.name, offset)
        # Scripts are run by their full paths, for which OpenClaw's skills write {baseDir}.
        text = files.read(file.name).replace("{baseDir}", str(folder))
        listing = files.read(".").replace("\n", ", ")
        return f"{text}\n\n[Its folder is {folder}, which holds: {listing}]"
