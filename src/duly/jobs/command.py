"""The step behind a `command` job."""

import codecs
import os
import selectors
import subprocess
import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from pydantic_core import to_json

from duly.celery.steps import step
from duly.errors import DulyError
from duly.runtime import processes
from duly.runtime.attempt import current_log
from duly.runtime.context import current_run
from duly.runtime.secrets import redact

OUTPUT_CHARACTERS = 2**20


class CommandFailed(DulyError):
    """A command ended with a status other than zero."""


@step(name="duly.command")
def command(line: str, cwd: str | None = None) -> str:
    """Run a line with /bin/sh and return what it prints. The run's input comes on its stdin."""
    run, log = current_run(), current_log()
    folder = Path(cwd or ".").expanduser()
    if not folder.is_dir():
        raise CommandFailed(f"The folder {folder.resolve()} does not exist. Fix the job's `cwd`.")
    environment = os.environ | {"DULY_RUN": run.id, "DULY_JOB": run.name}
    environment["DULY_SLOT"] = run.slot.isoformat() if run.slot else ""
    with tempfile.TemporaryFile() as stdin:  # a file, since the command need not read it
        if (given := run.input) is not None:
            stdin.write(given.encode() if isinstance(given, str) else to_json(given))
            stdin.seek(0)
        pipe = subprocess.PIPE
        shell = subprocess.Popen(
            ["/bin/sh", "-c", line],
            cwd=folder,
            env=environment,
            stdin=stdin,
            stdout=pipe,
            stderr=pipe,
        )
    output, size, complaints = [], 0, deque[str](maxlen=500)
    with shell:
        for stream, text in _printed(shell):
            if log:
                log.write(stream, text)
            if stream == "stderr":
                complaints.extend(text[-500:])
            elif (size := size + len(text)) - len(text) < OUTPUT_CHARACTERS:
                output.append(text)
    if shell.returncode:
        last = "".join(complaints).strip().rpartition("\n")[2]
        raise CommandFailed(
            f"The command {processes.describe_exit(shell.returncode)}: {last}".rstrip(": ")
        )
    cut = f"\n[{size - OUTPUT_CHARACTERS:,} more characters left out]" * (size > OUTPUT_CHARACTERS)
    return redact("".join(output))[:OUTPUT_CHARACTERS] + cut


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
