"""A step that eats memory must fail alone, and not take the server or the worker with it."""

import os
import resource
import sys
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


def is_worn() -> bool:
    """Whether earlier steps have left this process so little memory, or so few descriptors, that
    the next could fail for it. Both checks are quick: the peak is known without reading /proc."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    if peak > _most() / 2 and psutil.Process().memory_info().rss > _most() / 2:
        return True
    try:
        os.close(lowest_free := os.dup(1))
    except OSError:
        return True
    return lowest_free > _most_descriptors() / 2


@cache
def _most_descriptors() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**31  # infinity is -1


@cache
def _most() -> int:
    return limits.STEP_BYTES.value or int(0.8 * psutil.virtual_memory().total)
