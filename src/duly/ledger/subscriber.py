"""One thread and one connection that listen to channels for any number of waiting callers.

A message says only that it is time to read the ledger. Messages are lost while a connection is
down, so a caller is also woken each time that its subscription has begun, or begun again.
"""

import asyncio
import os
import selectors
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

from duly.ledger.connection import Connection, pack

Wake = Callable[[], object]
_PING_SECONDS = 5  # a connection that has died silently is replaced after twice this
_RECONNECT_SECONDS = 0.1
_LONGEST_WAIT = 30  # a run can also change with no message, as when a backup is restored


class Subscriber:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._by_process: dict[int, _Listener] = {}  # a fork has none of the threads

    @contextmanager
    def listen(self, *channels: str) -> Iterator[Callable[[float], object]]:
        """Yield a function that waits until it is time to read, for so many seconds at most."""
        woken = threading.Event()

        def wait(seconds: float) -> None:
            subscribe()
            woken.wait(min(seconds, _LONGEST_WAIT))
            woken.clear()

        with self._subscription(channels, woken.set) as subscribe:
            yield wait

    @contextmanager
    def alisten(self, *channels: str) -> Iterator[Callable[[float], Awaitable[None]]]:
        """Likewise, for a coroutine."""
        woken, loop = asyncio.Event(), asyncio.get_running_loop()

        def wake() -> None:
            with suppress(RuntimeError):  # its loop has been closed
                loop.call_soon_threadsafe(woken.set)

        async def wait(seconds: float) -> None:
            subscribe()
            timer = loop.call_later(min(seconds, _LONGEST_WAIT), woken.set)
            try:
                await woken.wait()
            finally:
                timer.cancel()
            woken.clear()

        with self._subscription(channels, wake) as subscribe:
            yield wait

    @contextmanager
    def _subscription(self, channels: tuple[str, ...], wake: Wake) -> Iterator[Callable[[], None]]:
        """It begins only when the function is first called, since many callers never wait."""
        with ExitStack() as stack:
            yield cache(lambda: stack.enter_context(self._listener().subscribed(channels, wake)))

    def _listener(self) -> "_Listener":
        return self._by_process.get(pid := os.getpid()) or self._by_process.setdefault(
            pid, _Listener(self._connection)
        )


class _Listener:
    """Only its thread touches the connection, since a TLS socket cannot be shared."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        # Reentrant, because the collector may close an abandoned stream while its thread has this.
        self._lock = threading.RLock()
        self._callers: dict[str, frozenset[Wake]] = {}  # by channel
        self._changed: set[str] = set()  # the channels that have gained or lost a caller
        self._interrupt: socket.socket | None = None  # set for as long as the thread runs

    @contextmanager
    def subscribed(self, channels: tuple[str, ...], wake: Wake) -> Iterator[None]:
        try:
            self._change(channels, lambda callers: callers | {wake})
            yield
        finally:
            self._change(channels, lambda callers: callers - {wake})

    def _change(
        self, channels: tuple[str, ...], change: Callable[[frozenset[Wake]], frozenset[Wake]]
    ) -> None:
        with self._lock:
            for channel in channels:
                before = self._callers.get(channel, frozenset())
                if after := change(before):
                    self._callers[channel] = after
                elif before:
                    del self._callers[channel]
                if len(after) > len(before) or not after:
                    self._changed.add(channel)
            if self._interrupt:
                with suppress(BlockingIOError):  # it has many to read already
                    self._interrupt.send(b".")
            elif self._callers:
                ours, its = socket.socketpair()
                ours.setblocking(False)
                threading.Thread(target=self._run, args=[its], name="duly", daemon=True).start()
                self._interrupt = ours

    def _run(self, interrupts: socket.socket) -> None:
        while True:
            try:
                with self._connection.separate() as stream:
                    self._listen(stream, interrupts)
            except Exception:  # a caller that reads the ledger gets the same error, explained
                time.sleep(_RECONNECT_SECONDS)
            with self._lock:
                if not self._callers and self._interrupt:
                    self._interrupt.close()
                    self._interrupt = None
                    return interrupts.close()

    def _listen(self, stream: Any, interrupts: socket.socket) -> None:
        """Return when the server is silent, or nobody has been waiting for a while."""
        with self._lock:
            self._changed = set(self._callers)
        with selectors.DefaultSelector() as selector:
            selector.register(stream._sock, selectors.EVENT_READ)
            selector.register(interrupts, selectors.EVENT_READ)
            ping_at, has_answered = time.monotonic() + _PING_SECONDS, True
            while True:
                self._send_changes(stream)
                for _ in range(1000):  # and then see to new callers, however many messages come
                    if not stream.can_read(0):
                        break
                    reply, has_answered = stream.read_response(), True
                    if reply[0] in (b"message", b"subscribe"):
                        for wake in self._callers.get(reply[1].decode(), ()):
                            wake()
                else:
                    continue
                if time.monotonic() >= ping_at:
                    if not (has_answered and self._callers):
                        return
                    stream.send_packed_command([pack(("PING",))], check_health=False)
                    ping_at, has_answered = time.monotonic() + _PING_SECONDS, False
                for ready, _ in selector.select(ping_at - time.monotonic()):
                    if ready.fileobj is interrupts:
                        interrupts.recv(4096)

    def _send_changes(self, stream: Any) -> None:
        with self._lock:
            changed, self._changed = self._changed, set()
        # The server confirms a SUBSCRIBE even if it has that channel, which wakes the new caller.
        commands = [("SUBSCRIBE" if x in self._callers else "UNSUBSCRIBE", x) for x in changed]
        if commands:
            stream.send_packed_command([b"".join(map(pack, commands))], check_health=False)
