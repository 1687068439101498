"""Runs a shell line inside a step. Its output goes to the log, and its stdout is kept exactly."""

import asyncio
import codecs
import os
import pwd
import re
import selectors
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from duly import limits
from duly.config.files import expand
from duly.errors import DulyError, Final
from duly.secrets import redact, storable, without_secrets
from duly.worker import processes
from duly.worker.attempt import current_log
from duly.worker.context import current_run
from duly.worker.pipes import Pipes

_STDERR_TAIL = 16_000  # characters to keep from the end of stderr
_STREAMS = {1: "stdout", 2: "stderr"}
_PIPE_WAIT = 0.2  # seconds to wait for the pipes of a shell that has exited


class CommandFailed(DulyError):
    """A command could not start, or ended with a status other than zero."""


class BadOutput(Final):
    """A command has done its work, and what it printed cannot be passed on."""


class Command(BaseModel):
    line: str
    shell: str = "/bin/sh"
    user: str | None = None
    cwd: str | None = None
    env: dict[str, str] = {}  # ${NAME} is read on the worker, and so never enters the ledger
    inherit_env: bool = True
    inherit_secrets: bool = True
    stdin: str | None = None
    wrapper: list[str] = []  # a program and its options, which start the shell
    pipefail: bool = False  # it fails if a command inside a pipe does

    def arguments(self) -> list[str]:
        shell = Pipes(self.shell, self.line).arguments() if self.pipefail else None
        return [*self.wrapper, *(shell or (self.shell, "-c", self.line))]


