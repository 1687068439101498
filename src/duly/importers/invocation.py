"""The command line by which cron or systemd calls duly, without this shell's environment."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from dotenv import dotenv_values

from duly.errors import UsageError
from duly.importers.entry import fingerprint, slug
from duly.operations.deployment import Deployment


@dataclass
class Invocation:
    folder: Path
    program: list[str]
    path: str  # a PATH that has the server, and the programs that jobs call
    name: str  # tells this workspace from others on the host
    notes: list[str]  # warnings for the user

    @classmethod
    def of(cls, deployment: Deployment) -> Self:
        root, app = deployment.workspace.root, deployment.app_name
        program = [sys.executable, "-m", "duly"]
        program += ["-A", app] if app not in ("workers", "duly.default_app") else []
        folders = [str(Path(sys.executable).parent), *os.get_exec_path(), "/usr/bin", "/bin"]
        path = os.pathsep.join(
            dict.fromkeys(f for f in folders if f[:1] == "/" and os.path.isdir(f))
        )
        if odd := [text for text in (str(root), *program, path) if not text.isprintable()]:
            raise UsageError(f"{odd[0]!a} cannot stand on one line of text. Rename that folder.")
        stored = dotenv_values(root / ".env", encoding="utf-8-sig")
        notes = [
            f"{name} is set in this shell, and will not be there. Put it in .env."
            for name, value in sorted(os.environ.items())
            if name.startswith("DULY_") and name != "DULY_APP" and stored.get(name) != value
        ]
        plain = slug(root.name.encode("ascii", "ignore").decode())
        return cls(root, program, path, f"duly-{plain}-{fingerprint(str(root))[:6]}", notes)
