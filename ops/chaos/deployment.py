"""The deployment under test: Redis, Postgres, workers, schedulers and web, restarted as they die."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import redis

from duly.server.private import find_program
from proxy import Proxy
from world import World

sys.path.append(str(Path(__file__).parents[2] / "tests"))

from support.postgres import Postgres

WORKERS, SCHEDULERS = ("worker-a", "worker-b", "worker-c"), ("beat-a", "beat-b")


class Deployment:
    def __init__(self, folder, budget, package):
        self.root = shutil.copytree(Path(__file__).with_name("workspace"), folder / "workspace")
        for name in ("mailboxes", "deliveries", "mended", "logs", "redis"):
            (self.root / name).mkdir()
        port, web_port = _free_port(), _free_port()
        self.url, self.proxy, self.world = (
            f"redis://127.0.0.1:{port}",
            Proxy(port),
            World(self.root),
        )
        self.redis = redis.Redis.from_url(
            self.url, decode_responses=True, socket_timeout=2, protocol=2
        )
        self.postgres = Postgres(durable=True)
        self.history_url = self.postgres.new_database()
        self._env = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ} | {
            "PYTHONPATH": str(package.parent),
            "DULY_REDIS_URL": f"redis://127.0.0.1:{self.proxy.port}",
            "DULY_HISTORY_URL": self.history_url,
            "CHAOS_WORLD": self.world.url,
            "CHAOS_WEB": f"http://127.0.0.1:{web_port}",
            "CHAOS_SECRET": secrets.token_hex(24),
            "CHAOS_BUDGET": str(budget),
        }
        durable = (
            f"--bind 127.0.0.1 --port {port} --dir redis --appendonly yes --appendfsync always"
        )
        celery = [sys.executable, "-m", "celery", "-A", "workers"]
        worker = [*celery, "worker", "-c", "3", "--without-mingle", "--without-gossip", "-n"]
        self.commands = {
            "redis": [find_program(), *durable.split(), "--save", ""],
            "web": [sys.executable, "-m", "duly", "web", "--port", str(web_port)],
            **{name: [*worker, name] for name in WORKERS},
            **dict.fromkeys(SCHEDULERS, (*celery, "beat")),
        }
        self.commands[WORKERS[0]] += ["-Q", "celery,models"]  # its libraries take seconds to load
        self.running, self.leaving = {}, []
        self.unbidden = []  # the processes that have ended with no fault to end them

    def start(self, name):
        with (self.root / "logs" / f"{name}.log").open("a") as log:
            self.running[name] = subprocess.Popen(
                self.commands[name],
                cwd=self.root,
                env=self._env,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def replace(self, name):
        self.leaving.append(self.running.pop(name))
        self.start(name)

    def tend(self):
        if self.postgres.process.poll() is not None:  # it waits for its killed processes to go
            self.postgres.start()
        self.leaving = [process for process in self.leaving if process.poll() is None]
        for name, process in list(self.running.items()):
            if process.poll() is not None:
                if name == "caller":
                    raise SystemExit((self.root / "logs/caller.log").read_text())
                self.unbidden.append(f"{name} exited with {process.returncode}")
                self.start(name)

    def family(self, name):
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.running[name].pid)
            return [parent, *parent.children(recursive=True)]
        return []

    def stop(self, *names):
        """Ask processes to end, and wait until they have."""
        stopping = [self.running.pop(name) for name in names]
        for process in stopping:
            process.terminate()
        wait_until(lambda: all(process.poll() is not None for process in stopping), 40)

    def processes(self):
        """Return all that this deployment has started, orphans too: they work in its own new folder."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if Path(process.cwd()).is_relative_to(self.root):
                    found.append(process)
        return found

    def close(self):
        send(self.processes(), signal.SIGSTOP)
        send(self.processes(), signal.SIGKILL)
        for process in (*self.running.values(), *self.leaving):
            process.wait()
        self.postgres.close()


def send(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return met


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
