"""`duly move`: take a workspace's ledger and history to servers that other hosts can share."""

import os
from dataclasses import dataclass

from dotenv import dotenv_values, set_key

from duly.backups import restore, snapshots
from duly.config import identity
from duly.errors import UsageError
from duly.history import store
from duly.ledger import Ledger, keys, location
from duly.ledger.connection import without_secrets
from duly.operations.deployment import Deployment

_REDIS = "DULY_REDIS_URL"


@dataclass
class Moved:
    ledger: str
    history: str
    overridden: list[str]  # the settings that the environment has too, where they win over `.env`


def move(
    deployment: Deployment, redis_url: str | None, history_url: str | None, *, replace: bool = False
) -> Moved:
    """Copy, and switch over last. The old data stays, and an interrupted move can be run again."""
    root, source = deployment.workspace.root, deployment.ledger
    target, url = source, os.environ.get(location.SETTING)
    if redis_url and redis_url == source.connection.url:
        raise UsageError(
            f"This workspace uses that Redis already. To bring its private ledger there, put "
            f"{_REDIS}=private in front of this command."
        )
    restore.refuse_if_used(source)
    if redis_url:
        target = Ledger.at(redis_url, root, identity.id_of(root))
        target.connection.restoring = True
        target.connection.check_for_work()
        restore.check_target(target, replace)
        snapshots.check_compatible(source.connection, target.connection)
    if not source.location.is_postgres():
        source.location.url = ""  # the setting may name the new database already
    elif history_url and not url:
        source.location.url = history_url  # as after a move that was interrupted at its very end
    old = source.store.database()
    new = location.postgres(history_url) if history_url else old
    is_new = source.location.checked(new)["id"] != old.meta()["id"]
    if is_new:
        with new.writing(idle_seconds=3600):
            store.copy(old, new)
    if redis_url:
        snapshots.replace(source.connection, target.connection)
        snapshots.detach(target.connection, target.connection)
    if is_new:
        target.location.adopt(new, replaces=target.connection.call("HGET", keys.META, "history"))
    settings = {k: x for k, x in ((location.SETTING, history_url), (_REDIS, redis_url)) if x}
    env, written = root / ".env", dotenv_values(root / ".env")
    env.touch(mode=0o600)
    for name, value in settings.items():
        set_key(env, name, value)
    if redis_url:
        identity.note_shared(root)
    overridden = [
        k for k, x in settings.items() if os.environ.get(k) not in (None, x, written.get(k))
    ]
    return Moved(without_secrets(target.connection.url), new.place, overridden)
