"""What peer files share: options, loopback ports, child processes, Redis and Postgres."""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T", str, int, float)
Result = Callable[[], Any]  # blocks until a submitted run ends, then returns its output
HOST, PORTS = "127.0.0.1", range(17000, 17100)
CACHE, DIR = Path(os.environ["PEERS_CACHE"]), Path(os.environ["PEERS_DIR"])
GIVEN: dict[str, str] = json.loads(os.environ["PEERS_OPTIONS"])
OPTIONS: dict[str, object] = {}
PROCESSES: dict[str, psutil.Popen] = {}
STARTED: list[float] = []  # when each process was spawned


def option(name: str, default: T, *others: T) -> T:
    """Return the `--set` value or the default. With `others`, only listed values are allowed."""
    OPTIONS[name] = value = type(default)(GIVEN.get(name, default))
    if others and value not in (default, *others):
        sys.exit(f"{name} must be one of {(default, *others)}")
    return value


SLOW = option("slow", "nothing", "disk", "network")  # by 1 ms; see slow.c


def for_server() -> dict[str, str]:
    """Return a server's environment. run.py has already slowed the network of everything else."""
    return {**os.environ, "LD_PRELOAD": os.environ["PEERS_SLOW"] if SLOW == "disk" else ""}


def listening(number: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, number)) == 0


def port(name: str) -> int:
    """Reserve a free port. Workers inherit the choice, so a name means one port everywhere."""
    key = f"PEERS_PORT_{name.upper()}"
    for number in () if key in os.environ else PORTS:
        lock = os.open(CACHE / f"{number}.lock", os.O_CREAT | os.O_RDWR)  # held until exit
        with contextlib.suppress(OSError), socket.socket() as probe:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((HOST, number))
            os.environ[key] = str(number)
            break
    return int(os.environ.get(key) or sys.exit(f"no free port in {PORTS}"))


def program(name: str, conda: str, otherwise: str) -> str:
    """Find a server on PATH or in the cache, else install it from conda-forge."""
    prefix = CACHE / f"conda-{conda}"
    path = f"{os.environ['PATH']}{os.pathsep}{prefix / 'bin'}"
    if not shutil.which(name, path=path) and shutil.which("micromamba"):
        print(f"{name} is not on PATH: installing {conda} from conda-forge", file=sys.stderr)
        create = ["micromamba", "create", "-qy", "-p", str(prefix), "-c", "conda-forge", conda]
        subprocess.run(create, stdout=sys.stderr, check=False)
    found = shutil.which(name, path=path)
    return found or sys.exit(f"{name} is not on PATH and micromamba did not supply it: {otherwise}")


def spawn(name: str, *command: object, **popen: Any) -> None:
    STARTED.append(time.perf_counter())
    with open(DIR / f"{name}.log", "a") as log:
        popen |= {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        argv = [str(part) for part in command]
        PROCESSES[name] = psutil.Popen(argv, cwd=DIR, process_group=0, **popen)


def wait(ready: Callable[[], object]) -> None:
    """Poll until `ready()`. The workload's time cap bounds the wait."""
    while not ready():
        if dead := [name for name, process in PROCESSES.items() if process.poll() is not None]:
            raise RuntimeError(f"{dead} exited")
        time.sleep(0.02)


def worker_ready(**_: object) -> None:
    (DIR / f"{os.environ['PEERS_WORKER']}.ready").touch()


def tree(name: str) -> list[psutil.Process]:
    return [PROCESSES[name], *PROCESSES[name].children(recursive=True)]


def stop(name: str) -> None:
    """Kill a process and its descendants. Postgres must first free its shared memory."""
    with contextlib.suppress(psutil.Error):
        members = tree(name)
        if name == "postgres":
            members[0].send_signal(signal.SIGQUIT)
            psutil.wait_procs(members[:1], timeout=10)
        # Stopped first, as on a lost host, so that none can clean up after another.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for member in members:
                with contextlib.suppress(psutil.Error):
                    member.send_signal(number)
    PROCESSES.pop(name).wait()


def redis(number: int, fsync: str) -> str:
    """Start Redis, with the append-only file unless `fsync` is "off". Return its durability."""
    aof = [] if fsync == "off" else ["--appendonly", "yes", "--appendfsync", fsync]
    spawn(
        "redis", os.environ["PEERS_REDIS"], "--bind", HOST, "--port", number, *aof, env=for_server()
    )
    wait(lambda: listening(number))
    return "Redis snapshots only" if fsync == "off" else f"Redis appendfsync={fsync}"


def postgres(number: int, synchronous_commit: str) -> str:
    """Start Postgres (user and database "postgres") and return its durability."""
    os.environ["PATH"] += "".join(f":{x}" for x in Path("/usr/lib/postgresql").glob("*/bin"))
    initdb = program("initdb", "postgresql", "apt-get install postgresql; put initdb on PATH")
    bindir, data = Path(initdb).resolve().parent, DIR / "postgres"
    user = "nobody" if os.geteuid() == 0 else None  # Postgres refuses to run as root
    data.mkdir()
    if user:
        DIR.chmod(0o711)
        shutil.chown(data, user)
    create = [initdb, "-D", str(data), "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync"]
    subprocess.run(create, user=user, cwd=DIR, check=True, stdout=subprocess.DEVNULL)
    flags = ["-h", HOST, "-p", number, "-k", "", f"--synchronous_commit={synchronous_commit}"]
    spawn("postgres", bindir / "postgres", "-D", data, *flags, user=user, env=for_server())
    wait(lambda: "ready" in "".join(p.read_text() for p in data.glob("postmaster.pid")))
    return f"Postgres synchronous_commit={synchronous_commit}"
