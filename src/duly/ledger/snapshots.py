"""The whole ledger at one instant: taking it from a live server, and putting it into another."""

from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

import redis

from duly.errors import DulyError, Unavailable
from duly.ledger import keys, scans, spend_copy
from duly.ledger.history import History
from duly.ledger.link import Link, without_secrets

_CHUNK, _BLOCK = 100, 2**20
_REVOCABLE = (keys.TICKET.encode(), keys.SESSION.encode())  # they may have been, since
_EFFECTS_AND_TOKENS = (keys.EFFECT.encode(), keys.TOKEN.encode())
# Spend is overwritten with higher totals, and must be there still if the restore is interrupted.
_FACTS = (*_EFFECTS_AND_TOKENS, keys.SPEND.encode(), keys.COSTS.encode())
_TICKETS_A_SECOND = 100_000  # more than any server has given out


def take(link: Link, into: IO[bytes]) -> None:
    """Write the server's data as an RDB file, which it makes in a fork, as for a new replica."""
    link.call("PING")  # starts the private server, and refuses a newer ledger
    where = without_secrets(link.url)
    connection: Any = link.pool.connection_class(
        **link.pool.connection_kwargs | {"socket_timeout": 60}
    )
    try:
        connection.connect()  # which asks the Sentinels; a first command would not
        connection.send_command("REPLCONF", "rdb-only", 1)
        connection.read_response()
        connection.send_command("SYNC")
        # The answer has no line ending, so redis-py's parsers would wait for ever.
        with connection._sock.makefile("rb") as stream:
            while (header := stream.readline()) == b"\n":  # it is still saving
                pass
            if not header.startswith(b"$"):
                raise redis.ResponseError(header[1:].decode().strip() or "it could not save")
            left = int(header[1:])
            while left and (block := stream.read(min(left, _BLOCK))):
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
        connection.disconnect()


def database(link: Link) -> int:
    return int(link.pool.connection_kwargs.get("db", 0))


def beat_prefix(link: Link) -> str | None:
    prefix = link.call("HGET", keys.META, "beat_prefix")
    return prefix.decode() if prefix else None


def mark(link: Link, replaced: Link, seconds_ago: float) -> None:
    """Make a copy of the ledger fit to go on from, although its original has gone further."""
    # Or a lock's fencing token could be one that its resource has seen already.
    link.call("HINCRBY", keys.META, "ticket", int((max(0, seconds_ago) + 60) * _TICKETS_A_SECOND))
    start = 0
    while ids := link.call("ZRANGE", keys.OPEN, start, start + 5 * _CHUNK - 1):
        runs = [run.decode() for run in ids]
        later = {x["id"]: x.get("spend", {}) for x in History(replaced).records(runs)}
        spend = {
            x["id"]: spend_copy.highest(x.get("spend", {}), later[x["id"]])
            for x in History(link).records(runs)
            if later.get(x["id"])
        }
        link.run("restored", {"runs": runs, "spend": spend})
        start += len(ids)
    # None of these processes has a part in the new ledger. Their leases end at the first sweep.
    if prefix := beat_prefix(link):
        link.call("DEL", f"{prefix}:lock")
    for executor in link.call("ZRANGE", keys.LEASES, 0, -1):
        link.call("ZADD", keys.LEASES, 0, executor)
    link.call("HDEL", keys.META, "heartbeat", "archive", "tended", "workspace", "scheduler")
    if replaced.workspace:
        link.call("HSET", keys.META, "workspace", replaced.workspace)


def is_half_restored(link: Link) -> bool:
    return bool(link.call("HEXISTS", keys.META, "restoring"))


def check_fit(source: Link, target: Link) -> None:
    """A server takes no data from a newer one, and must say so before it has been emptied."""
    try:
        target.call("RESTORE", keys.PROBE, 1, source.call("DUMP", keys.META), "REPLACE")
    except RuntimeError as error:
        raise DulyError(
            f"{str(error).rstrip('.')}. Nothing was changed. It must allow RESTORE, and be as new "
            "as the valkey-server or redis-server on this host's PATH, which reads the backup."
        ) from None


def replace(source: Link, target: Link) -> None:
    """Make the target's ledger the source's. Other keys of either are left alone.

    What the target knows of the outside world stays, since no restore takes that back.
    """
    old = beat_prefix(target)
    target.call("HSET", keys.META, "restoring", 1)  # which every other link refuses
    for names in _ledger_keys(target, old):
        if stale := [name for name in names if not name.startswith(_FACTS)]:
            target.call("UNLINK", *stale)
    for names in _ledger_keys(source, beat_prefix(source)):
        facts = [name for name in names if name.startswith(_EFFECTS_AND_TOKENS)]
        there = target.pipeline([("EXISTS", name) for name in facts])
        newer = {name for name, exists in zip(facts, there, strict=True) if exists}
        _copy(source, target, [x for x in names if x not in newer and not x.startswith(_REVOCABLE)])
    _copy(source, target, [keys.META.encode()])  # last: it ends the restore


def _copy(source: Link, target: Link, names: list[bytes]) -> None:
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


def _ledger_keys(link: Link, beat: str | None) -> Iterator[list[bytes]]:
    found = scans.keys_starting(link, *filter(None, ["duly:", beat]))
    names = (key for key in found if key != keys.META.encode())
    while page := list(islice(names, 5 * _CHUNK)):
        yield page
