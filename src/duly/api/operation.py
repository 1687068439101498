"""An operation is a typed function. Its route, its OpenAPI entry and its MCP tool all come from that."""

import inspect
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Annotated, Any, Generic, Literal, TypeVar, get_args, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, create_model
from pydantic_core import to_json

from duly.api.caller import Caller
from duly.api.tokens import Grant, Scope
from duly.config.base import explain
from duly.errors import DefinitionError, Forbidden, InvalidValue, suggest

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])
Method = Literal["GET", "POST", "PUT", "PATCH", "DELETE"]
Place = Literal["path", "query", "header", "body"]
IN_TEXT: tuple[Place, ...] = ("path", "query", "header")
# For MCP: a tool, one whose change waits for a person's approval, or none.
ForAgents = Literal["tool", "proposal", None]


@dataclass(frozen=True)
class In:
    """Annotates a parameter that a request has elsewhere than its method implies."""

    place: Place


Name = Annotated[str, Field(min_length=1, max_length=200, description="A job or a flow.")]
Limit = Annotated[int, Field(ge=1, le=200, description="The most items to return.")]
Cursor = Annotated[str | None, Field(description="`next`, of the page before.")]
OFFSET = TypeAdapter[int](Annotated[int, Field(ge=0, le=10**9)])  # as a cursor


@dataclass
class Page(Generic[T]):
    """Part of a list. Unless `next` is null, give it as `cursor` for more, even if this is empty."""

    items: list[T]
    next: str | None


def write_cursor(place: object) -> str:
    return urlsafe_b64encode(to_json(place, inf_nan_mode="strings")).decode().rstrip("=")


def read_cursor(kind: TypeAdapter[T], text: str) -> T:
    try:
        return kind.validate_json(urlsafe_b64decode(text + "=="))
    except ValueError:
        message = "The cursor is not the `next` of a page of this list. Leave it out to start anew."
        raise InvalidValue(message, field="cursor") from None


@dataclass(frozen=True)
class Operation:
    function: Callable[..., Any]  # takes a Caller, and then its own parameters
    method: Method
    path: str
    scope: Scope
    status: int
    whole: bool  # it is about the whole workspace, and so not for a token held to some flows
    agents: ForAgents

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def description(self) -> str:
        return inspect.getdoc(self.function) or ""

    @cached_property
    def hints(self) -> dict[str, Any]:
        return get_type_hints(self.function, include_extras=True)

    @cached_property
    def places(self) -> dict[str, Place]:
        """Where a request has each parameter."""
        usual: Place = "query" if self.method in ("GET", "DELETE") else "body"
        found: dict[str, Place] = {}
        for name in list(inspect.signature(self.function).parameters)[1:]:
            marks = (x.place for x in get_args(self.hints[name]) if isinstance(x, In))
            found[name] = "path" if f"{{{name}}}" in self.path else next(marks, usual)
        return found

    @cache  # noqa: B019  operations last as long as the process
    def model(self, *places: Place) -> type[BaseModel]:
        """Return a model of the parameters in some places."""
        fields: dict[str, Any] = {
            name: (self.hints[name], ... if x.default is x.empty else x.default)
            for name, x in inspect.signature(self.function).parameters.items()
            if self.places.get(name) in places
        }
        title = self.name.title().replace("_", "") + "Body" * (places == ("body",))
        return create_model(title, __config__=ConfigDict(extra="forbid"), **fields)

    def refusal(self, grant: Grant) -> Forbidden | None:
        if not grant.allows(self.scope):
            return Forbidden(f"This needs the scope {self.scope}, and the token has {grant.scope}.")
        if self.whole and grant.flows:
            return Forbidden("This is not for a token that is held to some flows.")
        return None

    async def call(self, caller: Caller, arguments: Mapping[str, object]) -> Any:
        if refusal := self.refusal(caller.grant):
            raise refusal
        try:
            if inspect.iscoroutinefunction(self.function):
                return await self.function(caller, **arguments)
            return await caller.in_thread(self.function, caller, **arguments)
        except DefinitionError:
            if not caller.grant.flows:
                raise
            # The message lists the faults of every file, and so names other jobs.
            raise DefinitionError("Its definition has a fault, which `duly list` shows.") from None


OPERATIONS: dict[str, Operation] = {}


def operation(
    method: Method,
    path: str,
    scope: Scope,
    *,
    status: int = 200,
    whole: bool = False,
    agents: ForAgents = "tool",
) -> Callable[[Function], Function]:
    """Its docstring is its description. A function that is not async is called in a thread."""

    def register(function: Function) -> Function:
        made = Operation(function, method, path, scope, status, whole, agents)
        OPERATIONS[made.name] = made
        return function

    return register


def validate(model: type[BaseModel], given: bytes | Mapping[str, str]) -> dict[str, Any]:
    """Read arguments from JSON, which must have the right types, or from the texts of a URL."""
    try:
        if isinstance(given, bytes):
            return vars(model.model_validate_json(given, strict=True))
        return vars(model.model_validate(given))
    except ValidationError as error:
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        field, message = ".".join(map(str, fault["loc"])), f"{explain(error)}."
        if fault["type"] == "extra_forbidden":
            message = f"There is no parameter {field!r:.80}.{suggest(field, model.model_fields)}"
        raise InvalidValue(message, field=field or None) from None
