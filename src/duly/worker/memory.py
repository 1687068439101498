"""Memory limits, so that a step that uses too much fails without harming Redis or the worker."""

import math
import os
import resource
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from duly import limits


def raise_oom_score() -> None:
    """Have Linux kill this process and its children before others, when memory runs out."""
    with suppress(OSError):
        score = Path("/proc/self/oom_score_adj")
        score.write_text(str(min(1000, int(score.read_text()) + 500)))


def over_limit(pid: int) -> str | None:
    """Return why an executor must be killed, if it holds more memory than it may."""
    with suppress(psutil.Error):
        if (used := psutil.Process(pid).memory_info().rss) > (limit := _max_bytes()):
            return (
                f"its process held {used:,} bytes of memory, and the limit is {limit:,}. "
                f"{limits.STEP_BYTES.advice}, or raise {limits.STEP_BYTES.setting}"
            )
    return None


def needs_recycling(max_kib: int | None) -> bool:
    """Whether this process holds over `max_kib`, or half of the memory or descriptors that it may."""
    most = min(_max_bytes() / 2, max_kib * 1024 if max_kib else math.inf)
    # The peak comes first because it is cheap: it needs no read of /proc.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    if peak > most and psutil.Process().memory_info().rss > most:
        return True
    try:
        os.close(lowest_free := os.dup(1))
    except OSError:
        return True
    return lowest_free > _max_descriptors() / 2


@cache
def _max_descriptors() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**31  # infinity is -1


@cache
def _max_bytes() -> int:
    return limits.STEP_BYTES.value or int(0.8 * psutil.virtual_memory().total)
