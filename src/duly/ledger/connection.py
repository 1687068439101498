"""The connection to the ledger's server.

It uses redis-py's connections directly, one for each thread: the client's pool and hooks cost more
for each command than a whole transition does. Every request is safe to send twice.
"""

import logging
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import hiredis
import redis
from pydantic_core import PydanticSerializationError, from_json, to_json

from duly.errors import Full, InvalidValue, Migrating, Unavailable, UsageError
from duly.ledger import handshake, keys
from duly.ledger.address import parse, without_secrets
from duly.ledger.redis_errors import explain
from duly.ledger.scripts import Reply, Script, library

__all__ = ["Command", "Connection", "without_secrets"]

logger = logging.getLogger("duly")

T = TypeVar("T")
Command = tuple[str | bytes | int | float, ...]
Request = dict[str, Any]
pack: Callable[[Command], bytes] = hiredis.pack_command  # type: ignore[assignment]
_FORCED = ("EVAL", "#!lua flags=allow-oom\nreturn redis.call('HSET', KEYS[1], unpack(ARGV))", 1)
_REPLICA_MS = 1000  # under the shortest timeout of any link
# Commands that write nothing, and so need not wait for a replica.
_READS = re.compile(
    r"[HM]?GET|HMGET|HGETALL|[HSZ]?SCAN|[SZ]CARD|[HL]LEN|H?EXISTS|HKEYS|LRANGE|S(IS)?MEMBERS?"
    r"|Z(REV)?RANGE(BYSCORE)?|ZM?SCORE|ZCOUNT|ZINTER|X(REV)?RANGE|XLEN|P?TTL|PEXPIRETIME|DUMP"
    r"|INFO|CONFIG|TIME|PING"
)


class _NotLoaded(Exception):
    """The server does not have this version of the transitions yet."""


