"""`duly service`: the unit by which systemd or launchd keeps `duly up` running."""

import math
import os
import plistlib
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from duly.errors import UsageError
from duly.importers.cron_users import current_user
from duly.importers.invocation import Invocation
from duly.operations.deployment import Deployment

Manager = Literal["systemd", "launchd"]

_UNIT = """\
[Unit]
Description=duly ({name})
{network}StartLimitIntervalSec=0

[Service]
{user}WorkingDirectory={folder}/
Environment={path} PYTHONUNBUFFERED=1
ExecStart={command}
SyslogIdentifier={name}
Restart=always
RestartSec=5
# SIGTERM goes to `duly up` alone. It lets running steps finish, and only then stops the server.
KillMode=mixed
TimeoutStopSec={stop_timeout}
# A job that runs out of memory must not take the others with it.
OOMPolicy=continue

[Install]
WantedBy={target}
"""


@dataclass
class Service:
    file: Path
    text: str
    enable: list[str]  # the commands, for a person to run
    disable: list[str]
    notes: list[str]


def write_service(
    deployment: Deployment,
    manager: Manager,
    options: Sequence[str],
    stop_timeout: float,
    file: Path | None,
    *,
    system: bool,
) -> Service:
    """Write the unit, and return the commands that install it. `stop_timeout` is in seconds."""
    duly = Invocation.of(deployment)
    user = (current_user() or str(os.getuid())) if system else None
    command, seconds = [*duly.program, "up", *options], max(1, math.ceil(stop_timeout))
    name = duly.name + (".service" if manager == "systemd" else ".plist")
    file = file.absolute() if file else deployment.workspace.private() / name
    if manager == "systemd":
        text = _unit(duly, command, user, seconds)
        enable, disable = _systemctl(shlex.quote(str(file)), name, system)
    else:
        log = deployment.workspace.private("logs") / "up.log"
        text = _plist(duly, command, user, seconds, log)
        enable, disable = _launchctl(shlex.quote(str(file)), name, system)
    try:
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"{file} cannot be written: {error.strerror}.") from None
    return Service(file, text, enable, disable, duly.notes)


def _unit(duly: Invocation, command: list[str], user: str | None, stop_timeout: int) -> str:
    if re.search(r"""["'\\$]""", command[0]):  # systemd starts no program with these in its path
        command = ["/usr/bin/env", *command]
    return _UNIT.format(
        name=duly.name,
        folder=str(duly.folder).replace("%", "%%"),
        network="Wants=network-online.target\nAfter=network-online.target\n" if user else "",
        user=f"User={user}\n" if user else "",
        path=_quote(f"PATH={duly.path}"),
        command=" ".join(_quote(word).replace("$", "$$") for word in command),
        stop_timeout=stop_timeout,
        target="multi-user.target" if user else "default.target",
    )


def _quote(text: str) -> str:
    """Quote text for systemd, to which % starts a specifier even between quotes."""
    escaped = re.sub(r'["\\]', r"\\\g<0>", text).replace("%", "%%").replace("\n", r"\n")
    return text if re.fullmatch(r"[\w/.,:=-]+", text) else f'"{escaped}"'


def _systemctl(file: str, name: str, system: bool) -> tuple[list[str], list[str]]:
    sudo = "sudo " * bool(system and os.getuid())
    systemctl = f"{sudo}systemctl" if system else "systemctl --user"
    installed = ("/etc/systemd/system/" if system else "~/.config/systemd/user/") + name
    enable = [
        f"{sudo}install -D -m 644 {file} {installed}",
        f"{systemctl} daemon-reload",
        f"{systemctl} enable --now {name}",
        *([] if system else ["loginctl enable-linger"]),  # or it stops when its user logs out
    ]
    return enable, [f"{systemctl} disable --now {name}", f"{sudo}rm {installed}"]


def _plist(
    duly: Invocation, command: list[str], user: str | None, stop_timeout: int, log: Path
) -> str:
    """launchd sends SIGTERM to `duly up` alone, and the server has a process group of its own."""
    job = {
        "Label": duly.name,
        "ProgramArguments": command,
        "WorkingDirectory": str(duly.folder),
        "EnvironmentVariables": {"PATH": duly.path, "PYTHONUNBUFFERED": "1"},
        "RunAtLoad": True,
        "KeepAlive": True,
        "ExitTimeOut": stop_timeout,
        "StandardOutPath": str(log),
        "StandardErrorPath": str(log),
    }
    return plistlib.dumps(job | ({"UserName": user} if user else {}), sort_keys=False).decode()


def _launchctl(file: str, name: str, system: bool) -> tuple[list[str], list[str]]:
    sudo = "sudo " * bool(system and os.getuid())
    folder = "/Library/LaunchDaemons" if system else "~/Library/LaunchAgents"
    target = f"{'system' if system else f'gui/{os.getuid()}'} {folder}/{name}"
    enable = [
        *([] if system else [f"mkdir -p {folder}"]),
        f"{sudo}install -m 644 {file} {folder}/{name}",
        f"{sudo}launchctl bootstrap {target}",
    ]
    return enable, [f"{sudo}launchctl bootout {target}", f"{sudo}rm {folder}/{name}"]
