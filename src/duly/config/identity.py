"""`workspace.toml`: the workspace's id, and whether it uses an external Redis.

It is committed with the code, so that a host which lacks `.env` still knows both.
"""

import tomllib
import uuid
from contextlib import suppress
from pathlib import Path

from duly import atomic
from duly.errors import UsageError

FILE = "workspace.toml"
PRIVATE = "private"  # the DULY_REDIS_URL that asks for the private server
_SHARED = """\
# It has used a Redis of its own, so no host falls back on a private ledger unless it is asked to.
ledger = "shared"
"""


def create(root: Path) -> None:
    text = "# Commit this file. It tells this workspace's ledger from any other's.\n"
    (root / FILE).write_text(f'{text}id = "{uuid.uuid4().hex[:16]}"\n', encoding="utf-8")


def id_of(root: Path) -> str | None:
    return str(found) if (found := _read(root).get("id")) else None


def note_shared(root: Path) -> None:
    """Record that Redis is external: in `.duly` too, as a deploy may reset or protect the code."""
    with suppress(OSError):
        (root / ".duly").mkdir(mode=0o700, exist_ok=True)
        (root / ".duly" / "shared").touch()
    if "ledger" not in _read(root):
        with suppress(OSError):  # replaced whole, since several processes may start together
            before = (root / FILE).read_text("utf-8-sig") if (root / FILE).exists() else ""
            atomic.write(root / FILE, f"{before.rstrip()}\n{_SHARED}".lstrip().encode())


def is_shared(root: Path) -> bool:
    return _read(root).get("ledger") == "shared" or (root / ".duly" / "shared").exists()


def refuse_if_shared(root: Path) -> None:
    if is_shared(root):
        raise UsageError(
            f"DULY_REDIS_URL is not set, and the workspace {root} keeps its ledger on a Redis of "
            "its own. A private one would know nothing of its runs, and fire its jobs again. Set "
            f"DULY_REDIS_URL in .env: to that server, or to `{PRIVATE}` for a separate ledger."
        )


def _read(root: Path) -> dict[str, object]:
    try:
        return tomllib.loads((root / FILE).read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise UsageError(f"{root / FILE} cannot be read: {error}. Restore it from git.") from None