class Connection:
    """Sends commands, and sends them again for up to `retry_for` seconds of an outage."""

    def __init__(
        self,
        url: str,
        *,
        pool: redis.ConnectionPool | None = None,
        prepare: Callable[[], None] | None = None,
        clock: Callable[[], float] | None = None,
        retry_for: float = 10,
        timeout: float = 10,
        workspace: str | None = None,
    ) -> None:
        self.url = url
        self.workspace = workspace  # its id: a ledger that has another is refused
        self.before_work: Callable[[], None] | None = None  # see `check_for_work`
        self.address = parse(url)
        self.pool = pool or self.address.pool()
        self.clock = clock  # stands in for the server's, in tests and simulations
        self.retry_for = retry_for
        self._prepare = prepare
        self._timeout = timeout
        self._local = threading.local()
        self._reached = False
        self.migrate: Callable[[Connection], None] | None = None  # for a ledger of an older format
        self.checks_format = True
        self.restoring = False  # whether it may use a ledger that is half restored
        self.shortage: Callable[[], str | None] = lambda: None  # knows if a full disk is to blame
        if self.address.replicas:
            self.send = self._send_to_replicas  # type: ignore[method-assign]

    @property
    def is_local(self) -> bool:
        """Whether no network lies between this process and the server."""
        return self.address.socket is not None

    def prepare(self) -> None:
        """Start the server, if it is the private one and is not running."""
        if self._prepare:
            self._prepare()

    def check_for_work(self) -> None:
        """Refuse a server that must not be given new work. It can still be read, and backed up."""
        if self.before_work:
            self.before_work()
            self.before_work = None

    def clone(self, *, retry_for: float, timeout: float = 10) -> "Connection":
        """Return a connection to the same ledger that never starts the private server."""
        clone = Connection(self.url, retry_for=retry_for, timeout=timeout, workspace=self.workspace)
        clone.migrate = self.migrate
        return clone

    def call(self, *command: str | bytes | int | float) -> Any:
        return self.retrying(lambda: self.send([command]))[0]

    def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        return self.retrying(lambda: self.send(commands)) if commands else []

    def store(self, commands: Sequence[Command]) -> None:
        """Send HSETs that accepted work needs, even to a full server."""
        if commands:
            self.retrying(lambda: self._send_even_if_full(commands))

    def _send_even_if_full(self, commands: Sequence[Command]) -> list[object]:
        try:
            return self.send(commands)
        except Full:
            return self.send([(*_FORCED, *x[1:]) if x[0] == "HSET" else x for x in commands])

    def run(self, script: Script[Reply], request: Request, before: Sequence[Command] = ()) -> Reply:
        """Run a script, after some commands that travel with it. Return its reply."""
        if script.name in library().new_work:
            self.check_for_work()
        return self.retrying(lambda: self.run_once(script, request, before))

    def run_once(
        self, script: Script[Reply], request: Request, before: Sequence[Command] = ()
    ) -> Reply:
        if self.clock:
            request["now"] = round(self.clock() * 1000)
        if self.address.db:
            request["db"] = self.address.db
        send, (prefix, source, _, new_work) = self.send, library()
        # The alert that tells of a full server must not be refused by it.
        refusable = script.name in new_work and not request.get("even_if_full")
        if before and (stored := [x[1:3] for x in before if x[0] == "HSET"]):
            request["stored"], send = stored, send if refusable else self._send_even_if_full
        try:
            arguments = (script.name, to_json(request))
        except PydanticSerializationError as error:
            raise InvalidValue(f"The ledger cannot store that: {error}") from None
        function = (
            script.name if refusable == (script.name in new_work) else f"{script.name}_forced"
        )
        call: Command = ("FCALL", f"{prefix}_{function}", 0, arguments[1])
        try:
            reply = send([*before, call])[-1]
        except _NotLoaded:
            try:
                self.send([("FUNCTION", "LOAD", "REPLACE", source)])
            except Full:  # as after an upgrade; a script is slower, but a full server takes it
                if refusable:
                    raise
                call = ("EVAL", library().as_script, 0, *arguments)
            reply = self.send([call])[0]
        decoded: Reply = from_json(reply)
        return decoded

    def send(self, commands: Sequence[Command]) -> list[Any]:
        """Make one round trip, with no retry."""
        try:
            packed = b"".join(map(pack, commands))
        except UnicodeEncodeError as error:
            raise InvalidValue(f"{error.object[:80]!a} is not valid Unicode.") from None
        with self._connected("commands") as stream:
            stream.send_packed_command([packed], check_health=False)
            replies, refusal = [], None
            for _ in commands:
                try:
                    replies.append(stream.read_response())
                except redis.ResponseError as error:
                    refusal = refusal or error
            if refusal and str(refusal) != "Function not found":
                raise refusal
        if refusal:
            raise _NotLoaded
        return replies

    def _send_to_replicas(self, commands: Sequence[Command]) -> list[object]:
        """Make one round trip, and treat it as failed unless the replicas have them."""
        if all(_READS.fullmatch(str(command[0])) for command in commands):
            return Connection.send(self, commands)
        # WAIT covers only this connection's writes, and a request that is sent again may make none.
        # So publish a message: it reaches a replica behind whatever the first request wrote.
        wanted = self.address.replicas
        wait: list[Command] = [("PUBLISH", keys.REPLICATED, ""), ("WAIT", wanted, _REPLICA_MS)]
        *replies, _, have = Connection.send(self, [*commands, *wait])
        if have < wanted:
            with self._connected("commands"):  # dropped, in case another server is the primary now
                raise Unavailable(
                    f"Redis at {without_secrets(self.url)} got a write to {have} of the {wanted} "
                    "replicas that DULY_REDIS_URL asks for. Bring one back, or lower `replicas`."
                )
        return replies

    @contextmanager
    def subscribed(self, channel: str) -> Iterator[Callable[[float], bytes | None]]:
        """Yield a function that waits so many seconds for a message on `channel`."""
        with self._connected("messages") as stream:

            def receive(timeout: float) -> bytes | None:
                while stream.can_read(timeout):
                    kind, source, message = stream.read_response()
                    if kind == b"message" and source.decode() == channel:
                        return bytes(message)
                return None

            # Unsubscribe from the previous channel now, so that doing so never delays a result.
            stream.send_packed_command([pack(("UNSUBSCRIBE",)) + pack(("SUBSCRIBE", channel))])
            while stream.read_response()[0] != b"subscribe":
                pass
            yield receive

    @contextmanager
    def separate(self) -> Iterator[Any]:
        """Yield a redis-py connection that nothing else uses, and close it afterwards."""
        stream = self._connect()
        try:
            yield stream
        finally:
            stream.disconnect()

    def retrying(self, request: Callable[[], T]) -> T:
        deadline, pause = None, 0.01
        while True:
            try:
                reply = request()
            except Unavailable as error:
                # These two end by themselves, in a time that grows with the ledger.
                starting = isinstance(error, Migrating) or isinstance(
                    error.__cause__, redis.BusyLoadingError
                )
                if deadline is None or starting:
                    if deadline is None and math.isinf(self.retry_for):
                        logger.warning("%s Trying again until it answers.", error)
                    # Archiving may make room in a moment. Past that, a caller should hear of it.
                    brief = isinstance(error, Full) and not math.isinf(self.retry_for)
                    deadline = time.monotonic() + (1 if brief else self.retry_for)
                # A server that has never answered is more likely misnamed than restarting.
                is_supervised = self._prepare or self.address.primary
                may_return = (
                    self._reached or starting or is_supervised or math.isinf(self.retry_for)
                )
                if not may_return or not self.retry_for or time.monotonic() > deadline:
                    raise
            else:
                if deadline is not None and math.isinf(self.retry_for):
                    logger.warning("Redis at %s answers again.", without_secrets(self.url))
                return reply
            time.sleep(pause)
            pause = min(2 * pause, 0.25)

    @contextmanager
    def _connected(self, purpose: str) -> Iterator[Any]:
        pid, stream = getattr(self._local, purpose, (None, None))
        try:
            if pid != os.getpid():
                stream = self._connect()
                setattr(self._local, purpose, (os.getpid(), stream))
            yield stream
        except BaseException as error:
            # Replies may still be on their way, and must not answer a later request.
            setattr(self._local, purpose, (None, None))
            if stream is not None and pid == os.getpid():
                stream.disconnect()
            if isinstance(error, redis.RedisError):
                raise explain(
                    error,
                    self.url,
                    self.shortage,
                    reached=self._reached,
                    is_private=bool(self._prepare),
                ) from error
            raise

    def _connect(self) -> Any:
        self.prepare()
        timeouts = {"socket_timeout": self._timeout, "socket_connect_timeout": self._timeout}
        stream = self.pool.connection_class(**self.pool.connection_kwargs | timeouts)
        stream.connect()
        handshake.check_kind(stream, self.url)
        stream.send_command("HMGET", keys.META, "format", "migrating", "restoring", "workspace")
        stored, migrating, half_restored, owner = stream.read_response()
        if half_restored and not self.restoring:
            raise UsageError(
                f"A restore of the ledger at {without_secrets(self.url)} has not ended. If it was "
                "interrupted, run `duly restore` again."
            )
        if stored is None:
            stream.send_command("HSETNX", keys.META, "format", keys.FORMAT)
            stream.read_response()
        elif int(stored) > keys.FORMAT:
            raise UsageError(
                f"The ledger at {without_secrets(self.url)} has format {int(stored)}, and this "
                f"duly reads up to {keys.FORMAT}. Upgrade duly."
            )
        if self.workspace:
            handshake.check_owner(stream, self.url, self.workspace, owner)
        self._reached = True
        if self.checks_format and stored and (migrating or int(stored) < keys.FORMAT):
            if not self.migrate:
                raise Unavailable(f"The ledger at {without_secrets(self.url)} is not migrated yet.")
            self.migrate(self)
        return stream
