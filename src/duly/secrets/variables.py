"""Which variables hold secrets.

A value in `.env` is a secret unless it is clearly an ordinary setting. The rest of the environment
holds much that the user never chose, so there a variable needs a name or a value like a secret's.
"""

import os
import re
from collections.abc import Iterator
from urllib.parse import unquote

NOT_SECRET = "DULY_NOT_SECRET"
"""Variables whose values may be shown, with commas."""

# It must not match across JSON strings or escaped newlines, nor `host:80?to=a@b`.
URL_PASSWORD = re.compile(r'(?<=://)([^/\s:@"\\?#]{0,200}):(?!\d+[?#])([^/\s@"\\]{1,500})@')
_TOKEN_SHAPE = re.compile(r"^(sk-|gh[pousr]_|github_pat_|xox[a-z]-|AKIA|eyJ)\S{12}|://hooks\.")
_ENDS_IN_SECRET = re.compile(
    r"(PASSWORD|PASSWD|PASSPHRASE|SECRET|TOKEN|CREDENTIAL)S?$(?<!_TOKENS)|(^|_)(API)?KEYS?$"
    r"|(^|_)(PASS|PASSCODE|PW|PIN|OTP|SALT|SIG)$|_PWD$",
    re.I,
)
_MENTIONS_SECRET = re.compile(
    r"TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIAL|AUTHORIZATION|WEBHOOK|^OTEL_.*HEADERS$"
    r"|(^|_)((API)?KEYS?|DSN|PASS|PASSPHRASE|AUTH)($|_)|_PWD$",
    re.I,
)
_OTHER_KEY = re.compile(r"(^|_)(SORT|PRIMARY|PARTITION|FOREIGN|CACHE|PUBLIC)_KEYS?$", re.I)
_SETTING_NAME = re.compile(
    r"^DULY_(APP|ARCHIVE|HISTORY_URL|ACCEPT_RISK|NOT_SECRET|REDIS_URL)$|(^|_)(TOPICS|URLS)$"
    r"|(^|_)((SITE|BASE|API|WEB|FEED|BLOG|DOCS)_URL|SENDER|FROM|STATUS|"
    r"HOST(NAME)?|DOMAIN|SITE|FEED|USER(NAME)?|OWNER|AUTHOR|NAME|TITLE|"
    r"REPO(SITORY)?|BRANCH|PROJECT|BUCKET|QUEUE|REGION|ZONE|CITY|COUNTRY|CURRENCY|LANG(UAGE)?|"
    r"LOCALE|ENV(IRONMENT)?|STAGE|MODE|LEVEL|FORMAT|VERSION|RELEASE|MODEL|MODULE|PROVIDER|"
    r"TAG|LABEL|PREFIX|SUBJECT|DIR|FOLDER|PATH|FILE|(CHAT|CHANNEL|PROJECT|USER)(_ID)?)S?$",
    re.I,
)
_BOOLEAN = re.compile(r"true|false|yes|no|on|off|none|null|[01]", re.I)
_AMOUNT_NAME = re.compile(
    r"(^|_)(MAX|MIN|LIMIT|COUNT|SIZE|BYTES|ROWS|SECONDS|MS|TIMEOUT)($|_)", re.I
)
_DOMAIN = r"([a-z]{2}|com|org|net|dev|app|edu|gov|info|cloud|local|internal|lan|svc)"
_HOST = rf"(localhost|([a-z0-9-]+\.)+{_DOMAIN}|\d{{1,3}}(\.\d{{1,3}}){{3}})(:\d{{1,5}})?"
_WORD = r"[A-Za-z][a-z]{0,14}"
_PLAIN = re.compile(
    "|".join(
        [
            r"-?\d{1,5}(\.\d{1,5}){0,2}\s?(ms|[smhdw%]|[KMG]i?B)?",
            _HOST,
            r"\d{4}-\d\d-\d\d([T ][\d:]{5,8}Z?)?|\d\d?:\d\d",
            r"\w+://[\w.-]+(:\d+)?(/(\d{1,2}|api|(api/)?v\d)?)?/?",
            r"[\w.+-]+@([\w-]+\.)+[a-z]{2,10}",
            r"UTC|(Africa|America|Asia|Atlantic|Australia|Europe|Pacific)/\w+|[a-z]{2}_[A-Z]{2}(\.UTF-8)?",
            r"(?i:debug|info|warn|warning|error|dev|development|staging|prod|production|local)",
            rf"(~|\.{{1,2}})?(/\.?{_WORD}([._-]{_WORD})*)+/?",
        ]
    )
)
_LONG_WORD = re.compile(r"[\w+=-]{8,}")
_SHORTEST_PART = 4


