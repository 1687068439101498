"""One Redis, in the spellings that redis-py, kombu and Celery's result backend each want."""

import ssl
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from duly.errors import UsageError


def for_celery(url: str) -> str:
    """Return the ledger's URL as a broker or result URL."""
    parts = urlsplit(url)
    query = dict(parse_qsl(parts.query))
    scheme = "redis+socket" if parts.scheme == "unix" else parts.scheme
    if scheme == "redis+socket" and "db" in query:
        query["virtual_host"] = query.pop("db")
    if scheme == "rediss":
        query.setdefault("ssl_cert_reqs", "required")  # kombu would trust any certificate
    return _join(scheme, parts.netloc, parts.path, query)


def of_broker(conf: Any) -> str:
    """Return an app's Redis broker as a URL for the ledger."""
    broker = conf.broker_write_url or "amqp://"
    parts = urlsplit(broker if isinstance(broker, str) else broker[0])
    prefix = conf.broker_transport_options.get("global_keyprefix")
    if parts.scheme not in ("redis", "rediss", "redis+socket", "socket") or prefix:
        why = "shares its Redis under a key prefix" if prefix else f"is {parts.scheme}://"
        raise UsageError(
            f"Flows need a Redis for their ledger, and this app's broker {why}. "
            "Set DULY_REDIS_URL, for example to redis://localhost:6379/1."
        )
    query = dict(parse_qsl(parts.query))
    if "socket" in parts.scheme:
        return _join("unix", parts.netloc, parts.path, {"db": query.get("virtual_host", "0")})
    tls: dict[str, Any] = {k: v for k, v in query.items() if k.startswith("ssl_")}
    tls |= conf.broker_use_ssl if isinstance(conf.broker_use_ssl, dict) else {}
    if isinstance(mode := tls.get("ssl_cert_reqs", "required"), int):
        mode = ssl.VerifyMode(mode).name
    if parts.scheme == "redis" and not conf.broker_use_ssl:
        return _join("redis", parts.netloc, parts.path, {})
    tls = {k: v for k, v in tls.items() if v} | {
        "ssl_cert_reqs": mode.lower().removeprefix("cert_")
    }
    return _join("rediss", parts.netloc, parts.path, tls)


def _join(scheme: str, netloc: str, path: str, query: dict[str, Any]) -> str:
    return f"{scheme}://{netloc}{path}" + (f"?{urlencode(query)}" if query else "")
