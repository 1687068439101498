"""One Celery app, stock and with `adopt(app, durable=True)`. Print the medians as a Markdown table."""

import argparse
import json
import subprocess
import sys
from itertools import product
from pathlib import Path
from statistics import median

THREADS = "workers=1 pool=threads concurrency=200"
# Stock Celery is fastest with a solo worker for each core, and duly with one worker and no flags.
BEST = {"no": "workers=2 pool=solo", "yes": "workers=1 pool=default concurrency=0"}
ROWS = {  # the workload, its size, its settings, and how many times faster it is meant to be
    "Single tasks": ("single", 5000, "", 2),
    "Three-task chains": ("chain", 2000, "", 2),
    "Chords of ten": ("chords", 400, "", 2),
    "A chord of 1,000": ("fanout", 1000, "", 2),
    "Calls that block for 0.2 s, `-P threads -c 200`": ("blocking", 4000, THREADS, 1),
}


def rate(workload: str, size: int, settings: str) -> float:
    run = [sys.executable, str(Path(__file__).with_name("run.py")), "celery", workload]
    line = subprocess.check_output([*run, f"--n={size}", "--set", *settings.split()], text=True)
    print(line, end="", file=sys.stderr, flush=True)
    figures = json.loads(line)["figures"]
    return float(figures.get("runs_per_s") or figures["steps_per_s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--fsync", choices=("everysec", "always"), default="everysec")
    args = parser.parse_args()
    print("| A second | `acks_late` | Stock | Durable | Lead | Target |\n|---|---|--:|--:|--:|--:|")
    for (title, (workload, size, own, target)), late in product(ROWS.items(), (False, True)):
        common = f"fsync={args.fsync} config={'durable' if late else 'default'}"
        turns = [
            [rate(workload, size, f"{common} adopt={x} {own or BEST[x]}") for x in BEST]
            for _ in range(args.repeats)
        ]
        stock, ours = map(median, zip(*turns, strict=True))
        cells = title, "yes" if late else "no", f"{stock:,.0f}", f"{ours:,.0f}"
        print(f"| {' | '.join(cells)} | {ours / stock:.2f}x | {target}x |", flush=True)


if __name__ == "__main__":
    main()
