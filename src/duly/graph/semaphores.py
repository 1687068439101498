"""Flow control. A lock, a concurrency limit and a rate limit are each a named semaphore."""

import hashlib
import math
import re
from collections.abc import Mapping
from string import Formatter
from typing import Annotated, Any, Literal, NotRequired, Self, TypedDict

from pydantic import AfterValidator, Field, field_validator, model_validator

from duly.config.base import ConfigModel
from duly.config.durations import CENTURY, seconds
from duly.errors import InvalidValue, suggest

_SHORTEST_WINDOW_MS = 50  # in a shorter one, the timers' own delay would lower the rate


class Semaphore(TypedDict):
    kind: Literal["lock", "concurrency", "rate", "overlap", "order"]
    name: str  # KIND:SUBJECT or KIND:SUBJECT|KEY; a template until `fill` has seen the input
    limit: int  # how many permits it has
    rank: int  # semaphores are acquired in this order
    per: NotRequired[int]  # a rate's window, in milliseconds
    owner: NotRequired[str]  # the step or flow whose code sets the limit, and may change it
    overlap: NotRequired[str]  # what a run does if no permit is free: "skip", "replace", or wait


def _template(text: str) -> str:
    for _, field, _, _ in Formatter().parse(text):
        if field is not None and not re.fullmatch(r"\w+(\.\w+)*", field):
            raise ValueError('put names in braces, such as "user:{user_id}" or "{order.id}"')
    return text


def parse_rate(value: str | float) -> tuple[int, float]:
    """Read Celery's "10/m", or "100/15m", as a count and a window in seconds."""
    amount, _, unit = str(value).replace(" ", "").partition("/")
    try:
        count, window = float(amount), seconds(unit if unit[:1].isdigit() else f"1{unit or 's'}")
    except ValueError:
        count = window = 0
    if not (0 < count < 1e9 and 0 < window <= CENTURY * count):
        raise ValueError('write a rate such as "10/s", "100/m" or "300/15m"')
    whole = max(1, int(count))
    return whole, window * whole / count


def _queue(name: str) -> str:
    if "|" in name or name.startswith("@"):  # these divide the parts of a ready queue's key
        raise ValueError("a queue's name cannot have a | or start with @")
    return name


def _checked_rate(value: str | float) -> str | float:
    parse_rate(value)
    return value


Name = Annotated[str, Field(min_length=1, max_length=200)]
Count = Annotated[int, Field(gt=0, le=10**9)]
Template = Annotated[Name, AfterValidator(_template)]


class StartPolicy(ConfigModel):
    """The options that decide when a step, or a whole run, may start."""

    queue: Annotated[Name, AfterValidator(_queue)] | None = None
    priority: Annotated[int, Field(ge=0, le=9)] | None = None
    lock: Template | None = None
    concurrency: Count | None = None
    rate_limit: Annotated[str | float, AfterValidator(_checked_rate)] | None = None
    key: Template | None = None

    @model_validator(mode="after")
    def _key_has_a_use(self) -> Self:
        if self.key and not (self.concurrency or self.rate_limit):
            raise ValueError("`key` divides a `concurrency` or a `rate_limit`, so give one of them")
        return self

    def semaphores(self, owner: str) -> list[Semaphore]:
        subject = literal(owner) + (f"|{self.key}" if self.key else "")
        found = []
        if self.lock:
            found.append(Semaphore(kind="lock", name=f"lock:{self.lock}", limit=1, rank=1))
        if limit := self.concurrency:
            name = f"concurrency:{subject}"
            found.append(Semaphore(kind="concurrency", name=name, limit=limit, rank=2, owner=owner))
        if self.rate_limit:
            limit, window = parse_rate(self.rate_limit)
            name, per = f"rate:{subject}", round(window * 1000)
            found.append(
                Semaphore(kind="rate", name=name, limit=limit, rank=3, per=per, owner=owner)
            )
        # Keyed ones come first, so that a step whose key is busy holds no permit that all keys share.
        return [x | {"rank": x["rank"] + 3 * (not is_keyed(x))} for x in found]


class RunPolicy(StartPolicy):
    """The options that decide when a whole run may start."""

    fair: Template | None = None

    def tenant(self, arguments: Mapping[str, object]) -> str | None:
        """Return a digest of a run's `fair` key, which may be long or private."""
        return self.fair and hashlib.sha256(fill(self.fair, arguments).encode()).hexdigest()[:16]

    @field_validator("fair")
    @classmethod
    def _names_an_argument(cls, template: str | None) -> str | None:
        if template and not fields_of(template):
            raise ValueError(f'put the name of an argument in braces, as in "{{{template}}}"')
        return template


def spaced(rate: Semaphore) -> Semaphore:
    """Return the same rate with its starts spread evenly, and not in a burst each window."""
    gap = rate["per"] / rate["limit"]
    limit = min(math.ceil(_SHORTEST_WINDOW_MS / gap), rate["limit"]) if gap else rate["limit"]
    return rate | {"limit": limit, "per": math.ceil(gap * limit)}


def literal(text: str) -> str:
    """Return the template that stands for exactly this text."""
    return text.replace("{", "{{").replace("}", "}}")


def fields_of(template: str) -> list[str]:
    return [field for _, field, _, _ in Formatter().parse(template) if field]


def is_keyed(semaphore: Semaphore) -> bool:
    return "{" in semaphore["name"]


def fill(template: str, values: Mapping[str, object]) -> str:
    """Replace each {name.field} in a template. A field is a key, an index or an attribute."""
    try:
        return _filled(template, values)
    except InvalidValue:
        raise
    except (ValueError, TypeError) as error:
        raise InvalidValue(f"{template!r} cannot be filled: {error}.") from None


def _filled(template: str, values: Mapping[str, object]) -> str:
    parts = []
    for text, field, spec, _ in Formatter().parse(template):
        parts.append(text)
        if field:
            value: Any = values
            for name in field.split("."):
                value = _field(value, name, template)
            if spec and re.search(r"\d{4}", spec) and isinstance(value, str | int | float):
                raise ValueError("a width may have three digits at most")
            parts.append(format(value, spec or ""))
    return "".join(parts).encode(errors="backslashreplace").decode()


def _field(value: Any, name: str, template: str) -> object:
    try:
        if isinstance(value, Mapping):
            return value[name]
        return value[int(name)] if name.isdecimal() else getattr(value, name)
    except (LookupError, AttributeError, TypeError):
        hint = suggest(name, map(str, value)) if isinstance(value, Mapping) else ""
        raise InvalidValue(f"The input has no {name!r} to fill {template!r} with.{hint}") from None
