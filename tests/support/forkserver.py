"""Starts Python programs by forking a process that has already imported duly's libraries.

Imports would be half of the suite's time. What is forked is a process like any other, and a child of
the test's own. A program that is sure to use duly comes from a second server, which has imported
duly's core too. The tutorial, the chaos run, the hosts and the plain install are tested with new
interpreters.
"""

import ctypes
import functools
import gc
import importlib
import io
import json
import os
import runpy
import socket
import subprocess
import sys
import threading
import time

import setproctitle

LIBRARIES = """
    asyncio click click_repl cronsim dotenv flower.command jinja2 psutil redis.asyncio redis.sentinel
    tomlkit tzlocal pydantic.main pydantic.fields pydantic.type_adapter pydantic.types
    billiard.pool kombu.transport.redis kombu.asynchronous kombu.pidbox celery.canvas celery.app.amqp
    celery.app.control celery.backends.redis celery.beat celery.worker.consumer
"""
CORE = """
    duly.cli duly.config.snapshot duly.celery.app duly.celery.backend duly.celery.flows
    duly.celery.worker duly.operations.inbox duly.operations.runs duly.operations.status
    duly.schedule.entries duly.jobs.overview duly.jobs.policy
"""
_DULY_PROGRAMS = ["-m", "duly"], ["-m", "celery", "-A", "workers"]
_SET_CHILD_SUBREAPER = 36
_lock, _servers = threading.Lock(), []


class Popen(subprocess.Popen):
    """Takes `[python, "-m", MODULE, ...]` or `[python, "-c", CODE, ...]`, with `cwd` and `env`."""

    def _execute_child(self, args, *more):
        cwd, env, ends, group = *more[4:6], more[9:15], more[-1]
        streams = [ends[0] if ends[0] >= 0 else 0, ends[3], ends[5]]
        request = json.dumps([args[1:], str(cwd), env, group == 0]).encode()
        uses_duly = any(args[1 : 1 + len(start)] == start for start in _DULY_PROGRAMS)
        with _lock:
            server, prctl = _server(LIBRARIES + CORE * uses_duly), ctypes.CDLL(None).prctl
            # The server forks twice, and this process adopts the orphan.
            prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            try:
                socket.send_fds(server, [request], streams)
                self.pid, self._child_created = int(server.recv(16)), True
            finally:
                prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)
        self._close_pipe_fds(*ends)


def popen_for(arguments, env):
    """Return the class that can start a program. Some settings act only as an interpreter starts."""
    can_fork = (
        sys.platform == "linux"
        and "PYTEST_CURRENT_TEST" in os.environ  # benchmarks must time a whole start
        and arguments[0] in ("-m", "-c")
        and "gevent" not in arguments
        and _startup_settings(env) == _startup_settings(_ENV)
        and len(repr(arguments)) < 50_000
    )
    return Popen if can_fork else subprocess.Popen


def _startup_settings(env):
    return {k: x for k, x in env.items() if k.startswith(("PYTHON", "LD_", "LC_", "LANG", "OTEL_"))}


_ENV = {k: x for k, x in os.environ.items() if not k.startswith(("DULY_", "CELERY_"))}
_ENV["PYTHONUNBUFFERED"] = "1"


@functools.cache
def _server(modules):
    """It ends when this process does, and so closes the socket."""
    ours, its = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with its:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        command = [sys.executable, "-P", __file__, *modules.split()]
        _servers.append(subprocess.Popen(command, env=_ENV, stdin=its, **quiet))
    assert ours.recv(16) == b"ready"
    return ours


def _serve():
    """Return a request, in the process that is to carry it out."""
    for name in sys.argv[1:]:
        importlib.import_module(name)
    setproctitle.getproctitle()  # it finds its room in the environment, which a child replaces
    gc.freeze()
    with socket.socket(fileno=os.dup(0)) as client:
        client.send(b"ready")
        while True:
            text, streams, *_ = socket.recv_fds(client, 2**18, 3)
            if not text:
                os._exit(0)
            read, write = os.pipe()
            if not (middle := os.fork()):
                request = json.loads(text)
                if pid := os.fork():
                    if request[-1]:
                        os.setpgid(pid, pid)
                    os.write(write, b"%d" % pid)
                    os._exit(0)
                for number, stream in enumerate(streams):
                    os.dup2(stream, number)
                for end in (read, write, *streams):
                    os.close(end)
                return request
            os.waitpid(middle, 0)
            client.send(os.read(read, 16))
            for end in (read, write, *streams):
                os.close(end)


def _run(arguments, cwd, env, _):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    time.tzset()
    sys.stdin = sys.__stdin__ = io.TextIOWrapper(io.BufferedReader(io.FileIO(0, closefd=False)))
    for number, name, errors in (1, "stdout", "strict"), (2, "stderr", "backslashreplace"):
        file = io.FileIO(number, "w", closefd=False)
        stream = io.TextIOWrapper(file, errors=errors, write_through=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    flag, program, *rest = arguments
    sys.argv, sys.orig_argv = [flag, *rest], [sys.executable, *arguments]
    sys.path.insert(0, cwd if flag == "-m" else "")
    sys.modules["__main__"] = main = type(sys)("__main__")
    if flag == "-m":
        runpy._run_module_as_main(program)
    else:
        exec(compile(program, "<string>", "exec"), vars(main))


if __name__ == "__main__":
    _run(*_serve())
