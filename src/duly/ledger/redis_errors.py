"""Turns redis-py's errors into duly's, which say whether to try again and what to fix."""

import re
from collections.abc import Callable

import redis
from redis.sentinel import MasterNotFoundError

from duly import limits
from duly.errors import Full, InvalidValue, PluginError, Unavailable, UsageError
from duly.ledger.address import NO_CLUSTER, parse, without_secrets
from duly.ledger.handshake import NEEDS
from duly.ledger.scripts import library

_TRANSIENT = (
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


def explain(
    error: redis.RedisError,
    url: str,
    shortage: Callable[[], str | None],
    *,
    reached: bool,
    is_private: bool,
) -> Exception:
    """`shortage` knows if a full disk is to blame. `reached` is whether the server has ever answered."""
    where, text = without_secrets(url), str(error).rstrip(".")
    # A process that was connected before may hold results, so it waits for the server to be fixed.
    wrong = Unavailable if reached else UsageError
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
            f"No Sentinel at {where} knows a live primary named {parse(url).primary!r}."
        )
    if isinstance(error, redis.AuthenticationError):
        return wrong(f"Redis at {where} refused the password, or got none. Check DULY_REDIS_URL.")
    if "not allowed in cluster mode" in text:
        return UsageError(f"Redis at {where} is in a cluster. {NO_CLUSTER}")
    if re.match(r"(?i)unknown command .(fcall|function)", text):
        return UsageError(f"Redis at {where} has no functions, or has them turned off. {NEEDS}")
    if found := re.match(r"INVALID (.*?)( script:|$)", text):
        return InvalidValue(f"The ledger takes only finite numbers, and {found[1]}.")
    if isinstance(error, redis.OutOfMemoryError) or text.startswith("OOM"):
        limit = limits.SERVER_BYTES.setting if is_private else "its `maxmemory`"
        return Full(
            shortage()
            or f"Redis at {where} is full, and takes no new work. Nothing is lost. Raise "
            f"{limit}, or wait until the runs that have ended have left it."
        )
    if isinstance(error, redis.ConnectionError | redis.TimeoutError):
        return Unavailable(shortage() or f"Redis at {where} does not answer: {text}.")
    if isinstance(error, _REFUSALS) or text.startswith(_TRANSIENT):
        return Unavailable(f"Redis at {where} takes no writes: {text}.")
    if found := re.search(r"user_function:(\d+): (.*?)( script:|$)", text):
        package, place = library().locate(int(found[1]))
        if not package.startswith("duly."):
            return PluginError(
                f"The Lua of the plug-in {package!r} failed at {place}: {found[2]}. Fix, "
                "upgrade or uninstall it."
            )
        error.add_note(f"In {package}, at {place}.")
    return RuntimeError(f"Redis at {where} refused a request: {error}")
