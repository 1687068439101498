"""The demo's flow: find the functions in Python's standard library that most need splitting."""

import ast
import os
import sysconfig
from pathlib import Path

from pydantic import BaseModel

from duly.celery.flows import flow
from duly.celery.primitives import each
from duly.celery.steps import step

LIBRARY = Path(sysconfig.get_path("stdlib"))
JOURNAL = "journal.txt"  # the steps' own record of what ran, independent of the ledger
_BRANCHES = (ast.If, ast.For, ast.While, ast.ExceptHandler, ast.IfExp, ast.match_case)
_NOT_LIBRARY = {
    "test",
    "tests",
    "site-packages",
    "dist-packages",
    "idlelib",
    "lib2to3",
    "encodings",
}


class Function(BaseModel):
    module: str
    name: str
    lines: int
    branches: int


def _record_start(text: str) -> None:
    with open(JOURNAL, "a", encoding="utf-8") as journal:
        journal.write(f"{text} {os.getpid()}\n")


@step
def fetch() -> list[str]:
    _record_start("fetch")
    paths = (path.relative_to(LIBRARY) for path in LIBRARY.rglob("*.py"))
    return sorted(str(path) for path in paths if not _NOT_LIBRARY & set(path.parts))


@step(time_limit=60)
def analyze(module: str) -> list[Function]:
    _record_start(module)
    return [
        Function(
            module=module,
            name=node.name,
            lines=(node.end_lineno or node.lineno) - node.lineno + 1,
            branches=sum(isinstance(inner, _BRANCHES) for inner in ast.walk(node)),
        )
        for node in ast.walk(ast.parse((LIBRARY / module).read_bytes()))
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    ]


@step
def recommend(modules: list[list[Function]]) -> str:
    _record_start("recommend")
    functions = sorted((f for module in modules for f in module), key=lambda f: -f.branches)
    advice = [
        f"  {f.module}: {f.name}(), {f.branches} branches in {f.lines} lines" for f in functions[:5]
    ]
    return "\n".join(
        [f"Of {len(functions):,} functions in {len(modules)} modules, split first:", *advice]
    )


audit = flow("stdlib-audit", fetch.s() | each(analyze.s()) | recommend.s())
