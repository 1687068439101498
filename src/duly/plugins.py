"""How a feature reaches the core. docs/plugins.md is the manual.

A plug-in is a package that names itself in the entry point group `duly.plugins`. Each extension
point is a module of a fixed name in that package, such as `commands.py`, and a list in that module.
The module is imported only when something asks for the extension point, much as Celery finds an
app's `tasks.py`. duly's own features use nothing else.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Generic, TypeVar

from duly.errors import PluginError

GROUP = "duly.plugins"
T = TypeVar("T")


@dataclass(frozen=True)
class ExtensionPoint(Generic[T]):
    """The list `attribute` in the module `module`, of every plug-in that has both.

    Its items are functions, unless their class or their base class is given.
    """

    module: str
    attribute: str
    instance_of: type | tuple[type, ...] | None = None
    subclass_of: type | None = None

    @cached_property
    def items(self) -> Sequence[T]:
        return [item for _, item in self._with_packages]

    def package_of(self, item: T) -> str:
        return next(package for package, x in self._with_packages if x is item)

    def describe_failure(self, item: T, error: Exception) -> str:
        return f"The plug-in {self.package_of(item)!r} failed: {type(error).__name__}: {error}"

    @cached_property
    def _with_packages(self) -> list[tuple[str, T]]:
        found: list[tuple[str, T]] = []
        for module in load(self.module):
            package = module.__name__.removesuffix(f".{self.module}")
            items = getattr(module, self.attribute, ())
            if wanted := self._fault(items):
                raise PluginError(
                    f"The plug-in {package!r} has {self.attribute} = {items!r} in its "
                    f"{self.module}.py. Make that a list of {wanted}."
                )
            found += [(package, item) for item in items]
        return found

    def _fault(self, items: object) -> str | None:
        """Say what the items should be, if they are not."""
        listed = items if isinstance(items, list | tuple) else [None]
        if base := self.subclass_of:
            fits = all(isinstance(x, type) and issubclass(x, base) for x in listed)
            return None if fits else f"subclasses of {base.__module__}.{base.__name__}"
        if kinds := self.instance_of:
            kind = kinds[0] if isinstance(kinds, tuple) else kinds
            fits = all(isinstance(x, kinds) for x in listed)
            return None if fits else f"instances of {kind.__module__}.{kind.__name__}"
        return None if all(map(callable, listed)) else "functions"


@cache
def packages() -> dict[str, Path]:
    """Return the folder of each plug-in: duly's own first, and then the others, by name."""
    names = {entry.module for entry in entry_points(group=GROUP)}
    found = {}
    for name in sorted(names, key=lambda name: (not name.startswith("duly."), name)):
        try:
            spec = find_spec(name)
        except ImportError:  # for a dotted name, its parent is imported
            spec = None
        if spec and spec.origin and spec.submodule_search_locations:
            found[name] = Path(spec.origin).parent
        elif not name.startswith("duly."):  # a build of duly may leave a feature's folder out
            raise PluginError(
                f"The plug-in {name!r} is not a package that can be imported. Install it again, "
                "or uninstall it."
            )
    return found


def folders(name: str) -> list[Path]:
    """Return the plug-ins' folders of one name, such as `lua` or `templates`."""
    return [folder / name for folder in packages().values() if (folder / name).is_dir()]


def load(module: str) -> list[ModuleType]:
    """Import the module of this name from every plug-in that has one."""
    found = []
    for package, folder in packages().items():
        if (folder / f"{module}.py").exists() or (folder / module / "__init__.py").exists():
            try:
                found.append(import_module(f"{package}.{module}"))
            except Exception as error:
                # Going on without it could drop a job's checks or its caps, with nothing said.
                raise PluginError(
                    f"The plug-in {package!r} did not load its {module}.py: "
                    f"{type(error).__name__}: {error}. Fix, upgrade or uninstall it."
                ) from error
    return found
