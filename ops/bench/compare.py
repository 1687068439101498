"""Run duly beside its peers, in turns, and print the medians as a Markdown table."""

import argparse
import json
import math
import os
import platform
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from duly.server import find_program

Result = dict[str, Any]  # a line from run.py
Results = dict[tuple[str, str, str], list[Result]]  # by fsync, workload and peer


@dataclass(frozen=True)
class Row:
    workload: str
    title: str
    figure: str
    is_rate: bool = False  # so more is better


@dataclass(frozen=True)
class Peer:
    """`settings` hold for every workload, and `tuning` adds the best ones for a kind of workload."""

    title: str
    chains: int  # enough for five seconds on two cores
    settings: str
    tuning: dict[str, str]
    has_fsync: bool = False  # one without the option syncs every commit


ROWS = (
    Row("chain", "Three-step chains a second", "runs_per_s", is_rate=True),
    Row("latency", "Latency p50, ms", "p50_ms"),
    Row("latency", "Latency p99, ms", "p99_ms"),
    Row("fanout-1000", "Fan-out of 1,000, s", "seconds"),
    Row("fanout-10000", "Fan-out of 10,000, s", "seconds"),
    Row("crash", "`kill -9` to result, s", "seconds"),
)
WORKLOADS = list(dict.fromkeys(row.workload for row in ROWS))
LATENCY_RUNS = 300
PEERS = {
    "duly": Peer("duly", 10_000, "workers=1", {}, has_fsync=True),
    "celery": Peer(
        "Celery",
        3000,
        "workers=2 pool=solo",
        # On its defaults Celery redelivers after an hour. This is Temporal's timeout for a step.
        {"crash": "visibility=10 throttle=1"},
        has_fsync=True,
    ),
    "dbos": Peer(
        "DBOS",
        2000,
        "",
        {"latency": "workers=1 poll=0.001", "fanout": "fanout=steps", "crash": "restart=yes"},
    ),
    "temporal": Peer(
        "Temporal", 400, "workers=1 activities=local", {"crash": "activities=regular"}
    ),
    "prefect": Peer("Prefect", 40, "workers=1", {}),
}


def measure(name: str, workload: str, fsync: str, scale: float) -> Result:
    peer, (kind, _, size) = PEERS[name], workload.partition("-")
    runs = {"chain": peer.chains, "latency": LATENCY_RUNS}.get(kind, 1)
    settings = [*peer.settings.split(), *peer.tuning.get(kind, "").split()]
    settings += [f"fsync={fsync}"] if peer.has_fsync else []
    arguments = [name, kind, "--n", size or str(math.ceil(runs * scale))]
    arguments += [f"--set={setting}" for setting in settings]
    command = [sys.executable, str(Path(__file__).with_name("run.py")), *arguments]
    # Not subprocess.run, which on Ctrl-C kills the child before it has stopped its servers.
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout
        try:
            line = child.stdout.read()
        finally:
            child.wait()
    if not line:
        sys.exit(f"This failed: {' '.join(command)}")
    print(line, end="", file=sys.stderr)
    result: Result = json.loads(line)
    return result


def middle(results: list[Result], row: Row) -> float:
    """Return the median, in which a run that ran out of time counts as the worst."""
    worst = 0.0 if row.is_rate else math.inf
    figures = [result["figures"].get(row.figure) for result in results]
    return float(median(worst if figure is None else figure for figure in figures))


def finished(figure: float | None) -> bool:
    return figure is not None and 0 < figure < math.inf


def cell(figure: float | None) -> str:
    if figure is None:
        return "not run"
    if not finished(figure):
        return "out of time"
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:#.3g}"


def lead(figures: dict[str, float], row: Row) -> str:
    """Return how many times better duly does than the best of the others."""
    others = [x for name, x in figures.items() if name != "duly" and finished(x)]
    if not others or not finished(figures.get("duly")):
        return ""
    ours = figures["duly"]
    return f"{ours / max(others) if row.is_rate else min(others) / ours:.2f}x"


def table(results: Results, peers: list[str], fsyncs: list[str]) -> str:
    versions = {peer: lines[0]["version"] for (_, _, peer), lines in results.items()}
    titles = [f"{PEERS[peer].title} {versions.get(peer, '')}".strip() for peer in peers]
    lines = [
        ["Workload", "fsync", *titles, "duly's lead"],
        ["---"] * 2 + ["---:"] * (len(peers) + 1),
    ]
    for fsync, row in product(fsyncs, ROWS):
        found = {peer: results.get((fsync, row.workload, peer)) for peer in peers}
        if figures := {peer: middle(each, row) for peer, each in found.items() if each}:
            cells = [cell(figures.get(peer)) for peer in peers]
            lines.append([row.title, fsync, *cells, lead(figures, row)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def conditions(repeats: int, scale: float) -> str:
    server = subprocess.check_output([find_program(), "--version"], text=True).split()
    return (
        f"{os.cpu_count()} {platform.machine()} cores, {platform.system()}, "
        f"Python {platform.python_version()}, {server[0]} {server[2].removeprefix('v=')}; "
        f"median of {repeats}" + ("." if scale == 1 else f", at {scale:g} of the usual length.")
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    fsyncs = ["everysec", "always"]
    add = parser.add_argument
    add("--peers", nargs="+", choices=PEERS, default=["duly", "celery"], help="the columns")
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="the rows")
    add("--fsync", nargs="+", choices=fsyncs, default=fsyncs, help="Redis's appendfsync")
    add("--repeats", type=int, default=3, help="measurements for each figure")
    add("--scale", type=float, default=1.0, help="multiplies the runs of chain and latency")
    args = parser.parse_args()
    if args.repeats < 1 or not 0 < args.scale < math.inf:
        parser.error("--repeats and --scale take positive numbers")
    results: Results = defaultdict(list)
    for repeat, fsync, workload in product(range(args.repeats), args.fsync, args.workloads):
        # Peers take turns, and swap places each round, so that a drifting machine favours none.
        for peer in args.peers[:: -1 if repeat % 2 else 1]:
            if PEERS[peer].has_fsync or fsync == "always":
                results[fsync, workload, peer].append(measure(peer, workload, fsync, args.scale))
    print(table(results, args.peers, args.fsync), conditions(args.repeats, args.scale), sep="\n\n")


if __name__ == "__main__":
    main()
