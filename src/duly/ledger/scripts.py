"""Joins the Lua of the ledger and of its plug-ins into one library of Redis functions.

Each file in a `lua/` folder is a script: one atomic transition. The files in `lua/lib/` are shared,
and a library defines them only once. A plain EVAL would define them anew at every call, which costs
half as much again as the transition itself. The library is named by its digest, so two versions of
duly can share a server.

A script's header can have two directives:

    -- include: NAME              include/NAME.lua, of any package, goes in front of it. It is
                                  defined anew at each call, and only for that script
    -- memory:  refused when full it accepts new work; a full server still runs all other scripts,
                                  and this one if its request has `even_if_full`

Lua allows only 200 local names at a time. A shared file that has this directive keeps its others to itself:

    -- exports: NAME, ...         those that later files use, or `nothing`. It may be repeated

A plug-in's script reads its input from `request`, and returns JSON. Here is `lua/visit.lua`, and its call:

    return cjson.encode({ count = call('HINCRBY', 'duly:owners:visits', request.name, 1) })

    ledger.connection.run(Script("visit", dict), {"name": "Ada"})["count"]

It can use the functions in the ledger's `lua/lib/`. Every name that it defines must be `local`. Lua lets a
plug-in's files use at most 60 of the ledger's names, and define 200 of their own. records.py has the fields
of a run, a step and a notice. A plug-in declares those that it adds in a subclass, in its own `records.py`.
"""

import hashlib
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from duly import plugins
from duly.errors import PluginError

Reply = TypeVar("Reply")

_LEDGER, _LUA, _FILE_MARK = "duly.ledger", Path(__file__).with_name("lua"), "-- file: "
# In order: each file may use what those before it define.
_SHARED = (
    *("common", "records", "graph_users", "names", "places", "ready_queues", "inbox", "waits"),
    *("state", "semaphores", "graph", "nodes", "runs", "retries", "damage", "backlog", "claims"),
    *("events", "first", "functions", "tasks", "updates", "commits", "request"),
)


@dataclass(frozen=True)
class Script(Generic[Reply]):
    """The file `lua/NAME.lua`, and the type of its reply."""

    name: str
    reply: type[Reply]


class Library(NamedTuple):
    name: str  # it has the source's digest, so that two versions of duly can share a server
    source: str
    as_script: str  # for EVAL, with a script's name and its request
    new_work: set[str]  # the scripts that a full server refuses

    def locate(self, line: int) -> tuple[str, str]:
        """Return the package, and the file and line in it, of a line that Redis names in an error."""
        lines = self.source.split("\n")[: line - 1]
        for distance, text in enumerate(reversed(lines), 1):
            if text.startswith(_FILE_MARK):
                package, file = text.removeprefix(_FILE_MARK).split(" ", 1)
                return package, f"{file}:{distance}"
        return _LEDGER, "its start"


@cache
def library() -> Library:
    body = [*map(_shared, _SHARED), "local scripts = {}"]
    names, new_work = list[str](), set[str]()
    folders = {_LEDGER: _LUA} | {name: path / "lua" for name, path in plugins.packages().items()}
    for package, folder in folders.items():
        if not folder.is_dir():
            continue
        # Lua allows a function only 200 local names, and the ledger's own files use most of them.
        body.append("do" if package == _LEDGER else "do local function define_plugin()")
        if package != _LEDGER and (files := sorted(folder.glob("lib/*.lua"))):
            body += [f"current_plugin = '{package}'", *(_read(package, folder, x) for x in files)]
        for path in sorted(folder.glob("*.lua")):
            if path.stem in names:
                raise PluginError(f"{path} has the name of another script. Rename it.")
            names.append(name := path.stem)
            text = _read(package, folder, path)
            included = (
                _included(x, path, folders) for x in re.findall(r"(?m)^-- include: (\w+)", text)
            )
            body += [
                f"scripts['{name}'] = function(json)\nbegin_request(json)",
                *included,
                text,
                "end",
            ]
            if re.search(r"(?m)^-- memory: +refused when full", text):
                new_work.add(name)
        body.append("end" if package == _LEDGER else "end define_plugin() end")
    # Redis hides `redis.call` and `cjson` while a library loads, so the first call defines it all.
    lines = ["local function define()", *body, "return scripts\nend"]
    as_script = "\n".join(["#!lua flags=allow-oom", *lines, "return define()[ARGV[1]](ARGV[2])"])
    lines.append("local defined")
    functions = [(name, name, "" if name in new_work else "'allow-oom'") for name in names]
    functions += [(f"{name}_forced", name, "'allow-oom'") for name in sorted(new_work)]
    for function, name, flags in functions:
        lines.append(
            f"redis.register_function{{ function_name = NAME .. '_{function}', "
            f"flags = {{ {flags} }}, callback = function(_, arguments) "
            f"defined = defined or define() return defined['{name}'](arguments[1]) end }}"
        )
    source = "\n".join(lines)
    name = "duly_" + hashlib.sha256(source.encode()).hexdigest()[:12]
    return Library(name, f"#!lua name={name}\nlocal NAME = '{name}'\n{source}", as_script, new_work)


def _shared(name: str) -> str:
    text = _read(_LEDGER, _LUA, _LUA / "lib" / f"{name}.lua")
    if not (lines := re.findall(r"(?m)^-- exports: (.*)", text)):
        return text
    # The exported names are declared ahead of a block, and their definitions in it lose `local`.
    names = [name for line in lines if line != "nothing" for name in line.split(", ")]
    for name in names:
        text = re.sub(rf"(?m)^local (?=function {name}\(|{name} =)", "", text)
    return "".join(f"local {name}\n" for name in names) + f"do\n{text}end"


def _included(name: str, script: Path, folders: dict[str, Path]) -> str:
    for package, folder in folders.items():
        if (path := folder / "include" / f"{name}.lua").exists():
            return _read(package, folder, path)
    raise PluginError(f"{script} includes {name}, but no package has lua/include/{name}.lua.")


def _read(package: str, folder: Path, path: Path) -> str:
    name = path.relative_to(folder.parent).as_posix()
    return f"{_FILE_MARK}{package} {name}\n{path.read_text(encoding='utf-8')}"
