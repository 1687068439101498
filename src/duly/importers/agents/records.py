"""Reads a runner's record of a job. Each field of it is either translated or quoted in a note."""

import json
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic.alias_generators import to_camel

from duly.config.base import explain
from duly.importers.agents.prompts import note_what_it_counts_on
from duly.importers.entry import Entry, Unsupported, fingerprint, slug
from duly.secrets import looks_secret


def _from_milliseconds(value: Any) -> object:
    is_number = isinstance(value, int | float) or (isinstance(value, str) and value.isdecimal())
    try:
        return datetime.fromtimestamp(int(value) // 1000, UTC) if is_number else value
    except (OverflowError, OSError):
        raise ValueError("that is not a time in milliseconds") from None


Lowercase = Annotated[str, AfterValidator(lambda word: word.strip().lower())]
Instant = Annotated[datetime, BeforeValidator(_from_milliseconds)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Words = Annotated[list[str], BeforeValidator(lambda x: x.split(",") if isinstance(x, str) else x)]


def aliases(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


class Record(BaseModel):
    """It takes its keys in camelCase or snake_case, keeps unknown ones, and drops empty ones."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        populate_by_name=True,
        coerce_numbers_to_str=True,
        extra="allow",
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, raw: object) -> object:
        if not isinstance(raw, dict):
            return raw
        return cls.upgrade({key: value for key, value in raw.items() if value not in (None, "")})

    @staticmethod
    def upgrade(raw: dict[str, object]) -> dict[str, Any]:
        """Rewrite older formats into the current one."""
        return raw

    def others(self, *unused: str, prefix: str = "", camel: bool = True) -> dict[str, object]:
        """Return its unknown fields, and those of the named ones that it has."""
        named = self.model_dump(
            mode="json", include=set(unused), exclude_defaults=True, by_alias=camel
        )
        return {prefix + key: x for key, x in (named | (self.model_extra or {})).items()}


def identify(raw: object, number: int) -> Entry:
    """Return the key, label and name of an item in a store, however malformed it is."""
    job = raw if isinstance(raw, dict) else {}
    id, name = id_of(job), " ".join(str(job.get("name") or "").split())
    key = id or fingerprint(name or {**job, "enabled": None, "state": None, "updatedAtMs": None})
    label = " ".join(filter(None, [name, f"(id {id})" if id else f"(job {number}, no id)"]))
    is_off = str(job.get("enabled")).lower() in ("false", "0") or bool(job.get("paused_at"))
    is_off |= job.get("state") in ("paused", "completed")  # Hermes Agent's
    return Entry(key, label, slug(name or id or ""), enabled=not is_off)


def id_of(job: dict[str, object]) -> str | None:
    ids = (str(job[key]).strip() for key in ("id", "jobId") if job.get(key) is not None)
    return next(filter(None, ids), None)


def entries(
    jobs: list[object], translate: Callable[[dict[str, Any], Entry], None]
) -> Iterator[Entry]:
    for number, raw in enumerate(jobs, 1):
        entry = identify(raw, number)
        try:
            if not isinstance(raw, dict):
                raise Unsupported(f"it is {json.dumps(raw)[:40]}, and not an object")
            translate(raw, entry)
            note_what_it_counts_on(entry)
        except ValidationError as error:
            entry.reason = explain(error)
        except Unsupported as reason:
            entry.reason = str(reason)
        yield entry


def quoted(settings: object, entry: Entry) -> str:
    """Return JSON for a note. Secrets go to .env, and so do URLs, which may be a webhook's."""

    def pair(found: re.Match[str]) -> str:
        is_secret = looks_secret(found[1], found[2]) and not found[2].startswith("${")
        return f'"{found[1]}": "{entry.hide(found[2], "VALUE")}"' if is_secret else found[0]

    text = json.dumps(settings, ensure_ascii=False)
    text = re.sub(r'(?<![\w])\w+://[^"\\\s]+', lambda url: entry.hide(url[0]), text)
    return re.sub(r'"([\w-]+)": "([^"\\]+)"', pair, text)


def note_unused(fields: dict[str, object], bookkeeping: re.Pattern[str], entry: Entry) -> None:
    unused = {k: x for k, x in fields.items() if x not in ([], {}) and not bookkeeping.fullmatch(k)}
    if unused:
        entry.notes.append(f"These have no effect here: {quoted(unused, entry)}")
