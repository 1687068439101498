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
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import hiredis
import redis
from pydantic_core import PydanticSerializationError, from_json, to_json
from redis.sentinel import MasterNotFoundError

from duly import identity
from duly.errors import Full, InvalidValue, Unavailable, UsageError
from duly.ledger import keys
from duly.ledger.address import NO_CLUSTER, parse, without_secrets
from duly.ledger.scripts import NEW_WORK, library

__all__ = ["Command", "Link", "without_secrets"]

logger = logging.getLogger("duly")

T = TypeVar("T")
Command = tuple[str | bytes | int | float, ...]
_pack: Callable[[Command], bytes] = hiredis.pack_command  # type: ignore[assignment]
_PASSING = (
    "OOM",
    "MISCONF",
    "READONLY",
    "BUSY",
    "LOADING",
    "MASTERDOWN",
    "NOREPLICAS",
    "UNBLOCKED",
)
_REFUSALS = (redis.ReadOnlyError, redis.OutOfMemoryError)
_FORCED = ("EVAL", "#!lua flags=allow-oom\nreturn redis.call('HSET', KEYS[1], unpack(ARGV))", 1)
_REPLICA_MS = 1000  # under the shortest timeout of any link
# Commands that change nothing that a failover could lose, and so wait for no replica.
_READS = re.compile(
    r"[HM]?GET|HMGET|HGETALL|[HSZ]?SCAN|[SZ]CARD|[HL]LEN|H?EXISTS|HKEYS|LRANGE|S(IS)?MEMBERS?"
    r"|Z(REV)?RANGE(BYSCORE)?|ZM?SCORE|ZCOUNT|INFO|CONFIG|TIME|PING"
)


class _NotLoaded(Exception):
    """The server does not have this version of the transitions yet."""


