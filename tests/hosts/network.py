"""Hosts on a private network of their own, with no route to any other.

Each has its own network, name, processes and disk. The test reaches Redis through a unix socket.
"""

import os
import shutil
import subprocess
import sys
import uuid

from duly.ledger import Connection
from duly.server.private import find_program
from support import kill_family

SERVER = "192.0.2.1"  # a range for documentation, which exists only in these namespaces

# libfaketime 0.9.10 breaks the absolute deadline that Python's own sleep gives to clock_nanosleep.
_SLEEP = "import select, time; time.sleep = lambda seconds: select.select([], [], [], seconds)"


def ip(*words):
    subprocess.run(["ip", *" ".join(words).split()], check=True, capture_output=True)


def what_is_lacking():
    if os.geteuid():
        return "network namespaces need root"
    missing = [x for x in ("ip", "unshare", "faketime") if not shutil.which(x)]
    return f"not installed: {', '.join(missing)}" if missing else None


class Network:
    def __init__(self, folder, site):
        self.disks, self._site, self._hub = folder / "disks", site, f"duly-{uuid.uuid4().hex[:8]}"
        self._spaces, self._processes, self._folder = [self._hub], [], folder
        self.history_url = ""  # as the hosts reach it
        self.disks.mkdir()
        (folder / "sitecustomize.py").write_text(_SLEEP)
        ip(f"netns add {self._hub}")
        self.at_hub = ["ip", "netns", "exec", self._hub]  # runs a server on the network

    def serve(self, socket):
        """Start Redis on the network, and return a URL by which the test can reach it."""
        for command in (
            # Or it takes the lowest address among its ports, and a new host cuts off the others.
            "link add hub address 02:00:00:00:00:01 type bridge",
            f"addr add {SERVER}/24 dev hub",
            "link set hub up",
        ):
            ip(f"-n {self._hub}", command)
        flags = (
            f"--bind {SERVER} --requirepass for-this-test --unixsocket {socket} --appendonly yes"
        )
        self._start("redis", [*self.at_hub, find_program(), *flags.split()])
        url = f"unix://:for-this-test@{socket}"
        Connection(url, prepare=lambda: None).call("PING")
        return url

    def join(self, name, *command, skew="+0"):
        """Make a host with a copy of the workspace, and run a module of Python there."""
        space = f"{self._hub}-{name}"
        ip(f"netns add {space}")
        self._spaces.append(space)
        ip(f"-n {self._hub} link add name {name} type veth peer name eth0 netns {space}")
        ip(f"-n {self._hub} link set {name} master hub up")
        ip(f"-n {space} addr add 192.0.2.{len(self._spaces)}/24 dev eth0")
        ip(f"-n {space} link set eth0 up")
        shutil.copytree(self._site.root, self.disks / name)
        # Its own disk covers the folder that holds them all.
        disk = f'mount -t tmpfs none /dev/shm && mount --bind "$0/{name}" "$0"'
        boot = f'hostname {name} && {disk} && cd "$0" && exec "$@"'
        apart = f"ip netns exec {space} unshare --uts --pid --mount-proc --fork --kill-child"
        program = ["faketime", "--exclude-monotonic", "-f", skew, sys.executable, "-m", *command]
        return self._start(name, [*apart.split(), "sh", "-c", boot, self.disks, *program])

    def cut(self, name):
        """Packets vanish, and neither side is told."""
        ip(f"-n {self._hub} link set {name} nomaster")

    def heal(self, name):
        ip(f"-n {self._hub} link set {name} master hub")

    def marks(self, host, name):
        path = self.disks / host / "marks"
        lines = path.read_text().splitlines() if path.exists() else []
        return [line.split("\t")[3] for line in lines if line.startswith(f"{name}\t")]

    def _start(self, name, command):
        given = {
            "DULY_REDIS_URL": f"redis://:for-this-test@{SERVER}",
            "DULY_HISTORY_URL": self.history_url,
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
            "PYTHONPATH": str(self._folder),
        }
        with (self._folder / f"{name}.log").open("w") as log:
            options = {"cwd": self._folder, "stdout": log, "stderr": log}
            self._processes.append(subprocess.Popen(command, env=self._site.env | given, **options))
        return self._processes[-1]

    def close(self):
        for process in self._processes:
            if process.poll() is None:
                kill_family(process)
        for space in self._spaces:
            ip(f"netns delete {space}")
        for log in self._folder.glob("*.log"):
            print(f"--- {log.name}\n{log.read_text()[-1500:]}")
