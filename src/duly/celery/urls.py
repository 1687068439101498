"""Converts one Redis address between the forms of redis-py, kombu, RedBeat and the result backend."""

import ssl
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import redis

from duly.errors import UsageError
from duly.ledger.address import TLS_OPTIONS, Address, parse, without_secrets


def settings(url: str) -> dict[str, object]:
    """Return the settings that make the ledger's server an app's broker and result backend."""
    address = parse(url)
    found: dict[str, object] = {"broker_url": _kombu_url(address, address.tls)}
    if not address.primary:
        return found | {"result_backend": found["broker_url"]}
    return found | {
        "result_backend": _kombu_url(address, {}),  # for Sentinel, Celery reads no TLS from a URL
        "redis_backend_use_ssl": address.tls or None,
        "result_backend_transport_options": _sentinel_options(address),
    }


def connect_redbeat(app: Any, url: str) -> dict[str, object]:
    """Give an app's RedBeat a client for the ledger at `url`, and return its settings."""
    pool = parse(url).pool(decode_responses=True, socket_timeout=5, socket_connect_timeout=5)
    app.redbeat_redis = redis.Redis(connection_pool=pool)  # where its `get_redis` looks first
    shown = without_secrets(url).split(",")[0]  # in beat's banner
    return {"redbeat_redis_url": shown, "redbeat_redis_options": {}}


def broker_options(url: str, conf: Any) -> dict[str, object]:
    """Return an app's transport options, over those that it needs to follow a failover."""
    address, own = parse(url), dict(conf.broker_transport_options)
    if address.socket or conf.broker_url != _kombu_url(address, address.tls):
        return own
    # Without timeouts, kombu would wait for ever on a server that has become unreachable.
    timeouts = {"socket_timeout": 10, "socket_connect_timeout": 10, "health_check_interval": 5}
    return timeouts | (_sentinel_options(address) if address.primary else {}) | own


def _sentinel_options(address: Address) -> dict[str, object]:
    return {"master_name": address.primary, "sentinel_kwargs": address.for_sentinels}


def _kombu_url(address: Address, tls: dict[str, Any]) -> str:
    login = _login(address.login.get("username"), address.login.get("password"))
    if address.socket:
        database = {"virtual_host": address.db} if address.db else {}
        return _join("redis+socket", login, quote(address.socket), database)
    scheme = "sentinel" if address.primary else "rediss" if address.tls else "redis"
    hosts = [
        f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in address.hosts
    ]
    return ";".join(_join(scheme, login + place, f"/{address.db}", tls) for place in hosts)


def _login(username: str | None, password: str | None) -> str:
    parts = [quote(part or "", safe="") for part in (username, password)]
    return ":".join(parts) + "@" if any(parts) else ""


def of_broker(conf: Any) -> str:
    """Return an app's Redis broker as a URL for the ledger."""
    broker, options = conf.broker_write_url or "amqp://", conf.broker_transport_options
    servers = [urlsplit(x) for x in (broker.split(";") if isinstance(broker, str) else broker)]
    parts, prefix = servers[0], options.get("global_keyprefix")
    if parts.scheme not in ("redis", "rediss", "redis+socket", "socket", "sentinel") or prefix:
        why = "shares its Redis under a key prefix" if prefix else f"is {parts.scheme}://"
        raise UsageError(
            f"Flows need a Redis for their ledger, and this app's broker {why}. "
            "Set DULY_REDIS_URL, for example to redis://localhost:6379/1."
        )
    query = dict(parse_qsl(parts.query))
    if "socket" in parts.scheme:
        return _join("unix", parts.netloc, parts.path, {"db": query.get("virtual_host", "0")})
    given = query | (conf.broker_use_ssl if isinstance(conf.broker_use_ssl, dict) else {})
    tls = {name: given[name] for name in TLS_OPTIONS if given.get(name) is not None}
    if isinstance(mode := tls.get("ssl_cert_reqs", "required"), int):
        mode = ssl.VerifyMode(mode).name
    if tls or parts.scheme == "rediss" or conf.broker_use_ssl:
        tls["ssl_cert_reqs"] = mode.lower().removeprefix("cert_")
        tls["ssl_check_hostname"] = str(tls.get("ssl_check_hostname", True)).lower()
    scheme = "rediss" if tls else "redis"
    if parts.scheme != "sentinel":
        return _join(scheme, parts.netloc, parts.path, tls)
    hosts = ",".join([parts.netloc, *(x.netloc.rpartition("@")[2] for x in servers[1:])])
    sentinel = options.get("sentinel_kwargs") or {}
    login = {f"sentinel_{x}": sentinel[x] for x in ("username", "password") if sentinel.get(x)}
    path = f"/{quote(options.get('master_name', ''))}{parts.path}"
    return _join(f"{scheme}+sentinel", hosts, path, tls | login)


def _join(scheme: str, netloc: str, path: str, query: dict[str, Any]) -> str:
    return f"{scheme}://{netloc}{path}" + (f"?{urlencode(query)}" if query else "")