class Link:
    """Sends commands, and sends them again for up to `patience` seconds of an outage."""

    def __init__(
        self,
        url: str,
        *,
        pool: redis.ConnectionPool | None = None,
        prepare: Callable[[], None] | None = None,
        clock: Callable[[], float] | None = None,
        patience: float = 10,
        timeout: float = 10,
        workspace: str | None = None,
    ) -> None:
        self.url = url
        self.workspace = workspace  # its id: a ledger that has another is refused
        self.before_work: Callable[[], None] | None = None  # see `check_for_work`
        self.address = parse(url)
        self.pool = pool or self.address.pool()
        self.clock = clock  # stands in for the server's, in tests and simulations
        self.patience = patience
        self._prepare = prepare
        self._timeout = timeout
        self._local = threading.local()
        self._reached = False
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

    def twin(self, *, patience: float, timeout: float = 10) -> "Link":
        """Return a link to the same ledger that never starts the private server."""
        return Link(self.url, patience=patience, timeout=timeout, workspace=self.workspace)

    def call(self, *command: str | bytes | int | float) -> Any:
        return self.retrying(lambda: self.send([command]))[0]

    def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        return self.retrying(lambda: self.send(commands)) if commands else []

    def store(self, commands: Sequence[Command]) -> None:
        """Send HSETs that accepted work needs, even to a full server."""
        if commands:
            self.retrying(lambda: self._insisting(commands))

    def _insisting(self, commands: Sequence[Command]) -> list[Any]:
        try:
            return self.send(commands)
        except Full:
            return self.send([(*_FORCED, *x[1:]) if x[0] == "HSET" else x for x in commands])

    def run(self, name: str, request: dict[str, Any], before: Sequence[Command] = ()) -> Any:
        """Run a transition, after some commands that travel with it. Return its reply."""
        if name in NEW_WORK:
            self.check_for_work()
        return self.retrying(lambda: self.run_once(name, request, before))

    def run_once(self, name: str, request: dict[str, Any], before: Sequence[Command] = ()) -> Any:
        if self.clock:
            request["now"] = round(self.clock() * 1000)
        if self.address.db:
            request["db"] = self.address.db
        send = self.send
        if before and (stored := [x[1:3] for x in before if x[0] == "HSET"]):
            request["stored"], send = stored, send if name in NEW_WORK else self._insisting
        source, prefix = library()
        try:
            transition = ("FCALL", f"{prefix}_{name}", 0, to_json(request))
        except PydanticSerializationError as error:
            raise InvalidValue(f"The ledger cannot store that: {error}") from None
        try:
            reply = send([*before, transition])[-1]
        except _NotLoaded:
            reply = self.send([("FUNCTION", "LOAD", "REPLACE", source), transition])[1]
        return from_json(reply)

    def send(self, commands: Sequence[Command]) -> list[Any]:
        """Make one round trip, once."""
        try:
            packed = b"".join(map(_pack, commands))
        except UnicodeEncodeError as error:
            raise InvalidValue(f"{error.object[:80]!a} is not valid Unicode.") from None
        with self._connected("commands") as connection:
            connection.send_packed_command([packed], check_health=False)
            replies, refusal = [], None
            for _ in commands:
                try:
                    replies.append(connection.read_response())
                except redis.ResponseError as error:
                    refusal = refusal or error
            if refusal and str(refusal) != "Function not found":
                raise refusal
        if refusal:
            raise _NotLoaded
        return replies

    def _send_to_replicas(self, commands: Sequence[Command]) -> list[Any]:
        """Make one round trip, and take its writes for unanswered unless the replicas have them."""
        if all(_READS.fullmatch(str(command[0])) for command in commands):
            return Link.send(self, commands)
        # WAIT covers this connection's writes, and a request that is sent again may make none. A
        # message goes down the same stream, behind whatever the first request wrote.
        wanted = self.address.replicas
        wait: list[Command] = [("PUBLISH", keys.REPLICATED, ""), ("WAIT", wanted, _REPLICA_MS)]
        *replies, _, have = Link.send(self, [*commands, *wait])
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
        with self._connected("messages") as connection:

            def receive(timeout: float) -> bytes | None:
                while connection.can_read(timeout):
                    kind, source, message = connection.read_response()
                    if kind == b"message" and source.decode() == channel:
                        return bytes(message)
                return None

            # The last channel is left here, so that leaving it never delays a result.
            connection.send_packed_command(
                [_pack(("UNSUBSCRIBE",)) + _pack(("SUBSCRIBE", channel))]
            )
            while connection.read_response()[0] != b"subscribe":
                pass
            yield receive

    def retrying(self, request: Callable[[], T]) -> T:
        deadline, pause = None, 0.01
        while True:
            try:
                reply = request()
            except Unavailable as error:
                loading = isinstance(error.__cause__, redis.BusyLoadingError)
                if deadline is None or loading:
                    if deadline is None and math.isinf(self.patience):
                        logger.warning("%s Trying again until it answers.", error)
                    # Archiving may make room in a moment. Past that, a caller should hear of it.
                    brief = isinstance(error, Full) and not math.isinf(self.patience)
                    deadline = time.monotonic() + (1 if brief else self.patience)
                # A server that has never answered is more likely misnamed than restarting.
                tended = self._prepare or self.address.primary
                hopeful = self._reached or loading or tended or math.isinf(self.patience)
                if not hopeful or not self.patience or time.monotonic() > deadline:
                    raise
            else:
                if deadline is not None and math.isinf(self.patience):
                    logger.warning("Redis at %s answers again.", without_secrets(self.url))
                return reply
            time.sleep(pause)
            pause = min(2 * pause, 0.25)

    @contextmanager
    def _connected(self, purpose: str) -> Iterator[Any]:
        pid, connection = getattr(self._local, purpose, (None, None))
        try:
            if pid != os.getpid():
                connection = self._connect()
                setattr(self._local, purpose, (os.getpid(), connection))
            yield connection
        except BaseException as error:
            # Replies may still be on their way, and must not answer a later request.
            setattr(self._local, purpose, (None, None))
            if connection is not None and pid == os.getpid():
                connection.disconnect()
            if isinstance(error, redis.RedisError):
                raise self._explain(error) from error
            raise

    def _connect(self) -> Any:
        self.prepare()
        timeouts = {"socket_timeout": self._timeout, "socket_connect_timeout": self._timeout}
        connection = self.pool.connection_class(**self.pool.connection_kwargs | timeouts)
        connection.connect()
        if not self.is_local:
            self._check_kind(connection)
        connection.send_command("HMGET", keys.META, "format", "restoring", "workspace")
        stored, half_restored, owner = connection.read_response()
        if half_restored and not self.restoring:
            raise UsageError(
                f"A restore of the ledger at {without_secrets(self.url)} has not ended. If it was "
                "interrupted, run `duly restore` again."
            )
        if stored is None:
            connection.send_command("HSETNX", keys.META, "format", keys.FORMAT)
            connection.read_response()
        elif int(stored) > keys.FORMAT:
            raise UsageError(
                f"The ledger at {without_secrets(self.url)} has format {int(stored)}, and this "
                f"duly reads up to {keys.FORMAT}. Upgrade duly."
            )
        if self.workspace:
            self._check_owner(connection, owner)
        self._reached = True
        return connection

    def _check_owner(self, connection: Any, owner: bytes | None) -> None:
        if owner is None:
            # Jobs with no owner may be another workspace's, which ownership.py finds out.
            connection.send_command("EXISTS", keys.JOBS)
            if not connection.read_response():
                with suppress(redis.ResponseError):  # a full server
                    connection.send_command("HSETNX", keys.META, "workspace", self.workspace)
                    connection.read_response()
            connection.send_command("HGET", keys.META, "workspace")
            owner = connection.read_response()
        if owner and owner.decode() != self.workspace:
            raise UsageError(
                f"The ledger at {without_secrets(self.url)} belongs to another workspace. Give "
                "each a database of its own in DULY_REDIS_URL. If this is that workspace, put "
                f'id = "{owner.decode()}" in its {identity.FILE}.'
            )

    def _check_kind(self, connection: Any) -> None:
        where, about = without_secrets(self.url), {}
        with suppress(redis.ResponseError):  # a proxy may not know the command
            connection.send_command("HELLO", 2)
            fields = connection.read_response()
            about = dict(zip(fields[::2], fields[1::2], strict=True))
        if about.get(b"mode") == b"cluster":
            raise UsageError(f"Redis at {where} is in a cluster. {NO_CLUSTER}")
        if about.get(b"mode") == b"sentinel":
            raise UsageError(
                f"{where} is a Sentinel. Set DULY_REDIS_URL to redis+sentinel://HOST:PORT,.../NAME."
            )
        if about.get(b"role") == b"replica":  # it would answer reads, with yesterday's news
            raise Unavailable(f"Redis at {where} takes no writes: it is a replica.")

    def _explain(self, error: redis.RedisError) -> Exception:
        where, text = without_secrets(self.url), str(error).rstrip(".")
        # A process that has been let in holds results, so it waits for the server to be put right.
        wrong = Unavailable if self._reached else UsageError
        if "CERTIFICATE_VERIFY_FAILED" in text:
            why = re.findall(r"verify failed: ([^(]*)", text)[0].rstrip(". ")
            return wrong(
                f"The certificate of Redis at {where} is not trusted: {why}. Use a host name that "
                "it has, and name a private authority with ?ssl_ca_certs=FILE in DULY_REDIS_URL."
            )
        if isinstance(error, MasterNotFoundError):
            if "AuthenticationError" in text:
                return wrong(f"The Sentinels at {where} want the right ?sentinel_password=.")
            return Unavailable(
                f"No Sentinel at {where} knows a live primary named {self.address.primary!r}."
            )
        if isinstance(error, redis.AuthenticationError):
            return wrong(
                f"Redis at {where} refused the password, or got none. Check DULY_REDIS_URL."
            )
        if "not allowed in cluster mode" in text:
            return UsageError(f"Redis at {where} is in a cluster. {NO_CLUSTER}")
        if found := re.match(r"INVALID (.*?)( script:|$)", text):
            return InvalidValue(f"The ledger takes only finite numbers, and {found[1]}.")
        if isinstance(error, redis.OutOfMemoryError) or text.startswith("OOM"):
            return Full(
                self.shortage()
                or f"Redis at {where} is full, and takes no new work. Nothing is lost. Raise its "
                "`maxmemory`, or wait for the scheduler to archive the runs that have ended. A "
                "newly upgraded duly can do nothing there until it has room."
            )
        if isinstance(error, redis.ConnectionError | redis.TimeoutError):
            return Unavailable(self.shortage() or f"Redis at {where} does not answer: {text}.")
        if isinstance(error, _REFUSALS) or text.startswith(_PASSING):
            return Unavailable(f"Redis at {where} takes no writes: {text}.")
        return RuntimeError(f"Redis at {where} refused a request: {error}")
