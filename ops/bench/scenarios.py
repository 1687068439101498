"""Times duly alone: `scenarios.py [NAME ...]` prints a Markdown table.

Each scenario gets a new workspace on a real server that writes to disk before every reply, and
default workers. The processes are driven by the tests' own helpers.
"""

import os
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import at_scale
import everyday
from support import Server, Site


def main(names):
    known = {each.__name__: each for each in (*everyday.SCENARIOS, *at_scale.SCENARIOS)}
    if unknown := set(names) - known.keys():
        sys.exit(f"No scenario is named {unknown.pop()}. Choose from: {', '.join(known)}.")
    print("| Scenario | Result |\n|---|---|")
    for name in names or known:
        with tempfile.TemporaryDirectory() as folder:
            site = Site(Path(folder, "site"), Server(Path(folder, "redis")))
            try:
                for label, result in known[name](site):
                    print(f"| {label} | {result} |", flush=True)
            finally:
                with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
                    site.close()
                site.server.kill()


if __name__ == "__main__":
    main(sys.argv[1:])
