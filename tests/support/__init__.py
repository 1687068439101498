"""Real workspaces, servers and workers for tests. Each test ends only the processes it started."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil

from duly.ledger import Connection, Ledger
from duly.local.init import init
from duly.operations import runs, status
from duly.server.private import find_program
from support import forkserver

# What every flow module of a test starts with. `mark` is a step's own record of having run.
PRELUDE = """\
import asyncio, os, signal, subprocess, time
from pathlib import Path
from celery import chain, chord, group, shared_task
from celery.exceptions import *
from duly import *

def mark(name, detail=""):
    with open(Path(__file__).parents[1] / "marks", "a") as marks:
        marks.write(f"{name}\\t{os.getpid()}\\t{time.time()}\\t{detail}\\n")

def hold(name):
    while not (Path(__file__).parents[1] / name).exists():
        time.sleep(0.02)

"""


def until(condition, timeout=40):
    """Return the first true result of `condition`. The timeout only keeps a failure from hanging."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.03)
    return result


def alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def family(process):
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        return [parent, *parent.children(recursive=True)]
    return []


def signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def kill_family(process, spare=lambda member: False):
    """Kill a process and all below it at one stroke, as a lost host would: none can clean up."""
    members = [member for member in family(process) if not spare(member)]
    signal_all(members, signal.SIGSTOP)
    signal_all(members, signal.SIGKILL)
    process.wait()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    """A Redis on loopback that keeps its data across restarts."""

    def __init__(self, folder):
        self.folder, self.port = Path(folder), free_port()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.start()

    def start(self):
        flags = f"--bind 127.0.0.1 --port {self.port} --appendonly yes --appendfsync always"
        command = [find_program(), *flags.split(), "--save", ""]
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.DEVNULL)
        Connection(self.url, prepare=lambda: None).call("PING")

    def kill(self):
        self.process.kill()
        self.process.wait()


class Site:
    """A workspace made by `duly init`, driven through the commands that a user would type."""

    def __init__(self, root, server=None):
        self.root, self.server, self.processes = Path(root), server, []
        self.root.mkdir(exist_ok=True)
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("DULY_", "CELERY_"))}
        self.env["PYTHONUNBUFFERED"] = "1"
        if server:
            self.env["DULY_REDIS_URL"] = server.url
            self.ledger = Ledger(Connection(server.url))
        init(self.root)  # in this process, since the command would cost each test half a second
        (self.root / "flows/example.py").unlink()

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}")
        draft.write_text(textwrap.dedent(text))
        draft.rename(path)

    def flows(self, text, name="main"):
        self.write(f"flows/{name}.py", PRELUDE + textwrap.dedent(text))

    def release(self, name):
        """Let the steps go on that wait in `hold(name)`."""
        (self.root / name).touch()

    def marks(self, name):
        """Return the pid, time and detail of each `mark(name)` so far."""
        path = self.root / "marks"
        lines = (
            [line.split("\t") for line in path.read_text().splitlines()] if path.exists() else []
        )
        return [(int(pid), float(at), detail) for mark, pid, at, detail in lines if mark == name]

    def _start(self, arguments, **options):
        arguments = list(map(str, arguments))
        popen = forkserver.popen_for(arguments, self.env)
        return popen([sys.executable, *arguments], cwd=self.root, env=self.env, **options)

    def python(self, *arguments, status=0, input=None):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with self._start(arguments, text=True, **pipes) as process:
            try:
                output, errors = process.communicate(input, timeout=90)
            finally:
                process.kill()
        assert status in (None, process.returncode), output + errors
        return subprocess.CompletedProcess(process.args, process.returncode, output, errors)

    def duly(self, *arguments, **options):
        return self.python("-m", "duly", *arguments, **options)

    def json(self, *arguments, **options):
        return json.loads(self.duly(*arguments, "--json", **options).stdout)

    def celery(self, *arguments, app="workers", **options):
        return self.python("-m", "celery", "-A", app, *arguments, **options)

    def call(self, name, *args, **kwargs):
        """Start a run with `celery call`, and return its id."""
        given = ["--args", json.dumps(args), "--kwargs", json.dumps(kwargs)]
        return self.celery("call", name, *given).stdout.strip()

    def spawn(self, *arguments):
        log = self.root / f"process{len(self.processes)}.log"
        with log.open("w") as output:
            process = self._start(["-m", *arguments], stdout=output, stderr=output, process_group=0)
        process.log = log
        self.processes.append(process)
        return process

    def worker(self, *arguments, app="workers"):
        """Start `celery worker`, and return once it can take steps."""
        name = f"w{len(self.processes)}@test"
        quick = ["-n", name, "--without-mingle", "--without-gossip", "-l", "INFO"]
        process = self.spawn("celery", "-A", app, "worker", *quick, *arguments)

        def is_ready():
            assert process.poll() is None, process.log.read_text()
            registered = any(worker.name == name for worker in status.workers(self.ledger))
            return registered and "ready." in process.log.read_text()

        until(is_ready)
        return process

    def beat(self, app="workers"):
        return self.spawn("celery", "-A", app, "beat", "-l", "INFO")

    def up(self, *arguments):
        process = self.spawn("duly", "up", *arguments)
        until(lambda: "ready" in process.log.read_text() or process.poll() is not None)
        assert process.poll() is None, process.log.read_text()
        return process

    def owner(self, pid):
        """Return the process of this site that `pid` is under."""
        return next(p for p in self.processes if pid in [each.pid for each in family(p)])

    def show(self, run):
        return runs.show(self.ledger, run)[0]

    def wait(self, run, state="succeeded", timeout=60):
        """Return a run once it has ended, which it must in `state`."""
        self.ledger.runs.wait(run, timeout)
        view = self.show(run)
        assert view.state == state, (view.error, view.reason, view.traceback)
        return view

    def runs(self, name=None):
        """Return runs, oldest first."""
        return runs.recent(self.ledger, runs.Filter(name), 10_000, full=True)[::-1]

    def close(self):
        for process in self.processes:
            if process.poll() is None:
                kill_family(process)
            print(f"--- {process.args[2:]}\n{process.log.read_text()[-3000:]}")
