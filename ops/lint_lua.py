"""Lints the Lua as the one library that Redis is given: luacheck, and then the records' fields."""

import re
import subprocess
import sys
from typing import is_typeddict

from duly import plugins
from duly.ledger import records, scripts

OPTIONS = ["--std", "lua51", "--read-globals", "redis", "cjson", "--no-max-line-length"]
OPTIONS += ["--formatter", "plain", "--codes", "-"]

# The names that the scripts give each kind of record, and the fields that its metatable adds.
RECORDS = [
    (
        "run|spec|child|follower",
        (records.RunRecord, records.RunSpec),
        {"key", "steps", "frames", "writes"},
    ),
    (
        "step|fan_out|owner",
        (records.StepRecord,),
        {"run", "address", "field", "entry", "prefix", "indices", "graph", "node"},
    ),
    ("node", (records.NodeRecord,), set()),
    ("commit", (records.Report,), set()),
]


def undeclared(source):
    added = [
        x for module in plugins.load("records") for x in vars(module).values() if is_typeddict(x)
    ]
    for names, kinds, derived in RECORDS:
        own = [x for x in added if x.__annotations__.keys() >= kinds[0].__annotations__.keys()]
        declared = derived.union(*(kind.__annotations__ for kind in (*kinds, *own)))
        for line in source.splitlines():
            code = re.sub(r"'[^']*'|--.*", "", line)
            for field in re.findall(rf"(?<!request\.)\b(?:{names})\.(\w+)", code):
                if field not in declared:
                    yield f"{kinds[0].__name__} has no field {field!r}\n    {line.strip()}"


def main():
    source = scripts.library().source.replace("#!lua", "--", 1)
    done = subprocess.run(["luacheck", *OPTIONS], input=source, capture_output=True, text=True)
    lines = source.splitlines()
    for number, warning in re.findall(r"^stdin:(\d+):\d+: (.*)$", done.stdout, re.M):
        print(f"{warning}\n    {lines[int(number) - 1].strip()}")
    print(done.stderr, end="", file=sys.stderr)
    faults = list(undeclared(source))
    print(*faults, sep="\n", end="\n" * bool(faults))
    return done.returncode or len(faults) > 0


if __name__ == "__main__":
    sys.exit(main())
