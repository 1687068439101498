"""The one URL that says where the ledger's server is, and how to reach it."""

import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import redis

from duly import secrets
from duly.errors import UsageError, suggest

_PORTS = {"redis": 6379, "rediss": 6379, "redis+sentinel": 26379, "rediss+sentinel": 26379}
_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
TLS_OPTIONS = (*_FILES, "ssl_cert_reqs", "ssl_check_hostname")
_CHOICES = {
    "ssl_cert_reqs": ("required", "optional", "none"),
    "ssl_check_hostname": ("true", "false"),
}
_FOR_SENTINELS = ("sentinel_username", "sentinel_password")
_OPTIONS = ("db", "replicas", *TLS_OPTIONS, *_FOR_SENTINELS)
_FORMS = (
    "Write redis://HOST:PORT/DB, rediss:// for TLS, redis+sentinel://HOST:PORT,HOST:PORT/NAME/DB "
    "or unix:///PATH, and percent-encode any of @ / ? # & in a password."
)
_SENTINEL_SECONDS = 1  # then the next one is asked
NO_CLUSTER = (
    "duly cannot use Redis Cluster: one transition writes the keys of many runs at once. Use one "
    "server, with Sentinel for failover, and past its limits give each workspace its own."
)


@dataclass(frozen=True)
class Address:
    hosts: tuple[tuple[str, int], ...]  # the server, or the Sentinels; none for a socket
    socket: str | None
    primary: str | None  # its name among the Sentinels
    db: int
    replicas: int  # how many must have a write before it counts
    tls: dict[str, Any]
    login: dict[str, str] = field(repr=False)
    sentinel_login: dict[str, str] = field(repr=False)

    @property
    def for_sentinels(self) -> dict[str, Any]:
        """The options of a connection to one of the Sentinels."""
        timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _SENTINEL_SECONDS)
        return {"ssl": bool(self.tls), **self.tls, **self.sentinel_login, **timeouts}

    def pool(self, **options: Any) -> redis.ConnectionPool:
        """Return a pool whose new connections go to whichever server is the primary by then."""
        options |= {"db": self.db, "protocol": 2, **self.login, **self.tls}
        if self.primary:
            sentinels = redis.Sentinel(self.hosts, sentinel_kwargs=self.for_sentinels)
            pool: Any = redis.SentinelConnectionPool
            return pool(self.primary, sentinels, ssl=bool(self.tls), **options)  # type: ignore[no-any-return]
        if self.socket:
            kind: Any = redis.UnixDomainSocketConnection
            return redis.ConnectionPool(kind, path=self.socket, **options)
        kind, (host, port) = redis.SSLConnection if self.tls else redis.Connection, self.hosts[0]
        return redis.ConnectionPool(kind, host=host, port=port, **options)


@cache
def parse(url: str) -> Address:
    if "cluster" in url.partition("://")[0]:
        raise UsageError(NO_CLUSTER)
    try:
        address = _read(url)
    except ValueError:  # whose text may quote a part of the password
        raise _refusal(url, f"is not a Redis URL. {_FORMS}") from None
    for login in (address.login, address.sentinel_login):
        secrets.learn(login.get("password"), "DULY_REDIS_URL")
    return address


def without_secrets(url: str) -> str:
    scheme, mark, rest = url.partition("://") if "://" in url else ("", "", url)
    return scheme + mark + re.split(r"[?&]\w*password=", rest)[0].rpartition("@")[2].split("?")[0]


def _read(url: str) -> Address:
    scheme, _, rest = url.partition("://")
    parts = urlsplit(f"//{_named(rest)}")
    places = re.split(r"[/?]", rest, maxsplit=1)[0].rpartition("@")[2]
    path = [unquote(part) for part in parts.path.split("/") if part]
    watched, is_socket = scheme.endswith("+sentinel"), scheme == "unix"
    if parts.fragment or not (path if is_socket else scheme in _PORTS and len(path) < 2 + watched):
        raise ValueError
    if watched and not path:
        raise _refusal(url, f"lacks the name that the Sentinels know the server by. {_FORMS}")
    if "," in places and not watched:
        raise _refusal(url, f"names several servers, which only Sentinels can be. {NO_CLUSTER}")
    query = _options(url, dict(parse_qsl(parts.query, keep_blank_values=True)))
    tls: dict[str, object] = {"ssl_cert_reqs": "required"} if scheme.startswith("rediss") else {}
    tls |= {name: query[name] for name in TLS_OPTIONS if name in query}
    if tls:
        verified = tls["ssl_cert_reqs"] != "none"
        tls["ssl_check_hostname"] = verified and tls.get("ssl_check_hostname") != "false"
    hosts = [] if is_socket else [urlsplit(f"//{place}") for place in places.split(",")]
    login = {"username": parts.username, "password": parts.password}
    db = query.get("db") or ("" if is_socket else "".join(path[watched:])) or "0"
    if not db.isdecimal():
        raise ValueError
    return Address(
        hosts=tuple((host.hostname or "localhost", host.port or _PORTS[scheme]) for host in hosts),
        socket=unquote(parts.path) if is_socket else None,
        primary=path[0] if watched else None,
        db=int(db),
        replicas=int(query.get("replicas", 0)),
        tls=tls,
        login={name: unquote(value) for name, value in login.items() if value},
        sentinel_login={x.partition("_")[2]: query[x] for x in _FOR_SENTINELS if query.get(x)},
    )


def _named(rest: str) -> str:
    """Put one plain host in place of a list, which urlsplit would refuse for its brackets."""
    return re.sub(r"^([^/?]*@)?[^/?]*", r"\1host", rest, count=1)


def _options(url: str, query: dict[str, str]) -> dict[str, str]:
    scheme = url.partition("://")[0]
    for name, value in query.items():
        if "@" in name or ("@" in value and name not in (*_FILES, *_FOR_SENTINELS)):
            raise ValueError  # the rest of a password that has a question mark
        if name not in _OPTIONS:
            raise _refusal(url, f"has no option {name!r}.{suggest(name, _OPTIONS)}")
        if name in TLS_OPTIONS and not scheme.startswith("rediss"):
            raise _refusal(url, f"sets {name}, but would not use TLS. Begin it with rediss.")
        if name in _FOR_SENTINELS and not scheme.endswith("+sentinel"):
            raise _refusal(url, f"sets {name}, but names no Sentinels. {_FORMS}")
        if name in _FILES and not Path(value).is_file():
            raise _refusal(url, f"has {name}={value}, which is not a file on this host.")
        if name in _CHOICES and value not in _CHOICES[name]:
            raise _refusal(url, f"has {name}={value}.{suggest(value, _CHOICES[name])}")
        if name == "replicas" and not value.isdecimal():
            raise _refusal(url, f"has replicas={value}. Give a number, such as 1.")
    return query


def _refusal(url: str, problem: str) -> UsageError:
    return UsageError(f"DULY_REDIS_URL ({without_secrets(url)}) {problem}")
