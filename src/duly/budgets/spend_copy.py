"""What has been spent, kept where a restore cannot turn it back, so that the caps go on holding.

A restore takes the highest of the backup's totals, those of the ledger that it replaces, and a copy
that workers keep on their own disks in case that ledger is lost.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from pydantic_core import from_json, to_json

from duly.ledger import keys, scans
from duly.ledger.connection import Connection

Account = dict[str, int]  # such as its `usd`, `tokens` and `calls`
Balances = Mapping[str, Mapping[str, Account]]  # by a period's key, and then by owner
_KEPT_MS = 400 * 86_400_000
_FILE_BYTES = 1024


def write(folder: Path, accounts: Balances) -> None:
    """Keep a small file for each owner, in one write of a fixed size, which needs no lock."""
    for owner in {owner for period in accounts.values() for owner in period}:
        own = {
            key: {owner: _settled(period[owner])}
            for key, period in accounts.items()
            if owner in period
        }
        with suppress(OSError):  # the ledger has it all the same
            folder.mkdir(exist_ok=True)
            name = folder / hashlib.sha256(owner.encode()).hexdigest()[:16]
            with open(os.open(name, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(to_json(own).ljust(_FILE_BYTES))


def carry(restored: Connection, replaced: Connection, folder: Path) -> None:
    """Raise the totals of a ledger that is being restored."""
    for key, fields in (*_in_ledger(replaced), *_on_disk(folder)):
        for field, later in fields.items():
            account = from_json(restored.call("HGET", key, field) or b"{}")
            restored.call("HSET", key, field, to_json(highest(account, later)))
        restored.call("PEXPIRE", key, _KEPT_MS, "NX")


def highest(account: Account, later: Account) -> Account:
    totals = {name: x for name, x in later.items() if not name.startswith(("held_", "told_"))}
    return account | {name: max(x, account.get(name, 0)) for name, x in totals.items()}


def _settled(account: Account) -> Account:
    """Leave out the worst cases of calls in flight, which another worker may yet correct."""
    units = ("usd", "unpriced")
    return {unit: account.get(unit, 0) - account.get(f"held_{unit}", 0) for unit in units}


def _in_ledger(connection: Connection) -> Iterator[tuple[str, Mapping[str, Account]]]:
    for key in scans.keys_starting(connection, keys.SPEND, keys.COSTS):
        yield (
            key.decode(),
            {k: from_json(x) for k, x in scans.fields(connection, key.decode()).items()},
        )


def _on_disk(folder: Path) -> Iterator[tuple[str, Mapping[str, Account]]]:
    for path in folder.glob("*"):
        with suppress(ValueError):  # a power cut may have emptied it
            yield from from_json(path.read_bytes()).items()
