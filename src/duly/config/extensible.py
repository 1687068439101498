"""Tables that plug-ins add keys to: the workspace's settings, a job, and a channel."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Self, TypeVar

from duly.config.base import ConfigModel
from duly.errors import PluginError

Part = TypeVar("Part", bound=ConfigModel)


class Extensible(ConfigModel):
    """A plug-in adds keys by subclassing. `parse` gives an instance of all the subclasses at once."""

    @classmethod
    def parts(cls) -> Sequence[type[Self]]:
        """Return the plug-ins' subclasses."""
        raise NotImplementedError

    @classmethod
    def with_plugins(cls) -> type[Self]:
        """Return one class that inherits from all of them."""
        return _combine(*parts) if (parts := cls.parts()) else cls

    @classmethod
    def parse(cls, options: Mapping[str, object], where: str = "") -> Self:
        return super(Extensible, cls.with_plugins()).parse(options, where)

    def of(self, part: type[Part]) -> Part:
        """Return this same table, typed as one plug-in's subclass."""
        if not isinstance(self, part):
            raise PluginError(f"No plug-in lists {part.__module__}.{part.__name__}.")
        return self


@cache
def _combine(*parts: type[Part]) -> type[Part]:
    base = next(x for x in parts[0].__mro__ if Extensible in x.__bases__)
    _refuse_clashes(base, parts)
    # Python refuses a list of bases that has a class before its own subclass.
    inherited = {ancestor for part in parts for ancestor in part.__mro__[1:]}
    leaves = dict.fromkeys(part for part in parts if part not in inherited)
    return type(base.__name__, tuple(leaves), {"__module__": base.__module__})


def _refuse_clashes(base: type[ConfigModel], parts: Sequence[type[ConfigModel]]) -> None:
    """Of two keys, validators or methods with one name, inheritance would silently drop one."""
    decorators = base.__pydantic_decorators__
    reserved = {*base.model_fields, *decorators.model_validators, *decorators.field_validators}
    owners: dict[str, type] = dict.fromkeys(reserved, base)
    for owner in (x for part in parts for x in part.__mro__ if not issubclass(base, x)):
        for name in {*vars(owner), *inspect.get_annotations(owner)}:
            # The base's other attributes, such as `check_file`, are there to be overridden.
            is_free = name.startswith("__") or (name not in reserved and hasattr(base, name))
            if not is_free and owners.setdefault(name, owner) is not owner:
                raise PluginError(
                    f"{owners[name].__module__} and {owner.__module__} both define `{name}`. "
                    "Rename it in one, or uninstall one."
                )
