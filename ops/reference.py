"""Writes docs/reference.md from the code: `make docs`.

The page has the first sentence of each help text and docstring. This file is also a hook of MkDocs, which
gives the site the whole of them.
"""

import ast
import datetime
import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from functools import cache
from itertools import chain, pairwise
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin

import click
from pydantic import BaseModel, ByteSize
from pydantic.fields import FieldInfo

import duly
from duly import cli, limits
from duly.config.durations import Duration, in_words
from duly.config.schedules import Schedule
from duly.config.settings import Settings
from duly.delivery.extensions import Channel, channel_kinds
from duly.jobs.policy import JobPolicy

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference.md"
TEMPLATE = """\
<!-- Do not edit. `make docs` writes this from help texts and docstrings. -->

# Reference

`duly COMMAND --help`, Python's `help()` and the site that `make site` builds say more about each entry.

## Commands

The exit status is 0 for success, 1 for failure and 2 for wrong usage. Commands that report take `--json`.
`RUN` is an id, the start of one, or a name for its latest run.

{commands}

## Keys of a job

Each table in `beat/*.toml` is a job. Defaults are in parentheses.

{job}

## Keys of the policies

The files `policies/*.toml` are merged, and `${{NAME}}` reads the environment or `.env`.

{policies}

## Python

{python}

## Environment

{environment}

## Limits

{limits}
"""


@cache
def assignments(file: Path, owner: str = "") -> dict[str, tuple[ast.expr | None, str]]:
    """Return the value and docstring of each documented name in a module, or in its class `owner`."""
    body = ast.parse(file.read_text()).body
    if owner:
        body = next(x for x in body if isinstance(x, ast.ClassDef) and x.name == owner).body
    found = {}
    for this, following in pairwise(body):
        match this, following:
            case (
                ast.AnnAssign(ast.Name(name), value=value) | ast.Assign([ast.Name(name)], value),
                ast.Expr(ast.Constant(str(text))),
            ):
                found[name] = value, inspect.cleandoc(text)
    return found


def field_doc(model: type[BaseModel], name: str) -> str:
    for base in model.__mro__:
        if name in inspect.get_annotations(base) and (
            found := assignments(Path(inspect.getfile(base)), base.__name__).get(name)
        ):
            return found[1]
    return ""


def parts(hint: object) -> Iterator[object]:
    """Yield a type, and every type and piece of metadata inside it."""
    yield hint
    for inner in get_args(hint):
        yield from parts(inner)


def default_of(field: FieldInfo) -> str:
    value = field.default
    if field.is_required() or field.default_factory or not value or isinstance(value, list):
        return ""
    if isinstance(value, datetime.time):
        return f"{value:%H:%M}"
    if get_args(Duration)[1] in parts(Annotated[field.annotation, None, *field.metadata]):
        return in_words(value)
    if isinstance(value, ByteSize):
        return in_bytes(value)
    return value if isinstance(value, str) else json.dumps(value)


def label(name: str, field: FieldInfo) -> str:
    """Name a key, with its default and then any other choices."""
    default = default_of(field)
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    others = "/".join(x for x in choices if x != default)
    values = "; or ".join(f"`{x}`" for x in (default, others) if x)
    return f"`{field.alias or name}`" + (f" ({values})" if values else "")


