"""A step's annotations as a contract: JSON comes in and goes out, validated by pydantic."""

import inspect
import logging
import re
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from inspect import Parameter
from itertools import islice
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, from_json, to_json

from duly.config.base import explain
from duly.errors import DefinitionError, InvalidValue, suggest
from duly.graph.differences import Difference, differences, is_equal, lost_zone
from duly.graph.plain_json import (
    has_bytes,
    is_plain_annotation,
    is_plain_value,
    may_lose,
    suits_any_consumer,
)

logger = logging.getLogger("duly")

# By default pydantic would turn NaN into null, and refuse bytes that are not UTF-8.
_CONFIG = ConfigDict(ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64")
_RESERVED_LEVELS = 50  # of the 200 levels of nesting that pydantic's parser takes
# Given an output, its JSON and whether that is known to be plain, yields how the next steps would
# get it changed.
ConsumerCheck = Callable[[Any, bytes, bool], Iterator[Difference]]
_TIME = re.compile(rb"T\d\d:")  # in a datetime's JSON
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIABLE = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def dump(value: object, subject: str) -> bytes:
    """Write a value that has no annotation as JSON. It may come back in a plainer form."""
    return _dumped(value, subject)[0]


def dump_exact(value: object, subject: str) -> bytes:
    """Write a value that nothing will convert back, and so must be plain JSON already."""
    text, changes = _dumped(value, subject)
    for change in changes:
        raise InvalidValue(change.describe(subject))
    return text


def _dumped(value: object, subject: str) -> tuple[bytes, Iterable[Difference]]:
    """Raise for a loss. Other changes are found only if the caller looks at them."""
    try:
        text = to_json(value, round_trip=True, bytes_mode="base64")
    except (PydanticSerializationError, ValueError) as error:
        raise InvalidValue(f"{subject} cannot be stored as JSON: {error}") from None
    if is_plain_value(value, text):
        return text, []
    if not may_lose(value):
        return text, differences(value, _parsed(text, subject))
    return text, _changes(value, _parsed(text, subject), subject)


def _parsed(text: bytes, subject: str) -> object:
    """Parse JSON with levels to spare, since later steps and pages nest it further."""
    levels = _RESERVED_LEVELS if _may_be_deep(text) else 0
    try:
        value = from_json(b"[" * levels + text + b"]" * levels if levels else text)
    except ValueError as error:
        raise InvalidValue(
            f"{subject} cannot be stored as JSON, which takes 150 levels of nesting and numbers of "
            f"4,300 digits: {str(error).partition(' at line')[0]}."
        ) from None
    for _ in range(levels):
        value = value[0]
    return value


def _may_be_deep(text: bytes) -> bool:
    return len(text) > 200 and text.count(b"[") + text.count(b"{") > 100


def _changes(sent: object, arrived: object, subject: str) -> list[Difference]:
    """Return the first difference, if there is one. Raise for any that is a loss."""
    changes: list[Difference] = []
    for change in () if is_equal(sent, arrived) else differences(sent, arrived):
        if change.is_loss:
            raise InvalidValue(f"{subject}: {change.describe('value')}")
        changes = changes or [change]
    return changes


class Contract:
    """What a function takes and returns. Annotations are resolved on first use."""

    def __init__(
        self,
        name: str,
        function: Callable[..., object],
        *,
        bound: bool = False,
        opaque: type = Parameter,
    ) -> None:
        """A return annotation that includes `opaque`, such as a canvas, is ignored."""
        self.name = name
        self._function, self._opaque = function, opaque
        parameters = list(inspect.signature(function).parameters.values())[bound:]
        self.signature = inspect.Signature(parameters)
        self._by_position = [p for p in parameters if p.kind in _POSITIONAL]
        self._by_name = {
            p.name: p for p in parameters if p.kind not in (Parameter.POSITIONAL_ONLY, *_VARIABLE)
        }
        self._variable = {p.kind: p for p in parameters if p.kind in _VARIABLE}
        self._required = [p for p in parameters if p.default is p.empty and p.kind not in _VARIABLE]
        self._takes_one = bool(self._by_position) and self._required in ([], self._by_position[:1])
        self._own = {p.name for p in parameters} | {"return"}

    @cached_property
    def annotations(self) -> dict[str, Any]:
        try:
            hints = typing.get_type_hints(self._function, include_extras=True)
        except NameError as error:
            raise DefinitionError(
                f"An annotation of step {self.name!r} cannot be resolved: {error}. "
                "Import the type at run time, at the top of the module."
            ) from None
        returns = (hints.get("return"), *typing.get_args(hints.get("return")))
        kinds = (typing.get_origin(hint) or hint for hint in returns)
        if any(inspect.isclass(kind) and issubclass(kind, self._opaque) for kind in kinds):
            del hints["return"]
        return {name: hint for name, hint in hints.items() if name in self._own}

    @cached_property
    def adapters(self) -> dict[str, TypeAdapter[Any]]:
        return {name: self._adapter(name, hint, _CONFIG) for name, hint in self.annotations.items()}

    @cached_property
    def _python_adapters(self) -> dict[str, TypeAdapter[Any]]:
        """For values that have not been JSON. `adapters` would decode their text as Base64."""
        hints = self.annotations.items()
        return self.adapters | {k: self._adapter(k, x, None) for k, x in hints if has_bytes(x)}

    @cached_property
    def takes_bytes(self) -> bool:
        """Whether the parameter that takes the previous step's output has `bytes` in its type."""
        try:
            return has_bytes(self.annotations.get(self.first_parameter or ""))
        except DefinitionError:  # the step reports it when it is called
            return False

    @property
    def first_parameter(self) -> str | None:
        """The one that takes the output of the step before."""
        matched = [*self._by_position, self._variable.get(Parameter.VAR_POSITIONAL)]
        return matched[0].name if matched[0] else None

    def match(self, count: int, names: Sequence[str], *, whole: bool = True) -> list[str]:
        """Name the parameter that takes each of `count` positional and then the named arguments."""
        extra = self._variable.get(Parameter.VAR_POSITIONAL)
        if count > len(self._by_position) and not extra:
            raise InvalidValue(
                f"{self.name} takes {len(self._by_position)} positional arguments, not {count}"
            )
        matched = self._by_position[:count]
        matched += [extra] * (count - len(matched)) if extra else []
        for name in names:
            parameter = self._by_name.get(name) or self._variable.get(Parameter.VAR_KEYWORD)
            if parameter is None:
                hint = suggest(name, self._by_name)
                if "mean" not in hint and len(self._by_name) == 1:
                    hint = f' Give its argument by name: {{"{next(iter(self._by_name))}": ...}}.'
                raise InvalidValue(f"{self.name} has no parameter {name!r}.{hint}", field=name)
            if parameter.kind not in _VARIABLE and any(parameter is other for other in matched):
                raise InvalidValue(f"{self.name} is given {name!r} twice")
            matched.append(parameter)
        found = [parameter.name for parameter in matched]
        if whole and (missing := [p.name for p in self._required if p.name not in found]):
            listed = ", ".join(map(repr, missing))
            raise InvalidValue(f"{self.name} needs a value for {listed}", field=missing[0])
        return found

    def load(
        self, args: Sequence[bytes], kwargs: Mapping[str, bytes]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Turn arguments, each of them JSON, into what the function expects."""
        if len(args) == 1 and not kwargs and self._takes_one:  # as in most chains
            return [self.load_one(self._by_position[0].name, args[0])], {}
        matched = self.match(len(args), list(kwargs))
        values = list(map(self.load_one, matched, [*args, *kwargs.values()]))
        return values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))

    def load_one(self, name: str, text: bytes) -> Any:
        """Turn JSON into what the parameter `name` takes, or into what the function returns."""
        if (adapter := self.adapters.get(name)) is None:
            return from_json(text)
        try:
            # A model is written under its fields' names unless they have aliases for writing.
            return adapter.validator.validate_json(text, by_name=True)
        except ValidationError as error:
            field = ".".join(map(str, (name, *error.errors()[0]["loc"])))
            message = f"Bad input for {self.name}: {explain(error, name)}"
            raise InvalidValue(message, field=field) from None

    def load_output(self, text: bytes) -> Any:
        return self.load_one("return", text)

    def dump_output(self, value: object, consumers: ConsumerCheck | None = None) -> bytes:
        """Write an output that will arrive equal, or raise.

        If its own annotation would not restore it from JSON, those of its `consumers` may.
        """
        subject = f"The output of {self.name}"
        if (adapter := self.adapters.get("return")) is None:
            text, found = _dumped(value, subject)
            changes = list(islice(found, 1))
        else:
            try:
                value = self._python_adapters["return"].validator.validate_python(value)
            except ValidationError as error:
                raise InvalidValue(
                    f"Bad output from {self.name}: {explain(error, 'return')}"
                ) from None
            text, changes = self._serialized(adapter, value, subject, by_alias=True)
        is_typed = changes or (adapter and not self._returns_only_json)
        if is_typed and _TIME.search(text, 0, 10_000) and (loss := lost_zone(value)):
            logger.warning("%s: return%s", subject, loss)
        if consumers:
            is_plain = not changes and self._suits_any_consumer
            changes = list(islice(consumers(value, text, is_plain), 1))
        if changes and adapter:  # it may have an alias for writing that it does not read
            by_name, left = self._serialized(adapter, value, subject, by_alias=False)
            if by_name != text and not left:
                return by_name
        for change in changes:
            raise InvalidValue(f"{subject}: {change.describe('return')}")
        return text

    @cached_property
    def _returns_only_json(self) -> bool:
        return is_plain_annotation(self.annotations["return"])

    @cached_property
    def _suits_any_consumer(self) -> bool:
        return suits_any_consumer(self.annotations.get("return", Any))

    def _serialized(
        self, adapter: TypeAdapter[Any], value: object, subject: str, *, by_alias: bool
    ) -> tuple[bytes, list[Difference]]:
        try:
            text = adapter.serializer.to_json(value, by_alias=by_alias, round_trip=True)
        except (PydanticSerializationError, ValueError) as error:
            raise InvalidValue(f"{subject} cannot be stored as JSON: {error}") from None
        if self._returns_only_json and is_plain_value(value, text):
            return text, []
        try:
            arrived = adapter.validator.validate_json(text, by_name=True)
        except ValidationError:
            arrived = _parsed(text, subject)
        if _may_be_deep(text):
            _parsed(text, subject)
        return text, _changes(value, arrived, subject)

    def changes(
        self, name: str, value: object, text: bytes, *, allow_base64: bool = False
    ) -> Iterator[Difference]:
        """Yield how what a parameter gets from JSON differs from what the value would give it."""
        if (adapter := self.adapters.get(name)) is None:
            return differences(value, from_json(text))
        try:
            direct = adapter if allow_base64 else self._python_adapters[name]
            value = direct.validator.validate_python(value)
        except ValidationError:  # its annotation asks for another type, which JSON may give
            return iter(())
        try:
            return differences(value, adapter.validator.validate_json(text, by_name=True))
        except ValidationError:
            return differences(value, from_json(text))

    def check_arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[bytes]:
        """Refuse arguments that would not reach the function as they are. Return each as JSON."""
        names, values = self.match(len(args), list(kwargs), whole=False), [*args, *kwargs.values()]
        texts = [dump(value, f"The input of {self.name}") for value in values]
        for name, value, text in zip(names, values, texts, strict=True):
            # A command line or an HTTP request has no other way to give bytes.
            for change in self.changes(name, value, text, allow_base64=True):
                raise InvalidValue(f"Bad input for {self.name}: {change.describe(name)}")
        return texts

    def dump_arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> bytes:
        """Return `[args, kwargs]` as JSON."""
        texts, count = self.check_arguments(args, kwargs), len(args)
        named = [to_json(k) + b":" + x for k, x in zip(kwargs, texts[count:], strict=True)]
        return b"[[%b],{%b}]" % (b",".join(texts[:count]), b",".join(named))

    def named(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
        """Return a call's arguments by the names of their parameters, defaults included."""
        bound = self.signature.bind_partial(*args, **kwargs)
        bound.apply_defaults()
        return {**kwargs, **bound.arguments}

    def _adapter(self, name: str, hint: Any, config: ConfigDict | None) -> TypeAdapter[Any]:
        try:
            try:
                return TypeAdapter(hint, config=config)
            except PydanticUserError as error:
                if error.code != "type-adapter-config-unused":
                    raise
                return TypeAdapter(hint)  # a model brings its own configuration
        except PydanticUserError as error:
            raise DefinitionError(
                f"Step {self.name!r} annotates {name!r} with a type that cannot travel as JSON. "
                f"{error.message.partition('. ')[0]}. Use plain data, a dataclass or a model."
            ) from None