@dataclass
class CommandResult:
    status: int
    printed: bytes  # stdout, up to about the size limit of a value
    size: int  # of all of stdout
    last_error: str  # the last line on stderr, without its secrets

    @cached_property
    def output(self) -> str:
        """What it printed, with any byte that is not UTF-8 written as \\xNN."""
        return self.printed.decode(errors="backslashreplace")

    def truncated(self) -> str:
        """Return the output, or only its start if it is too long to store."""
        limit = limits.VALUE_BYTES.value
        if self.size < limit // 8 or (
            self.size <= limit and len(to_json(self.output)) < limit - 2**16
        ):
            return self.output
        start = redact(self.output[: limit // 8])[: limit // 16]
        return f"{start}\n[the rest of {self.size:,} bytes is left out]"

    def check(self, what: str) -> None:
        if self.status:
            detail = self.last_error or _last_line(self.output[-_STDERR_TAIL:])
            raise CommandFailed(
                f"{what} {processes.describe_exit(self.status)}: {detail}".rstrip(": ")
            )

    def check_size(self, what: str) -> None:
        if self.size > (limit := limits.VALUE_BYTES).value:
            raise BadOutput(
                f"{what} ran to its end, but printed {self.size:,} bytes, and the limit is "
                f"{limit.value:,}. Send that to a file, or to the log with >&2, or raise {limit.setting}."
            )

    def check_text(self, what: str) -> None:
        try:
            self.printed.decode()
        except UnicodeDecodeError as error:
            raise BadOutput(
                f"{what} ran to its end, but byte {error.start + 1:,} of its output is not UTF-8, "
                "so the next stage would not get the same. Pipe it through iconv or base64."
            ) from None


def _last_line(text: str) -> str:
    return storable(text.strip().rpartition("\n")[2], 500)


class _Output:
    def __init__(self) -> None:
        self._printed, self._size, self._stderr = bytearray(), 0, ""
        self._log = current_log()
        decoder = codecs.getincrementaldecoder("utf-8-sig")
        self._decoders = {stream: decoder("replace") for stream in _STREAMS.values()}

    def take(self, stream: str, data: bytes) -> None:
        """No data marks the end of a stream."""
        text = self._decoders[stream].decode(data, final=not data)
        if self._log:
            self._log.write(stream, text)
        if stream == "stderr":
            kept = self._stderr + (text if text.strip() else "\n" * bool(text))
            # Redacted before it is cut, or the end of a secret would be left.
            self._stderr = redact(kept)[-_STDERR_TAIL:] if len(kept) > 2 * _STDERR_TAIL else kept
            return
        self._size += len(data)
        if len(self._printed) < limits.VALUE_BYTES.value:
            self._printed += data

    def result(self, spec: Command, status: int) -> CommandResult:
        stderr = self._stderr
        if spec.pipefail:
            status, stderr = Pipes(spec.shell, spec.line).status_of(status, stderr)
        return CommandResult(status, bytes(self._printed), self._size, _last_line(stderr))


def run(spec: Command, variables: dict[str, str] | None = None) -> CommandResult:
    """`variables` join its environment as they are, and give way to those of the `spec`."""
    output = _Output()
    with _popen_options(spec, variables or {}) as options:
        shell = subprocess.Popen(spec.arguments(), **options)
    with shell:
        try:
            for stream, data in _read_output(shell):
                output.take(stream, data)
        except BaseException:
            # The step is being stopped, and the log should have what the shell's traps print.
            processes.stop_trees([shell.pid], seconds=0)
            for stream, data in _read_output(shell):
                output.take(stream, data)
            raise
    return output.result(spec, shell.returncode)


async def arun(spec: Command) -> CommandResult:
    """`run` for an async step. Cancelling it stops the command."""
    loop, protocol = asyncio.get_running_loop(), _Protocol()
    with _popen_options(spec, {}) as options:
        shell, _ = await loop.subprocess_exec(lambda: protocol, *spec.arguments(), **options)
    try:
        await asyncio.wait([protocol.exited])
        await asyncio.wait([protocol.closed], timeout=_PIPE_WAIT)
        return protocol.output.result(spec, shell.get_returncode() or 0)
    finally:
        if shell.get_returncode() is None:
            await asyncio.to_thread(processes.stop_trees, [shell.get_pid()])
        shell.close()


class _Protocol(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.output = _Output()
        self.exited, self.closed = asyncio.Future[None](), asyncio.Future[None]()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.output.take(_STREAMS[fd], data)

    def process_exited(self) -> None:
        self.exited.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)


@contextmanager
def _popen_options(spec: Command, variables: dict[str, str]) -> Iterator[dict[str, Any]]:
    """Yield the options with which to start the shell."""
    step, identity, home = current_run(), _user_options(spec.user), f"~{spec.user or ''}"
    folder = Path(re.sub(r"^~(?=/|$)", lambda _: home, spec.cwd or ".")).expanduser()
    if not folder.is_dir():
        raise CommandFailed(f"The folder {folder.resolve()} does not exist. Fix the job's `cwd`.")
    environment = dict(os.environ) if spec.inherit_env else _cron_environment(spec)
    if spec.inherit_env:  # last, so that `duly` is found where its virtualenv is not active
        environment["PATH"] = (
            f"{os.environ.get('PATH', os.defpath)}:{sysconfig.get_path('scripts')}"
        )
    environment = environment if spec.inherit_secrets else without_secrets(environment)
    environment |= variables
    environment |= {name: expand(value, f"`env.{name}`") for name, value in spec.env.items()}
    environment |= {"DULY_RUN": step.id, "DULY_JOB": step.name}
    environment["DULY_SLOT"] = step.slot.isoformat() if step.slot else ""
    with tempfile.TemporaryFile() as stdin:  # a file, since the command need not read it
        if (given := step.value if spec.stdin is None else spec.stdin) is not None:
            stdin.write(given.encode() if isinstance(given, str) else to_json(given))
            stdin.seek(0)
        pipes = dict.fromkeys(_STREAMS.values(), subprocess.PIPE)
        try:
            yield {"cwd": folder, "env": environment, "stdin": stdin, **pipes, **identity}
        except OSError as error:
            raise CommandFailed(f"The shell {spec.shell} cannot start: {error.strerror}.") from None


def _user_options(name: str | None) -> dict[str, object]:
    """Return what makes a process run as the named user. Only root can become another."""
    try:
        user = pwd.getpwnam(name) if name else None
    except KeyError:
        raise CommandFailed(f"This host has no user {name!r}. Fix the job's `user`.") from None
    if not user or user.pw_uid == os.geteuid():
        return {}
    if os.geteuid():
        raise CommandFailed(
            f"The job is for the user {name!r}, and this worker runs as another. Run the worker "
            f"as {name} or as root, or change the job's `user`."
        )
    groups = os.getgrouplist(user.pw_name, user.pw_gid)
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": groups}


def _cron_environment(spec: Command) -> dict[str, str]:
    user = pwd.getpwnam(spec.user) if spec.user else pwd.getpwuid(os.getuid())
    names = dict.fromkeys(["LOGNAME", "USER"], user.pw_name)
    return {"HOME": user.pw_dir, **names, "PATH": "/usr/bin:/bin", "SHELL": spec.shell}


def _read_output(shell: subprocess.Popen[bytes]) -> Iterator[tuple[str, bytes]]:
    """Yield output as it comes, until the shell exits: what it left running may keep the pipes."""
    with selectors.DefaultSelector() as pipes:
        for stream in _STREAMS.values():
            pipes.register(getattr(shell, stream), selectors.EVENT_READ, stream)
        # After the exit, enough reads to empty a pipe. A child may never stop writing.
        reads_left = 64
        while pipes.get_map() and reads_left:
            exited = shell.poll() is not None
            ready = pipes.select(0 if exited else 0.1)
            reads_left = reads_left - exited if ready or not exited else 0
            for key, _ in ready:
                if not (data := os.read(key.fd, 65536)):
                    pipes.unregister(key.fileobj)
                yield key.data, data
