"""Flow control. A lock, a concurrency limit and a rate are each a gate with so many places."""

import re
from collections.abc import Mapping
from string import Formatter
from typing import Annotated, Any, NotRequired, Self, TypedDict

from pydantic import AfterValidator, Field, model_validator

from duly.errors import InvalidValue, suggest
from duly.policies.base import Policy
from duly.policies.durations import CENTURY, seconds


class Gate(TypedDict):
    name: str  # a template, until `fill` has seen the input
    limit: int
    rank: int  # gates are passed in this order
    per: NotRequired[int]  # a rate's window, in milliseconds
    lock: NotRequired[bool]
    own: NotRequired[bool]
    overlap: NotRequired[str]  # what a run does that finds it closed: "skip", "replace", or wait


def _template(text: str) -> str:
    for _, field, _, _ in Formatter().parse(text):
        if field is not None and not re.fullmatch(r"\w+(\.\w+)*", field):
            raise ValueError('put names in braces, such as "user:{user_id}" or "{order.id}"')
    return text


def _rate(value: str | float) -> tuple[int, float]:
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
    _rate(value)
    return value


Name = Annotated[str, Field(min_length=1, max_length=200)]
Count = Annotated[int, Field(gt=0, le=10**9)]
Template = Annotated[Name, AfterValidator(_template)]


class Admission(Policy):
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

    def gates(self, owner: str) -> list[Gate]:
        scope = literal(owner) + (f" for {self.key}" if self.key else "")
        gates = []
        if self.lock:
            gates.append(Gate(name=f"the lock {self.lock}", limit=1, rank=1, lock=True))
        if self.concurrency:
            name = f"the concurrency limit of {scope}"
            gates.append(Gate(name=name, limit=self.concurrency, rank=2))
        if self.rate_limit:
            count, window = _rate(self.rate_limit)
            name = f"the rate limit of {scope}"
            gates.append(Gate(name=name, limit=count, rank=3, per=round(window * 1000)))
        # Keyed gates come first, so that a saturated key waits without a place that all keys share.
        return [gate | {"rank": gate["rank"] + 3 * (not is_keyed(gate))} for gate in gates]


def literal(text: str) -> str:
    """Return the template that stands for exactly this text."""
    return text.replace("{", "{{").replace("}", "}}")


def fields_of(template: str) -> list[str]:
    return [field for _, field, _, _ in Formatter().parse(template) if field]


def kind_of(gate: Gate) -> str:
    return "lock" if gate.get("lock") else "rate" if "per" in gate else "concurrency"


def is_keyed(gate: Gate) -> bool:
    return "{" in gate["name"]


def fill(template: str, values: Mapping[str, Any]) -> str:
    """Replace each {name.field} in a template. A field is a key, an index or an attribute."""
    try:
        return _filled(template, values)
    except InvalidValue:
        raise
    except (ValueError, TypeError) as error:
        raise InvalidValue(f"{template!r} cannot be filled: {error}.") from None


def _filled(template: str, values: Mapping[str, Any]) -> str:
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


def _field(value: Any, name: str, template: str) -> Any:
    try:
        if isinstance(value, Mapping):
            return value[name]
        return value[int(name)] if name.isdecimal() else getattr(value, name)
    except (LookupError, AttributeError, TypeError):
        hint = suggest(name, map(str, value)) if isinstance(value, Mapping) else ""
        raise InvalidValue(f"The input has no {name!r} to fill {template!r} with.{hint}") from None
