"""Whose jobs a crontab holds. Its text does not say whether it has a user column."""

import os
import pwd
import re
import shutil
from functools import cache
from pathlib import Path

from duly.errors import UsageError
from duly.importers.crontab import USER_NAME, lines

_SPOOLS = re.compile(r"/(spool/cron(/crontabs|/tabs)?|var/(at|cron)/tabs|etc/crontabs)$")
# These count as programs even if they are not on PATH here: the crontab may be another host's.
_PROGRAMS = re.compile(r"cd|exec|export|source|set|if|for|umask|python[\d.]*|node|php|ruby|docker")


def owner(path: Path | None) -> str | None:
    """Return whose a crontab without a user column is. In cron's spool, the file's name says."""
    return path.name if path and _SPOOLS.search(str(path.parent)) else current_user()


def current_user() -> str | None:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # a container's uid may have no name
        return None


def has_user_column(text: str, path: Path | None, name: str) -> bool:
    """Decide by the file's path, or else by its lines. Raise if the lines are ambiguous."""
    if path and (path.parent.name == "cron.d" or path.parts[-2:] == ("etc", "crontab")):
        return True
    if path and _SPOOLS.search(str(path.parent)):
        return False
    jobs = [line for line in lines(text) if line.times and line.rest]
    outcomes = {_starts_with_user(line.rest): line for line in reversed(jobs)}
    if jobs and (True in outcomes) == (False in outcomes):
        line = outcomes.get(True) or outcomes[None]
        raise UsageError(
            f"{name}, line {line.number}: {line.rest.split()[0]!r} could be a user or a program. "
            "Add --format system-crontab if the lines name a user, or else --format crontab."
        )
    return True in outcomes


def _starts_with_user(text: str) -> bool | None:
    """Return None if the first word could be either a user or a program."""
    first, second = [*text.split(), "", ""][:2]
    if not USER_NAME.fullmatch(first) or not re.match(r"[A-Za-z_/.~$\[({\"']|-n$", second):
        return False
    if _is_user(first) != _is_program(first):
        return _is_user(first)
    return None if _is_user(first) or _is_program(second) or not second[0].isalpha() else False


@cache
def _is_user(word: str) -> bool:
    try:
        return word in ("root", "www-data", "nobody") or bool(pwd.getpwnam(word))
    except KeyError:
        return False


@cache
def _is_program(word: str) -> bool:
    return bool(_PROGRAMS.fullmatch(word) or shutil.which(word))
