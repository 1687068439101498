"""Takes a snapshot of a live ledger, and copies a ledger to another server."""

import gzip
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import hiredis

from duly.budgets import spend_copy
from duly.chunks import chunks
from duly.errors import DulyError
from duly.ledger import keys, scans
from duly.ledger.activity import Activity
from duly.ledger.connection import Command, Connection, pack, without_secrets
from duly.ledger.replies import Reply
from duly.ledger.scripts import Script

_PAGE, _BLOCK = 500, 2**20
# Never restored, since they may have been used or revoked after the backup.
_SIGN_INS = (keys.TICKET.encode(), keys.SESSION.encode())
_EFFECTS_AND_TOKENS = (keys.EFFECT.encode(), keys.TOKEN.encode())
# Never deleted. Spend is only overwritten, with higher totals, in case the restore is interrupted.
_KEPT = (*_EFFECTS_AND_TOKENS, keys.SPEND.encode(), keys.COSTS.encode())
_SEQUENCE_PER_SECOND = 100_000  # more than any server can issue

# Not in the ledger's library, whose replies are JSON. A key that has gone is given with no data.
_DUMP_LIVE_KEYS = f"""#!lua flags=no-writes
local found, cursor, beat = {{}}, '0', redis.call('HGET', '{keys.META}', 'beat_prefix')
local function dump(key)
  found[#found + 1] = {{ key, redis.call('PEXPIRETIME', key), redis.call('DUMP', key) }}
end
for _, index in ipairs({{ '{keys.RUNS}', '{keys.UNSAVED}' }}) do
  for _, id in ipairs(redis.call('ZRANGE', index, 0, -1)) do
    dump('{keys.RUN}' .. id)
    dump('{keys.LOG}' .. id)
  end
end
local paged = {{ run = true, log = true, id = true, effect = true }}
repeat
  local page = redis.call('SCAN', cursor, 'COUNT', 5000)
  for _, key in ipairs(page[2]) do
    local is_ours = string.sub(key, 1, 5) == 'duly:' or beat and string.sub(key, 1, #beat) == beat
    if is_ours and not paged[string.match(key, '^duly:(%a+):') or ''] then dump(key) end
  end
  cursor = page[1]
until cursor == '0'
return found"""


def take(connection: Connection, into: Path) -> None:
    """Write the ledger as it is at one instant, as commands that would restore it.

    The caller has history's write lock, so no run is saved or trimmed meanwhile. Each run that
    changes is therefore among the open or the unsaved ones, which one script reads with all that
    ties them together. The many runs that are at rest are read before it, in pages. Effects are
    read after it, since to know of more of them is safe.
    """
    patient = connection.clone(retry_for=0, timeout=600)

    def paged(*prefixes: str) -> Iterator[Command]:
        for names in _pages(scans.keys_starting(patient, *prefixes)):
            yield from _dumps(patient, names)

    try:
        with gzip.open(into, "wb", compresslevel=1) as file:
            file.writelines(map(pack, paged(keys.RUN, keys.LOG, keys.ID)))
            live = patient.call("EVAL", _DUMP_LIVE_KEYS, 0)
            file.writelines(pack(_restoring(*each)) for each in live)
            file.writelines(map(pack, paged(keys.EFFECT)))
    except RuntimeError as error:
        raise DulyError(
            f"{str(error).rstrip('.')}. A backup needs SCAN, DUMP and EVAL at "
            f"{without_secrets(connection.url)}."
        ) from None


def load(file: Path, into: Connection) -> None:
    """Fill an empty server from what `take` has written."""

    def commands() -> Iterator[Command]:
        reader = hiredis.Reader()
        with gzip.open(file) as data:
            while block := data.read(_BLOCK):
                reader.feed(block)
                while command := reader.gets():
                    if command[0] not in (b"RESTORE", b"UNLINK"):
                        raise ValueError(command[0])
                    yield tuple(command)

    _send(into, commands())


def _restoring(name: bytes, expires: int, data: bytes | None) -> Command:
    return (
        ("RESTORE", name, max(0, expires), data, "REPLACE", "ABSTTL") if data else ("UNLINK", name)
    )


def _dumps(source: Connection, names: list[bytes]) -> Iterator[Command]:
    """Read only so many keys at once, in case each holds a large value."""
    for page in chunks(names, 25):
        replies = source.pipeline([(verb, x) for x in page for verb in ("PEXPIRETIME", "DUMP")])
        yield from map(_restoring, page, replies[::2], replies[1::2])


def _send(target: Connection, commands: Iterable[Command]) -> None:
    batch, size = [], 0
    for command in commands:
        batch.append(command)
        if (size := size + sum(len(x) for x in command if isinstance(x, bytes))) > _BLOCK:
            target.pipeline(batch)
            batch, size = [], 0
    target.pipeline(batch)


def _pages(names: Iterator[bytes]) -> Iterator[list[bytes]]:
    while page := list(islice(names, _PAGE)):
        yield page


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
        later = {x["id"]: x.get("spend", {}) for x in Activity(replaced).in_redis(runs)}
        spend = {
            x["id"]: spend_copy.highest(x.get("spend", {}), later[x["id"]])
            for x in Activity(connection).in_redis(runs)
            if later.get(x["id"])
        }
        connection.run(Script("restored", Reply), {"runs": runs, "spend": spend})
        start += len(ids)
    detach(connection, replaced)


def detach(connection: Connection, replaced: Connection) -> None:
    """The ledger's scheduler and executors are gone. Their leases expire at the first sweep."""
    if prefix := _beat_prefix(connection):
        connection.call("DEL", f"{prefix}:lock")
    for executor in connection.call("ZRANGE", keys.LEASES, 0, -1):
        connection.call("ZADD", keys.LEASES, 0, executor)
    connection.call("HDEL", keys.META, "heartbeat", "workspace", "scheduler")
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
            "as the valkey-server or redis-server on this host's PATH."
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
        wanted = [x for x in names if not x.startswith(_SIGN_INS)]
        _send(target, _dumps(source, [x for x in wanted if x not in newer]))
    _send(target, _dumps(source, [keys.META.encode()]))  # last: it ends the restore


def _ledger_keys(connection: Connection, beat_prefix: str | None) -> Iterator[list[bytes]]:
    found = scans.keys_starting(connection, *filter(None, ["duly:", beat_prefix]))
    return _pages(key for key in found if key != keys.META.encode())
