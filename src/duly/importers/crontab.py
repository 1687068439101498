"""Reads a crontab as Vixie cron and its successors do."""

import calendar
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from string import Template

from duly.importers.entry import LONG_TIMEOUT, Entry, Unsupported, fingerprint, slug

_SETTING = re.compile(r"""(["']?)([^\s="']+)\1[ \t]*=[ \t]*(.*)""")
# cronie allows a dash before the times, which only keeps the job out of syslog.
_JOB = re.compile(r"-?(@\w+|[\d*~]\S*(?:[ \t]+\S+){4})(?:[ \t]+(.*))?")
# These settings are not passed on as variables.
_CRON_SETTINGS = ("SHELL", "LOGNAME", "CRON_TZ", "RANDOM_DELAY")
_BOUNDS = ((0, 59), (0, 23), (1, 28), (1, 12), (0, 6))
_LONG_NAMES = re.compile("|".join([*calendar.day_name, *calendar.month_name[1:]]), re.I)
_WRAPPERS = {"bash", "sh", "env", "exec", "nice", "nohup", "sudo", "python", "python3", "node"}
# A full path that starts the line or follows an interpreter, and that no shell would rewrite.
# A program or script that is named by its path, at the start of a line or after && and its kin.
_PROGRAM = re.compile(
    r"(?:^|&&|;)\s*(?:\w+=\S*\s+)*(?:(?:\S*/)?(?:bash|sh|python3?|node|php) +)?"
    r"((?:\$\w+|\$\{\w+\})?/[\w./-]+)(?=[\s;]|$)"
)
USER_NAME = re.compile(r"[A-Za-z_][\w.@-]*\$?")


@dataclass(frozen=True)
class Line:
    """A line that is neither blank, a comment nor a setting."""

    number: int
    times: str  # empty if it does not start as a job does
    rest: str
    settings: dict[str, str]
    comment: str  # the comment just above it

    @property
    def key(self) -> str:
        return fingerprint(self.times, self.rest.split())


def lines(text: str) -> Iterator[Line]:
    settings: dict[str, str] = {}
    comments: list[str] = []
    for number, whole in enumerate(text.split("\n"), 1):
        line = whole.lstrip(" \t")
        if line.startswith("#"):
            comment = line.lstrip("#").strip()
            is_prose = not re.match(r"m\s+h\s+dom|[\d*@]\S*\s+[\d*/]|@\w+\s|\S+\s*=", comment)
            comments = [*comments[-2:], comment] if is_prose else []
            continue
        if setting := _SETTING.fullmatch(line.rstrip(" \t")):
            settings = settings | {setting[2]: re.sub(r"""^(["'])(.*)\1$""", r"\2", setting[3])}
        elif line.strip():
            times, rest = job.groups("") if (job := _JOB.fullmatch(line)) else ("", line)
            yield Line(number, " ".join(times.split()), rest, settings, " ".join(comments).strip())
        comments = []


def entries(text: str, *, system: bool, user: str | None, tz: str) -> Iterator[Entry]:
    """`system` says that each line names its user. Otherwise all of them are `user`'s."""
    for line in lines(text):
        entry = Entry(line.key, f"line {line.number}", "job")
        try:
            _translate(line, entry, system, user, tz)
        except Unsupported as reason:
            entry.reason = str(reason)
        yield entry


def _translate(line: Line, entry: Entry, system: bool, user: str | None, tz: str) -> None:
    if not line.times and "\u00a0" in line.rest:
        raise Unsupported("it has a no-break space, where cron needs a plain one")
    if not line.times:
        raise Unsupported("it is neither NAME=value, nor five time fields and a command")
    if line.times.lower() == "@reboot":
        raise Unsupported("@reboot names no times. Leave it in the crontab, or make it a service")
    rest, settings = line.rest, line.settings
    if re.match(r"[\d*?][\d*?,/-]*(\s|$)", rest):
        raise Unsupported("it has more than five time fields, and schedulers disagree on the sixth")
    if system:
        user, rest = [*rest.split(maxsplit=1), "", ""][:2]
        if not USER_NAME.fullmatch(user):
            raise Unsupported(f"{user[:40]!r} stands where a system crontab names the user")
    # Some crons take flags here, for their mail and their log.
    command, stdin = _split_at_percent(re.sub(r"^(-[nq][ \t]+)+", "", rest))
    if not command.strip():
        raise Unsupported("it has no command")
    entry.name = _name(command)
    entry.files = list(_programs(command, settings))
    entry.options = {
        "description": line.comment or None,
        "cron": _times(line, entry),
        "tz": settings.get("CRON_TZ") or tz,
        "command": command,
        "stdin": stdin,
        "shell": settings.get("SHELL"),
        "user": user,
        "cwd": settings.get("HOME", "~"),
        "inherit_env": False,
        "env": {name: value for name, value in settings.items() if name not in _CRON_SETTINGS}
        or None,
        "timeout": LONG_TIMEOUT,
        "overlap": "allow",
        "catch_up": "none",
    }
    entry.notes += _differences(settings, command, user, tz)