def _is_random(text: str) -> bool:
    """Whether some of a text reads as a key, and not as words with a version or a date."""
    for word in re.findall(r"[A-Za-z0-9]{6,}", text):
        changes = len(re.findall(r"\d[A-Za-z]|[A-Za-z]\d|[a-z][A-Z]", word))
        if changes > 2 or (changes and not word.isalpha() and len(word) > 9) or len(word) > 20:
            return True
    return False


def _is_file(value: str) -> bool:
    return bool(re.search(r"[/.]", value)) and os.path.exists(os.path.expanduser(value))


def _has_secret_shape(value: str) -> bool:
    in_query = re.search(r"[?&]\w*(key|token|secret|sig\w*|pass\w*|auth|code)=", value, re.I)
    return bool(in_query or URL_PASSWORD.search(value) or _TOKEN_SHAPE.search(value))


def _is_exempt(name: str, value: str) -> bool:
    listed = name in os.environ.get(NOT_SECRET, "").replace(",", " ").split()
    return listed or not value or bool(_BOOLEAN.fullmatch(value)) or _is_file(value)


def is_secret_in_dotenv(name: str, value: str) -> bool:
    if _is_exempt(name, value := value.strip()):
        return False
    if _has_secret_shape(value) or (_ENDS_IN_SECRET.search(name) and not _OTHER_KEY.search(name)):
        return True
    is_setting = _SETTING_NAME.search(name) or _OTHER_KEY.search(name)
    if _MENTIONS_SECRET.search(name) and not _OTHER_KEY.search(name):
        is_setting = None
    is_amount = _AMOUNT_NAME.search(name) and value.replace("_", "").isdecimal()
    if is_amount or (is_setting and not _is_random(value)):
        return False
    return not all(
        map(_PLAIN.fullmatch, [value] if " " not in value and "," not in value else _items(value))
    )


def is_secret_in_environment(name: str, value: str) -> bool:
    """A name such as AUTH may hold a setting, and to hide a plain word would spoil other text."""
    if _is_exempt(name, value := value.strip()) or _OTHER_KEY.search(name):
        return False
    if _ENDS_IN_SECRET.search(name) or _TOKEN_SHAPE.search(value):
        return "PASS" in name.upper() or not is_placeholder(value)
    is_setting = value.isalpha() and re.search(r"(^|_)AUTH($|_)", name, re.I)
    return bool(_MENTIONS_SECRET.search(name)) and len(value) >= 8 and not is_setting


def is_placeholder(value: str) -> bool:
    """Whether it is a word such as "dummy" or "ollama", given where a key is asked for but not used."""
    return value.isalpha() and len(value) < 8


def looks_secret(name: str, value: str) -> bool:
    """Whether a variable should stay out of files that are shared. A key file's path need not."""
    shaped = URL_PASSWORD.search(value) or _TOKEN_SHAPE.search(value)
    return bool(value and (_MENTIONS_SECRET.search(name) or shaped)) and not os.path.exists(value)


def _items(value: str) -> list[str]:
    return value.replace(",", " ").split() or [value]


def passwords_in(value: str) -> Iterator[str]:
    for found in URL_PASSWORD.finditer(value):
        if found[2] != found[1]:  # as in postgres:postgres, which would hide that word everywhere
            yield from (found[2], unquote(found[2]))
    yield from re.findall(r"(?i)(?:password|pwd)=['\"]?([^\s;&'\"]{4,})", value)


def parts_of(secret: str) -> Iterator[str]:
    """Yield the pieces that code may use alone: lines, a list's items, and keys inside the rest."""
    lines = re.split(r"[\r\n,;]+|\\n", secret)
    pieces = [line.strip(" \t\"'[]{}") for line in lines] if len(lines) > 1 else []
    runs = _LONG_WORD.findall(secret)
    pieces += [
        x for x in runs if (re.search(r"\d", x) and re.search("[A-Za-z]", x)) or _is_random(x)
    ]
    for piece in pieces:
        plain = _PLAIN.fullmatch(piece) or _BOOLEAN.fullmatch(piece) or piece.startswith("-----")
        if len(piece) >= _SHORTEST_PART and not plain:
            yield piece
