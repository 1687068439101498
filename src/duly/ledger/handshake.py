"""What a new connection asks of its server, before it is trusted with a request."""

import re
from contextlib import suppress
from typing import Any

import redis

from duly.config import identity
from duly.errors import Unavailable, UsageError
from duly.ledger import keys
from duly.ledger.address import NO_CLUSTER, without_secrets
from duly.server.private import MIN_VERSION

NEEDS = (
    f"duly needs Redis {MIN_VERSION} or later, or Valkey. Upgrade it, or name another in "
    "DULY_REDIS_URL."
)


def check_owner(stream: Any, url: str, workspace: str, owner: bytes | None) -> None:
    if owner is None:
        # Jobs with no owner may be another workspace's, which ownership.py finds out.
        stream.send_command("EXISTS", keys.JOBS)
        if not stream.read_response():
            with suppress(redis.ResponseError):  # a full server
                stream.send_command("HSETNX", keys.META, "workspace", workspace)
                stream.read_response()
        stream.send_command("HGET", keys.META, "workspace")
        owner = stream.read_response()
    if owner and owner.decode() != workspace:
        raise UsageError(
            f"The ledger at {without_secrets(url)} belongs to another workspace. Give "
            "each a database of its own in DULY_REDIS_URL. If this is that workspace, put "
            f'id = "{owner.decode()}" in its {identity.FILE}.'
        )


def check_kind(stream: Any, url: str) -> None:
    where, about = without_secrets(url), {}
    with suppress(redis.ResponseError):  # a proxy may not know the command
        stream.send_command("HELLO", 2)
        fields = stream.read_response()
        about = dict(zip(fields[::2], fields[1::2], strict=True))
    # Before Redis 6 there is no HELLO, and a stand-in such as fakeredis gives its own version.
    if not (version := about.get(b"version")) or _is_too_old(version.decode()):
        _check_version(stream, url)
    if about.get(b"mode") == b"cluster":
        raise UsageError(f"Redis at {where} is in a cluster. {NO_CLUSTER}")
    if about.get(b"mode") == b"sentinel":
        raise UsageError(
            f"{where} is a Sentinel. Set DULY_REDIS_URL to redis+sentinel://HOST:PORT,.../NAME."
        )
    if about.get(b"role") == b"replica":  # it would answer reads, perhaps with old data
        raise Unavailable(f"Redis at {where} takes no writes: it is a replica.")


def _check_version(stream: Any, url: str) -> None:
    with suppress(redis.ResponseError):
        stream.send_command("INFO", "server")
        found = re.search(r"redis_version:(\S+)", stream.read_response().decode())
        if found and _is_too_old(found[1]):
            where = without_secrets(url)
            raise UsageError(f"Redis at {where} is version {found[1]}, which is too old. {NEEDS}")


def _is_too_old(version: str) -> bool:
    major = version.partition(".")[0]
    return major.isdecimal() and int(major) < MIN_VERSION