def _programs(command: str, settings: dict[str, str]) -> Iterator[str]:
    """The shell does not expand a variable's value again, so `APP = $HOME/app` stays as it is."""
    for path in _PROGRAM.findall(re.sub(r"""'[^']*'|"[^"]*"|\s#.*""", "''", command)):
        with suppress(KeyError, ValueError):  # the variable is not the crontab's
            yield Template(path).substitute(settings)


def _split_at_percent(text: str) -> tuple[str, str | None]:
    """The first bare % ends the command. What follows is its input, each % a line break."""

    def unescaped(found: re.Match[str]) -> str:
        return {"%": "\n", r"\%": "%"}.get(found[0], found[0])

    command, _, given = re.sub(r"\\.|%", unescaped, text).partition("\n")
    command = command if command.rstrip(" \t").endswith("\\") else command.rstrip(" \t")
    return command, given.removesuffix("\n") + "\n" if given else None


def _times(line: Line, entry: Entry) -> str:
    fields = _LONG_NAMES.sub(lambda name: name[0][:3], line.times).split()
    for index, (text, (least, most)) in enumerate(zip(fields, _BOUNDS, strict=False)):
        if span := re.fullmatch(r"(\d{0,2})~(\d{0,2})", text):
            choices = range(int(span[1] or least), int(span[2] or most) + 1)
            if not choices:
                raise Unsupported(f"the range {text} is empty")
            fields[index] = str(choices[int(fingerprint(line.key, index), 16) % len(choices)])
            entry.notes.append(
                f"cron picked a value in {text} at random. It is {fields[index]} now."
            )
    return " ".join(fields)


def _name(command: str) -> str:
    """Name a job after the script that it runs, or else after its first program."""
    work = re.sub(r"^(\s*(cd|test|\[)\s.*?(&&|\|\||;))+", "", command)
    words = [word.strip("\"'({") for word in re.split(r"\d?[<>|;#&]", work)[0].split()]
    paths = [PurePosixPath(word) for word in words if not re.search(r"^-|^\d|=|://|^$", word)]
    scripts = [path for path in paths if re.fullmatch(r"\.(sh|py|js|rb|php|pl)", path.suffix)]
    programs = [path for path in paths if path.name not in _WRAPPERS]
    return slug(next((path.stem for path in [*scripts, *programs]), ""))


def _differences(
    settings: dict[str, str], command: str, user: str | None, tz: str
) -> Iterator[str]:
    mailed = settings.get("MAILTO", user or "its owner")
    if mailed and not re.search(r">\s*\S+\s+2>&1\s*$", command):
        yield f"cron mailed its output to {mailed}. duly keeps it in `duly logs`, and sends no mail."
    zone = settings.get("CRON_TZ") or tz
    if zone.removeprefix("Etc/") != tz.removeprefix("Etc/"):
        yield f"The zone is from CRON_TZ. Debian's cron ignores that, and uses the host's, {tz}."
    if settings.get("TZ", zone) != zone:
        yield f"As in cron, TZ is only for the command. The times are in {zone}."
    if delay := settings.get("RANDOM_DELAY"):
        yield f"RANDOM_DELAY held it back by up to {delay} minutes. It now starts on time."
    if "\\\\" in command:
        yield r"The shell gets \\ as written, as from cronie. Debian's and BSD's cron make it one \."
