"""Run duly beside its peers, in turns. Print the medians as a Markdown table, and draw a chart."""

import argparse
import json
import math
import os
import platform
import subprocess
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import chart
from duly.server.private import find_program
from plan import BOTH, PEERS, ROWS, WORKLOADS, Row

Result = dict[str, Any]  # a line from run.py
Results = dict[tuple[str, str, str], list[Result]]  # by fsync, workload and peer


def takes_part(name: str, workload: str, fsync: str, repeat: int) -> bool:
    peer, work = PEERS[name], WORKLOADS[workload]
    fits = peer.has_fsync or (fsync == "always" and not work.celery_only)
    wanted = fsync in work.fsyncs and repeat < (peer.repeats or math.inf)
    return fits and wanted and workload not in peer.skips and name in (work.only or PEERS)


def measure(name: str, workload: str, fsync: str, scale: float) -> Result:
    peer, work = PEERS[name], WORKLOADS[workload]
    tuning = peer.tuning.get(workload) or peer.tuning.get(work.kind, "")
    settings = f"{peer.settings} {work.settings} {tuning}".split()
    settings += [f"fsync={fsync}"] if peer.has_fsync else []
    size = work.size or math.ceil(peer.chains * work.share * scale)
    arguments = [name, work.kind, f"--n={size}", *(f"--set={setting}" for setting in settings)]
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
    print(line, end="", file=sys.stderr, flush=True)
    result: Result = json.loads(line)
    return result


def middle(results: list[Result], row: Row) -> float:
    """Return the median, in which a run that ran out of time counts as the worst."""
    worst = 0.0 if row.is_rate else math.inf
    figures = [result["figures"].get(row.figure) for result in results]
    return float(median(worst if figure is None else figure for figure in figures))


def cell(figure: float | None) -> str:
    if figure is None:
        return ""
    if not 0 < figure < math.inf:
        return "out of time"
    return f"{figure:,.0f}" if figure >= 99.95 else f"{figure:#.3g}"


def lead(figures: dict[str, float], row: Row) -> float | None:
    """Return how many times better duly does than the best of its peers."""
    finished = {name: x for name, x in figures.items() if 0 < x < math.inf and name != "floor"}
    ours, others = finished.pop("duly", None), finished.values()
    if not ours or not others:
        return None
    return ours / max(others) if row.is_rate else min(others) / ours


def report(results: Results, peers: list[str]) -> tuple[str, list[chart.Bar]]:
    versions = {peer: lines[0]["version"] for (_, _, peer), lines in results.items()}
    titles = [f"{PEERS[peer].title} {versions.get(peer, '')}".strip() for peer in peers]
    lines = [["Workload", "fsync", *titles, "duly's lead", "Target"]]
    lines.append(["---"] * 2 + ["---:"] * (len(peers) + 2))
    bars = []
    for row, fsync in product(ROWS, BOTH):
        found = {peer: results.get((fsync, row.workload, peer)) for peer in peers}
        if not (figures := {peer: middle(each, row) for peer, each in found.items() if each}):
            continue
        times = lead(figures, row)
        missed = ", missed" if times and row.target and times < row.target else ""
        verdict = [f"{times:.2f}x" if times else "", f"{row.target}x{missed}" if row.target else ""]
        lines.append([row.title, fsync, *(cell(figures.get(peer)) for peer in peers), *verdict])
        if times and row.target and fsync == "always":
            bars.append(
                chart.Bar(row.title.removesuffix(", s").removesuffix(", ms"), times, row.target)
            )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines), bars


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
    add = parser.add_argument
    add("--peers", nargs="+", choices=PEERS, default=["duly", "celery", "floor"], help="columns")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="rows")
    add("--fsync", nargs="+", choices=BOTH, default=BOTH, help="Redis's appendfsync")
    add("--repeats", type=int, default=3, help="measurements for each figure")
    add("--scale", type=float, default=1.0, help="multiplies the runs of each throughput workload")
    add("--chart", type=Path, default="reports/performance.svg", help="where the chart goes")
    args = parser.parse_args()
    if args.repeats < 1 or not 0 < args.scale < math.inf:
        parser.error("--repeats and --scale take positive numbers")
    results: Results = defaultdict(list)
    for repeat, fsync, workload in product(range(args.repeats), args.fsync, args.workloads):
        # Peers take turns, and swap places each round, so that a drifting machine favours none.
        for peer in args.peers[:: -1 if repeat % 2 else 1]:
            if takes_part(peer, workload, fsync, repeat):
                results[fsync, workload, peer].append(measure(peer, workload, fsync, args.scale))
    table, bars = report(results, args.peers)
    print(table, conditions(args.repeats, args.scale), sep="\n\n")
    if bars:
        args.chart.parent.mkdir(parents=True, exist_ok=True)
        args.chart.write_text(chart.draw(bars), encoding="utf-8")
        print(f"\nThe chart is in {args.chart}.")


if __name__ == "__main__":
    main()
