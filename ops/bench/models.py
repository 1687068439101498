"""Time many concurrent model calls against a loopback server that takes two seconds for each.

python ops/bench/models.py [--calls 1000]
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

FLOWS = """
from duly import ask, each, flow
calls = flow("calls", each(ask("Go.", model="local/tiny", max_tokens=100)))
"""
POLICIES = """
providers.local.base_url = "http://127.0.0.1:{port}/v1"
prices."local/tiny" = {{ input = 1.0, output = 2.0 }}
"""
REPLY = {
    "id": "1",
    "object": "chat.completion",
    "created": 1,
    "model": "tiny",
    "choices": [
        {"index": 0, "message": {"role": "assistant", "content": "Done."}, "finish_reason": "stop"}
    ],
    "usage": {"prompt_tokens": 100, "completion_tokens": 50, "total_tokens": 150},
}


def provide(listener: socket.socket, seconds: float) -> None:
    body = json.dumps(REPLY).encode()
    head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"

    async def talk(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while request := (await reader.readuntil(b"\r\n\r\n")).lower():
                await reader.readexactly(int(request.split(b"content-length:")[1].split()[0]))
                await asyncio.sleep(seconds)
                writer.write(head % len(body) + body)
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async def serve() -> None:
        await (await asyncio.start_server(talk, sock=listener, backlog=4096)).serve_forever()

    asyncio.run(serve())


def cpu(worker: psutil.Process) -> float:
    return sum(sum(each.cpu_times()[:2]) for each in [worker, *worker.children(recursive=True)])


def measure(calls: int) -> None:
    from duly.jobs import scheduling
    from duly.operations.deployment import Deployment

    deployment = Deployment()
    deployment.ledger.connection.call("PING")
    command = [sys.executable, "-m", "celery", "-A", "duly.default_app", "worker", "-c", "1"]
    worker = psutil.Popen(command, stdout=subprocess.DEVNULL)
    try:
        for count in (5, calls):  # the first few wait for the libraries to load
            began, used = time.perf_counter(), cpu(worker)
            run = scheduling.start(deployment, "calls", list(range(count)))
            output = deployment.engine.app.AsyncResult(run).get(timeout=300)
            seconds, used = time.perf_counter() - began, cpu(worker) - used
            assert output == ["Done."] * count
        print(f"{calls} calls: {seconds:.2f} s, {used / calls * 1000:.2f} ms of worker CPU a call")
    finally:
        worker.terminate()
        worker.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=2)
    options = parser.parse_args()
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    multiprocessing.Process(target=provide, args=(listener, options.seconds), daemon=True).start()
    os.environ.pop("DULY_REDIS_URL", None)
    with tempfile.TemporaryDirectory() as folder:
        policies = POLICIES.format(port=listener.getsockname()[1])
        for name, text in {"flows/calls.py": FLOWS, "policies/local.toml": policies}.items():
            Path(folder, name).parent.mkdir()
            Path(folder, name).write_text(text)
        os.chdir(folder)
        measure(options.calls)


if __name__ == "__main__":
    main()
