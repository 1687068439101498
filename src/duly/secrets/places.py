"""Which settings in `policies/` hold secrets, judged by their keys and not by variables' names.

The features' keys are listed here, so that redacting a log line imports no plug-in and still works
when one fails to load.
"""

import os
import re
from collections.abc import Iterator, Mapping

_VARIABLE = re.compile(r"(?<!\$)\$\{(\w+)\}")
_SECRET = re.compile(
    r"channels\..+\.(secret|token)|hooks\..+\.secret|(providers|search)\..+\.api_key"
    r"|oauth\..+\.(client_secret|refresh_token)"
)
_SECRET_URL = re.compile(r"channels\.([^.]+|.+\.(url|webhook))|watchdog\.ping|mcp\..+\.url")
_FOR_SUBPROCESS = re.compile(r"mcp\..+\.(env|headers)\..+")
_PUBLIC = re.compile(
    r"channels\..+\.api|providers\..+\.base_url|search\..+\.url|oauth\..+\.(token_url|client_id)"
)

_HOST = r"([a-z0-9-]+(\.[a-z0-9-]+)+|localhost)(:\d+)?|[a-z0-9-]+:\d{1,5}"
_ORIGIN = re.compile(r"https?://[\w.-]+(:\d+)?/?")
# A host, a chat, a mail address or a repository.
_PLAIN = re.compile(
    rf"{_HOST}|{_ORIGIN.pattern}|[-+]?\d{{1,15}}|[@#][\w.:-]+|[\w.+-]+@[\w-]+(\.[\w-]+)+"
    r"|[a-z][a-z0-9-]*/[a-z][a-z0-9_.-]*"
)
_PLAIN_KEY = re.compile(r"[._-](HOST(NAME)?|REPO(SITORY)?|OWNER|REGION|CHAT_ID|USER(NAME)?)$", re.I)
_BEFORE_A_PASSWORD = re.compile(r"://[^/@]*:$|(token|secret|key|pass(word)?)=$", re.I)


def texts(value: object, place: str = "") -> Iterator[tuple[str, str]]:
    """Yield each text that is a secret or a URL, with its dotted key."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from texts(inner, f"{place}.{key}" if place else key)
    elif isinstance(value, list):
        for inner in value:
            yield from texts(inner, place)
    elif isinstance(value, str) and any(
        kind.fullmatch(place) for kind in (_SECRET, _SECRET_URL, _FOR_SUBPROCESS, _PUBLIC)
    ):
        yield place, value


def secrets_in(
    table: Mapping[str, object], variables: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """Yield each secret with a name for it. `table` is as it is written, with its ${NAME}s."""
    for place, text in texts(table):
        if _PUBLIC.fullmatch(place):
            continue
        for found in _VARIABLE.finditer(text):
            value = variables.get(found[1], "").strip()
            if _SECRET.fullmatch(place) or not _is_plain(place, text[: found.start()], value):
                yield value, found[1]
        whole = _VARIABLE.sub(lambda x: variables.get(x[1], x[0]), text).strip()
        if not place.startswith("mcp.") and "${" not in whole and not _ORIGIN.fullmatch(whole):
            yield whole, place


def _is_plain(place: str, before: str, value: str) -> bool:
    if _FOR_SUBPROCESS.fullmatch(place):
        return bool(_PLAIN_KEY.search(place) or _PLAIN.fullmatch(value) or os.path.exists(value))
    if _BEFORE_A_PASSWORD.search(before):
        return False
    return bool(_PLAIN.fullmatch(value))
