"""`duly init`: a new workspace."""

from pathlib import Path

from duly.config import identity
from duly.config.gitignore import ignore_in_git
from duly.config.workspace import Workspace
from duly.errors import UsageError
from duly.local import schemas

_FILES = {
    "workers/__init__.py": '''\
"""The Celery app: `celery -A workers worker | beat | call | result`."""

from duly import App

app = App(__file__)
''',
    "flows/__init__.py": '"""Every module here is imported, and its steps and flows are found."""\n',
    "flows/example.py": '''\
"""Try it: duly run example --input '{"folder": "."}' --follow"""

from pathlib import Path

from duly import each, flow, step


@step
def find_files(folder: str = ".") -> list[str]:
    return [str(path) for path in sorted(Path(folder).glob("[!.]*/*.py"))]


@step(time_limit=60, autoretry_for=(OSError,), max_retries=2, retry_backoff=1)
def count_lines(path: str) -> int:
    return Path(path).read_bytes().count(b"\\n")


@step
def add_up(counts: list[int]) -> str:
    return f"{sum(counts)} lines in {len(counts)} files"


example = flow("example", find_files.s() | each(count_lines.s()) | add_up.s())
''',
    "beat/example.toml": """\
# What runs when. Take the # off a job to turn it on; a running `duly up` notices.

# [example-daily]
# cron = "0 6 * * *"
# flow = "example"
# input = { folder = "." }

# [disk-space]
# every = "15m"
# command = "df -h ."
""",
    ".taplo.toml": schemas.TAPLO,
    "conftest.py": '"""This file lets pytest import `flows` from tests in any folder below."""\n',
    "policies/defaults.toml": """\
# The zone of jobs that name none. Without it, they use the zone of the host.
# tz = "Europe/Paris"

# Where alerts go, and the output of each job with deliver = "me". Any Apprise URL will do.
# [channels.me]
# url = "tgram://${TELEGRAM_TOKEN}/${TELEGRAM_CHAT}"
# own = true
""",
}


def init(folder: Path) -> list[str]:
    """Write the files that a workspace lacks, and return their names. None is overwritten."""
    written = []
    try:
        # An existing workspace gets no id: run on each of its hosts, this would make several.
        if not Workspace.is_at(folder) and not (folder / identity.FILE).exists():
            folder.mkdir(parents=True, exist_ok=True)
            identity.create(folder)
            written.append(identity.FILE)
        skill = Path(__file__).with_name("SKILL.md").read_text(encoding="utf-8")
        for name, text in (_FILES | {"skills/duly/SKILL.md": skill}).items():
            path = folder / name
            # An example that its owner has deleted from a folder in use should stay deleted.
            in_use = "example" in name and any(path.parent.glob(f"[!_]*{path.suffix}"))
            if not path.exists() and not in_use:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text, encoding="utf-8")
                written.append(name)
        schemas.write(Workspace(folder).private())
        if ignore_in_git(folder):
            written.append(".gitignore")
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be written: {error.strerror}.") from None
    return written
