"""Takes a snapshot of a live server, and copies the ledger in a snapshot to another server."""

from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

import redis

from duly.errors import DulyError, Unavailable
from duly.ledger import keys, scans, spend_copy
from duly.ledger.connection import Connection, without_secrets
from duly.ledger.history import History
from duly.ledger.replies import Reply
from duly.ledger.scripts import Script

_PAGE, _BLOCK = 500, 2**20
# Never restored, since they may have been used or revoked after the backup.
_SIGN_INS = (keys.TICKET.encode(), keys.SESSION.encode())
_EFFECTS_AND_TOKENS = (keys.EFFECT.encode(), keys.TOKEN.encode())
# Never deleted. Spend is only overwritten, with higher totals, in case the restore is interrupted.
_KEPT = (*_EFFECTS_AND_TOKENS, keys.SPEND.encode(), keys.COSTS.encode())
_SEQUENCE_PER_SECOND = 100_000  # more than any server can issue


def take(connection: Connection, into: IO[bytes]) -> None:
    """Write the server's data as an RDB file, which it makes in a fork, as for a new replica.

    This is not left to `redis-cli --rdb`, which sends the password without checking the host name
    in a TLS certificate, and which the `server` extra and the Docker image lack.
    """
    connection.call("PING")  # starts the private server, and refuses a newer ledger
    where = without_secrets(connection.url)
    stream: Any = connection.pool.connection_class(
        **connection.pool.connection_kwargs | {"socket_timeout": 60}
    )
    try:
        stream.connect()  # this asks the Sentinels, which send_command alone would not
        stream.send_command("REPLCONF", "rdb-only", 1)
        stream.read_response()
        stream.send_command("SYNC")
        # The answer has no line ending, so redis-py's parsers would wait for ever.
        with stream._sock.makefile("rb") as data:
            while (header := data.readline()) == b"\n":  # it is still saving
                pass
            if not header.startswith(b"$"):
                raise redis.ResponseError(header[1:].decode().strip() or "it could not save")
            left = int(header[1:])
            while left and (block := data.read(min(left, _BLOCK))):
                left -= into.write(block)
        if left:
            raise redis.ConnectionError("it hung up")
    except redis.ResponseError as error:
        raise DulyError(
            f"Redis at {where} gives no snapshot: {error}. It needs room on its disk, and to allow "
            "REPLCONF and SYNC. For a hosted server, use its provider's backups."
        ) from None
    except (redis.RedisError, TimeoutError, ConnectionError) as error:
        raise Unavailable(f"Redis at {where} broke off its snapshot: {error}.") from None
    finally:
        stream.disconnect()


def database(connection: Connection) -> int:
    return int(connection.pool.connection_kwargs.get("db", 0))


def _beat_prefix(connection: Connection) -> str | None:
    prefix = connection.call("HGET", keys.META, "beat_prefix")
    return prefix.decode() if prefix else None


def prepare(connection: Connection, replaced: Connection, seconds_ago: float) -> None:
    """Update the loaded snapshot for what may have happened since it was taken."""
    # Skip ahead, or a lock could give out a fencing token that has been used since.
    connection.call(
        "HINCRBY", keys.META, "sequence", int((max(0, seconds_ago) + 60) * _SEQUENCE_PER_SECOND)
    )
    start = 0
    while ids := connection.call("ZRANGE", keys.OPEN, start, start + _PAGE - 1):
        runs = [run.decode() for run in ids]
        later = {x["id"]: x.get("spend", {}) for x in History(replaced).records(runs)}
        spend = {
            x["id"]: spend_copy.highest(x.get("spend", {}), later[x["id"]])
            for x in History(connection).records(runs)
            if later.get(x["id"])
        }
        connection.run(Script("restored", Reply), {"runs": runs, "spend": spend})
        start += len(ids)
    # The snapshot's scheduler and executors are gone. Their leases expire at the first sweep.
    if prefix := _beat_prefix(connection):
        connection.call("DEL", f"{prefix}:lock")
    for executor in connection.call("ZRANGE", keys.LEASES, 0, -1):
        connection.call("ZADD", keys.LEASES, 0, executor)
    connection.call("HDEL", keys.META, "heartbeat", "archive", "tended", "workspace", "scheduler")
    if replaced.workspace:
        connection.call("HSET", keys.META, "workspace", replaced.workspace)


def is_half_restored(connection: Connection) -> bool:
    return bool(connection.call("HEXISTS", keys.META, "restoring"))


def check_compatible(source: Connection, target: Connection) -> None:
    """A server refuses a newer server's DUMP. Find that out before anything is deleted."""
    try:
        target.call("RESTORE", keys.PROBE, 1, source.call("DUMP", keys.META), "REPLACE")
    except RuntimeError as error:
        raise DulyError(
            f"{str(error).rstrip('.')}. Nothing was changed. It must allow RESTORE, and be as new "
            "as the valkey-server or redis-server on this host's PATH, which reads the backup."
        ) from None


def replace(source: Connection, target: Connection) -> None:
    """Make the target's ledger the source's. Other keys of either are left alone.

    The target keeps its effects, OAuth tokens and spend, since a restore cannot undo those.
    """
    old_prefix = _beat_prefix(target)
    target.call("HSET", keys.META, "restoring", 1)  # other connections now refuse this ledger
    for names in _ledger_keys(target, old_prefix):
        if stale := [name for name in names if not name.startswith(_KEPT)]:
            target.call("UNLINK", *stale)
    for names in _ledger_keys(source, _beat_prefix(source)):
        effects = [name for name in names if name.startswith(_EFFECTS_AND_TOKENS)]
        there = target.pipeline([("EXISTS", name) for name in effects])
        newer = {name for name, exists in zip(effects, there, strict=True) if exists}
        _copy(source, target, [x for x in names if x not in newer and not x.startswith(_SIGN_INS)])
    _copy(source, target, [keys.META.encode()])  # last: it ends the restore


def _copy(source: Connection, target: Connection, names: list[bytes]) -> None:
    commands, size = [], 0
    for name, expires in zip(
        names, source.pipeline([("PEXPIRETIME", x) for x in names]), strict=True
    ):
        if data := source.call("DUMP", name):
            commands.append(("RESTORE", name, max(0, expires), data, "REPLACE", "ABSTTL"))
            size += len(data)
        if size > _BLOCK:
            target.pipeline(commands)
            commands, size = [], 0
    target.pipeline(commands)


def _ledger_keys(connection: Connection, beat_prefix: str | None) -> Iterator[list[bytes]]:
    found = scans.keys_starting(connection, *filter(None, ["duly:", beat_prefix]))
    names = (key for key in found if key != keys.META.encode())
    while page := list(islice(names, _PAGE)):
        yield page
