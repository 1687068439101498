"""Runs luacheck on the ledger's scripts, as the one library that Redis is given."""

import re
import subprocess
import sys

from duly.ledger import scripts

OPTIONS = ["--std", "lua51", "--read-globals", "redis", "cjson", "--no-max-line-length"]
OPTIONS += ["--formatter", "plain", "--codes", "-"]


def main():
    source = scripts.library()[0].replace("#!lua", "--", 1)
    done = subprocess.run(["luacheck", *OPTIONS], input=source, capture_output=True, text=True)
    lines = source.splitlines()
    for number, warning in re.findall(r"^stdin:(\d+):\d+: (.*)$", done.stdout, re.M):
        print(f"{warning}\n    {lines[int(number) - 1].strip()}")
    print(done.stderr, end="", file=sys.stderr)
    return done.returncode


if __name__ == "__main__":
    sys.exit(main())
