"""A step that eats memory must fail alone, and not take the server or the worker with it."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from duly import limits


def volunteer() -> None:
    """Have Linux kill this process and its children before others, when memory runs out."""
    with suppress(OSError):
        score = Path("/proc/self/oom_score_adj")
        score.write_text(str(min(1000, int(score.read_text()) + 500)))


def excess(pid: int) -> str | None:
    """Return why an executor must be killed, if it holds more memory than it may."""
    with suppress(psutil.Error):
        if (used := psutil.Process(pid).memory_info().rss) > (most := _most()):
            return (
                f"its process held {used:,} bytes of memory, and the limit is {most:,}. "
                f"{limits.STEP_BYTES.advice}, or raise {limits.STEP_BYTES.setting}"
            )
    return None


@cache
def _most() -> int:
    return limits.STEP_BYTES.value or int(0.8 * psutil.virtual_memory().total)