class Page:
    def __init__(self, *, full: bool) -> None:
        self.full = full

    def entry(self, name: str, doc: str, details: str = "") -> str:
        first, _, rest = doc.partition("\n\n")
        first = " ".join(first.split())
        if not self.full:
            return f"- {name}: " + re.split(r"(?<=\.) (?=[A-Z`]|duly)", first)[0]
        more = "".join(f"\n\n{textwrap.indent(x, '    ')}" for x in (rest, details) if x)
        return f"- {name}: {first}{more}\n"

    def commands(self) -> Iterator[str]:
        sections = sorted(cli._sections(), key=lambda section: section.order)
        root = click.Context(cli.main, info_name="duly", terminal_width=100)
        for title in dict.fromkeys(section.title for section in sections):
            yield f"\n### {title}\n"
            for command in (x for s in sections if s.title == title for x in s.commands):
                context = click.Context(command, root, command.name)
                arguments = (x for x in command.params if isinstance(x, click.Argument))
                usage = " ".join([command.name, *(x.make_metavar(context) for x in arguments)])
                inner = getattr(command, "commands", {}).values()
                contexts = [context, *(click.Context(x, context, x.name) for x in inner)]
                helps = "\n\n".join(f"```text\n{x.get_help()}\n```" for x in contexts)
                yield self.entry(
                    f"`{usage}`", inspect.cleandoc(command.help).split("\n\n")[0], helps
                )

    def keys(self, *models: type[BaseModel]) -> Iterator[str]:
        """List the keys of a table. Those that have no docstring share a line."""
        fields: dict[str, tuple[FieldInfo, str]] = {}
        for model in models:
            for name, field in model.model_fields.items():
                if not fields.get(name, (field, ""))[1]:
                    fields[name] = field, field_doc(model, name)
        if plain := [label(name, field) for name, (field, doc) in fields.items() if not doc]:
            yield "- " + ", ".join(plain)
        for name, (field, doc) in fields.items():
            if doc:
                tables = [
                    x
                    for x in parts(field.annotation)
                    if inspect.isclass(x) and issubclass(x, BaseModel)
                ]
                about = (
                    inspect.cleandoc(tables[0].__doc__ or "")
                    if tables and tables != [Channel]
                    else ""
                )
                is_named = tables and get_origin(field.annotation) is dict
                yield self.entry(f"`{name}.NAME`" if is_named else label(name, field), doc, about)
                if tables == [Channel]:
                    tables += channel_kinds.items
                yield from (textwrap.indent(line, "    ") for line in self.keys(*tables))

    def job(self) -> Iterator[str]:
        return self.keys(Schedule, JobPolicy, *JobPolicy.parts())

    def policies(self) -> Iterator[str]:
        return self.keys(Settings, *Settings.parts())

    def python(self) -> Iterator[str]:
        for name in sorted(chain(*duly._HOMES.values()), key=str.lower):
            value = getattr(duly, name)
            doc = inspect.getdoc(value)
            if not getattr(value, "__module__", "").startswith("duly."):
                doc = alias_doc(name)
            yield self.entry(f"`{name}`", doc, "\n".join(self.members(name, value)))

    def members(self, name: str, value: object) -> Iterator[str]:
        if inspect.isfunction(value):
            yield f"`{name}{signature(value)}`"
            return
        kind = value if inspect.isclass(value) else type(value)
        for owner in (x for x in kind.__mro__ if x.__module__.startswith("duly.")):
            for member, x in vars(owner).items():
                if member[0] != "_" and isinstance(x, property | type(parts)) and x.__doc__:
                    call = signature(x) if callable(x) else ""
                    yield self.entry(f"`{member}{call}`", inspect.getdoc(x))

    def environment(self) -> Iterator[str]:
        """A variable is a constant that holds its name, with a docstring."""
        found = {}
        for file in sorted(Path(duly.__file__).parent.rglob("*.py")):
            if re.search(r'(?m)^\w+ = "[A-Z]+_[A-Z_]+"\n"""', file.read_text()):
                for value, doc in assignments(file).values():
                    if re.fullmatch("[A-Z]+_[A-Z_]+", str(getattr(value, "value", ""))):
                        found[value.value] = doc
        return (self.entry(f"`{name}`", found[name]) for name in sorted(found))

    def limits(self) -> Iterator[str]:
        docs = assignments(Path(limits.__file__))
        for name, limit in vars(limits).items():
            if isinstance(limit, limits.Limit):
                size = limit.unit == "bytes" and limit.default
                default = in_bytes(size) if size else f"{limit.default:,}"
                yield self.entry(f"`{limit.setting}` ({default})", docs[name][1])

    def text(self) -> str:
        names = re.findall(r"(?m)^\{(\w+)\}$", TEMPLATE)
        return TEMPLATE.format(**{x: "\n".join(getattr(self, x)()).strip() for x in names})


def in_bytes(size: int) -> str:
    return ByteSize(size).human_readable().replace(".0", "")


def alias_doc(name: str) -> str:
    """Return the docstring under a type alias, which Python does not keep."""
    texts = (x.read_text() for x in sorted(Path(duly.__file__).parent.rglob("*.py")))
    pattern = re.compile(rf'^ *{name} = [^\n]*\n *"""(.*?)"""', re.M | re.S)
    return inspect.cleandoc(next(filter(None, map(pattern.search, texts)))[1])


def signature(function: object) -> str:
    """Write the parameters without their types."""
    given = inspect.signature(function).parameters.values()
    bare = [x.replace(annotation=x.empty) for x in given if x.name != "self"]
    return re.sub(r"<[^>]*>", "...", str(inspect.Signature(bare)))


def on_page_markdown(markdown: str, page, **_) -> str:
    return Page(full=True).text() if page.file.src_uri == PAGE.name else markdown


if __name__ == "__main__":
    PAGE.write_text(Page(full=False).text())
