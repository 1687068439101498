"""Looks everywhere for a text that should have been erased."""

from types import SimpleNamespace

from duly.history.store import DETAILS
from duly.operations import forgetting

PRIVATE = "private-matter"


def traces(ledger, root):
    """Return every key, table and file that has the private text."""
    connection, found = ledger.connection, []
    reads = {b"hash": ["HGETALL"], b"string": ["GET"], b"list": ["LRANGE", 0, -1]}
    reads |= {b"set": ["SMEMBERS"], b"zset": ["ZRANGE", 0, -1], b"stream": ["XRANGE", "-", "+"]}
    for key in connection.call("KEYS", "*"):
        verb, *more = reads[connection.call("TYPE", key)]
        is_leaving = key.startswith(b"duly:graph:") and 0 < connection.call("TTL", key) <= 60
        found += [key] * (PRIVATE in str(connection.call(verb, key, *more)) and not is_leaving)
    for table in ("runs", *DETAILS):
        found += [table] * (PRIVATE in str(ledger.store.database().query(f"SELECT * FROM {table}")))
    files = (x for x in root.rglob("*") if x.is_file() and "redis" not in x.parts)
    return found + [x for x in files if PRIVATE.encode() in x.read_bytes()]


def forget(kit, runs):
    here = SimpleNamespace(ledger=kit.ledger, workspace=kit.engine.workspace, has_loaded_code=False)
    return forgetting.forget(here, runs)
