"""A step's annotations as a contract: JSON comes in and goes out, validated by pydantic."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from inspect import Parameter
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, from_json, to_json

from duly.errors import DefinitionError, InvalidValue, suggest
from duly.policies.base import explain

# By default pydantic would turn NaN into null, and refuse bytes that are not UTF-8.
_CONFIG = ConfigDict(ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64")
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIABLE = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def dump(value: Any, subject: str) -> bytes:
    """Write a value that has no annotation as JSON."""
    try:
        return to_json(value, round_trip=True, bytes_mode="base64")
    except (PydanticSerializationError, ValueError) as error:
        raise InvalidValue(f"{subject} cannot be stored as JSON: {error}") from None


class Contract:
    """What a function takes and returns. Annotations are resolved on first use."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        *,
        bound: bool = False,
        opaque: type = Parameter,
    ) -> None:
        """A function that may return an `opaque` promises nothing about its output."""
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
        return {name: self._adapter(name, hint) for name, hint in self.annotations.items()}

    def match(self, count: int, names: Sequence[str], *, whole: bool = True) -> list[str]:
        """Name the parameter that takes each of `count` positional and then the named arguments."""
        extra = self._variable.get(Parameter.VAR_POSITIONAL)
        if count > len(self._by_position) and not extra:
            raise InvalidValue(
                f"{self.name} takes {len(self._by_position)} positional arguments, not {count}"
            )
        takers = self._by_position[:count]
        takers += [extra] * (count - len(takers)) if extra else []
        for name in names:
            taker = self._by_name.get(name) or self._variable.get(Parameter.VAR_KEYWORD)
            if taker is None:
                hint = suggest(name, self._by_name)
                if "mean" not in hint and len(self._by_name) == 1:
                    hint = f' Give its argument by name: {{"{next(iter(self._by_name))}": ...}}.'
                raise InvalidValue(f"{self.name} has no parameter {name!r}.{hint}")
            if taker.kind not in _VARIABLE and any(taker is other for other in takers):
                raise InvalidValue(f"{self.name} is given {name!r} twice")
            takers.append(taker)
        found = [taker.name for taker in takers]
        if whole and (missing := [p.name for p in self._required if p.name not in found]):
            raise InvalidValue(f"{self.name} needs a value for {', '.join(map(repr, missing))}")
        return found

    def load(
        self, args: Sequence[bytes], kwargs: Mapping[str, bytes]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Turn arguments, each of them JSON, into what the function expects."""
        takers = self.match(len(args), list(kwargs))
        values = list(map(self.load_one, takers, [*args, *kwargs.values()]))
        return values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))

    def load_one(self, name: str, text: bytes) -> Any:
        """Turn JSON into what the parameter `name` takes, or into what the function returns."""
        if (adapter := self.adapters.get(name)) is None:
            return from_json(text)
        try:
            return adapter.validator.validate_json(text)
        except ValidationError as error:
            raise InvalidValue(f"Bad input for {self.name}: {explain(error, name)}") from None

    def dump_output(self, value: Any) -> bytes:
        subject = f"The output of {self.name}"
        if (adapter := self.adapters.get("return")) is None:
            return dump(value, subject)
        try:
            checked = adapter.validator.validate_python(value)
            return adapter.serializer.to_json(checked, by_alias=True, round_trip=True)
        except ValidationError as error:
            raise InvalidValue(f"Bad output from {self.name}: {explain(error, 'return')}") from None
        except (PydanticSerializationError, ValueError) as error:
            raise InvalidValue(f"{subject} cannot be stored as JSON: {error}") from None

    def dump_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bytes:
        return dump([args, kwargs], f"The input of {self.name}")

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return a call's arguments by the names of their parameters, defaults included."""
        bound = self.signature.bind_partial(*args, **kwargs)
        bound.apply_defaults()
        return {**kwargs, **bound.arguments}

    def _adapter(self, name: str, hint: Any) -> TypeAdapter[Any]:
        try:
            try:
                return TypeAdapter(hint, config=_CONFIG)
            except PydanticUserError as error:
                if error.code != "type-adapter-config-unused":
                    raise
                return TypeAdapter(hint)  # a model brings its own configuration
        except PydanticUserError as error:
            raise DefinitionError(
                f"Step {self.name!r} annotates {name!r} with a type that cannot travel as JSON. "
                f"{error.message.partition('. ')[0]}. Use plain data, a dataclass or a model."
            ) from None
