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
# Programs wherever the crontab comes from, whether or not they are on PATH here.
_PROGRAMS = re.compile(r"cd|exec|export|source|set|if|for|umask|python[\d.]*|node|php|ruby|docker")


def owner(path: Path | None) -> str | None:
    """Return the user of a crontab without a user column. cron's own copy has that name."""
    if path and _SPOOLS.search(str(path.parent)):
        return path.name
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # a container's uid may have no name
        return None


def has_user_column(text: str, path: Path | None, name: str) -> bool:
    """Tell by the file's place, or else by its lines. Unless those agree, do not guess."""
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
