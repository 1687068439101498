"""The steps that run a job's shell lines: its `command`, and its `when` and `hydrate` gates."""

import codecs
import os
import pwd
import selectors
import subprocess
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel
from pydantic_core import to_json

from duly.celery.steps import step
from duly.errors import DulyError, Skip
from duly.policies.files import expand
from duly.runtime import processes
from duly.runtime.attempt import current_log
from duly.runtime.context import current_run
from duly.secrets import redact

OUTPUT_CHARACTERS = 2**20


class CommandFailed(DulyError):
    """A command could not start, or ended with a status other than zero."""


class Command(BaseModel):
    line: str
    shell: str = "/bin/sh"
    cwd: str | None = None
    env: dict[str, str] = {}  # ${NAME} is read on the worker, and so never enters the ledger
    inherit_env: bool = True
    stdin: str | None = None


@dataclass
class _Ending:
    status: int
    output: str
    cut: int  # characters of output that were not kept
    complaint: str  # the last line on stderr

    def check(self, what: str) -> None:
        if self.status:
            told = self.complaint or self.output.strip().rpartition("\n")[2][:500]
            raise CommandFailed(
                f"{what} {processes.describe_exit(self.status)}: {told}".rstrip(": ")
            )


@step(name="duly.command")
def command(spec: Command) -> str:
    ending = _run(spec)
    ending.check("The command")
    return ending.output + f"\n[{ending.cut:,} more characters left out]" * bool(ending.cut)


@step(name="duly.when")
def when(spec: Command) -> None:
    """Only a silent exit 1 means no work. A check that is broken says something, and must fail."""
    ending = _run(spec)
    if ending.status == 1 and not ending.output.strip() and not ending.complaint:
        raise Skip("its `when` check found no work")
    ending.check("The `when` check")


@step(name="duly.hydrate")
def hydrate(spec: Command) -> str:
    ending = _run(spec)
    ending.check("The `hydrate` command")
    if ending.cut:  # the work would take part of the data for all of it
        raise CommandFailed(
            f"The `hydrate` command printed more than {OUTPUT_CHARACTERS:,} characters. "
            "Have it print less, or a path."
        )
    if not ending.output.strip():
        raise Skip("its `hydrate` command printed nothing")
    return ending.output


def _run(spec: Command) -> _Ending:
    output, size, complaints, log = [], 0, deque[str](maxlen=500), current_log()
    with _start(spec) as shell:
        for stream, text in _printed(shell):
            if log:
                log.write(stream, text)
            if stream == "stderr":
                complaints.extend(text[-500:] if text.strip() else "\n" * bool(text))
            elif (size := size + len(text)) - len(text) < OUTPUT_CHARACTERS:
                output.append(text)
    complaint = "".join(complaints).strip().rpartition("\n")[2]
    kept = redact("".join(output))[:OUTPUT_CHARACTERS]
    return _Ending(shell.returncode, kept, max(0, size - OUTPUT_CHARACTERS), complaint)


def _start(spec: Command) -> subprocess.Popen[bytes]:
    run, folder = current_run(), Path(spec.cwd or ".").expanduser()
    if not folder.is_dir():
        raise CommandFailed(f"The folder {folder.resolve()} does not exist. Fix the job's `cwd`.")
    environment = dict(os.environ) if spec.inherit_env else _as_cron_gives(spec.shell)
    environment |= {name: expand(value, f"`env.{name}`") for name, value in spec.env.items()}
    environment |= {"DULY_RUN": run.id, "DULY_JOB": run.name}
    environment["DULY_SLOT"] = run.slot.isoformat() if run.slot else ""
    with tempfile.TemporaryFile() as stdin:  # a file, since the command need not read it
        if (given := run.value if spec.stdin is None else spec.stdin) is not None:
            stdin.write(given.encode() if isinstance(given, str) else to_json(given))
            stdin.seek(0)
        pipe, line = subprocess.PIPE, [spec.shell, "-c", spec.line]
        try:
            return subprocess.Popen(
                line, cwd=folder, env=environment, stdin=stdin, stdout=pipe, stderr=pipe
            )
        except OSError as error:
            raise CommandFailed(f"The shell {spec.shell} cannot start: {error.strerror}.") from None


def _as_cron_gives(shell: str) -> dict[str, str]:
    user = pwd.getpwuid(os.getuid())
    return {"HOME": user.pw_dir, "LOGNAME": user.pw_name, "PATH": "/usr/bin:/bin", "SHELL": shell}


def _printed(shell: subprocess.Popen[bytes]) -> Iterator[tuple[str, str]]:
    """Yield output as it comes, until the shell exits: what it left running may keep the pipes."""
    with selectors.DefaultSelector() as pipes:
        for name in ("stdout", "stderr"):
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            pipes.register(getattr(shell, name), selectors.EVENT_READ, (name, decoder))
        last_looks = 64  # enough to empty a pipe, and an end to a chatty child
        while pipes.get_map() and last_looks:
            exited = shell.poll() is not None
            ready = pipes.select(0 if exited else 0.1)
            last_looks = last_looks - exited if ready or not exited else 0
            for key, _ in ready:
                if not (data := os.read(key.fd, 65536)):
                    pipes.unregister(key.fileobj)
                yield key.data[0], key.data[1].decode(data, final=not data)
