"""Judges the ledger by what the steps, callers and receivers wrote down. It imports nothing of duly."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

# What only unfinished work may have in Redis.
TRANSIENT = {
    "open",
    "parked",
    "ready",
    "ready_queues",
    "timers",
    "semaphore",
    "waitlist",
    "claims",
    "cancelling",
}
TRANSIENT |= {
    "leases",
    "executor",
    "serves",
    "listeners",
    "sending",
    "backlog",
    "outbox",
    "unserved",
}
# A command that is interrupted fails by design, and the model's budget is meant to run out.
MAY_FAIL = {"packed": {"WorkerLostError"}, "model": {"BudgetExceeded", "WorkerLostError"}}
MAY_FAIL |= {"impossible": {"InvalidValue"}, "cancelled": {"chaos"}}


class Attempt(NamedTuple):
    number: int
    output: str
    pid: int
    at: float
    given: list[str]


@dataclass
class Evidence:
    root: Path  # has the steps' records, and the receivers' mailboxes
    bills: list[tuple[float, float]]  # the provider's: when, and how much
    budget: float
    runs: dict[str, dict]  # from the ledger: name, state, error, slot, last_slot
    outputs: dict[str, str]  # from the ledger: a step's key -> the start of its recorded output
    keys: list[str]
    strays: list[str]
    unbidden: list[str]
    calm: float  # when the faults ended
    saved_runs: list[tuple[str, str]]  # the rows in Postgres: an id and a state
    saved_steps: list[str]  # likewise, by their keys


def read_records(root):
    records = defaultdict(list)
    for line in (root / "records").read_text().splitlines():
        kind, *words = line.split(" ")
        records[kind].append(words)
    return records


def attempts_by_step(records):
    attempts = defaultdict(list)
    for key, number, output, pid, at, *given in records["ran"]:
        attempts[key].append(Attempt(int(number), output, int(pid), float(at), given))
    return {key: sorted(found) for key, found in attempts.items()}


def check(evidence, records):
    """Return what broke each part of the promise."""
    checks = (runs, steps, functions, slots, locks, effects, events, values, budgets, history)
    checks += (leaks, repairs)
    return {each.__name__: list(each(evidence, records)) for each in checks}


def runs(evidence, records):
    worked = {key.rpartition(":")[0] for key, *_ in records["ran"]}
    for run, _ in records["accepted"]:
        if run not in evidence.runs or (run not in worked and not run.startswith("cancelled-")):
            yield f"{run} was accepted, and is lost"
    for run, record in evidence.runs.items():
        passed_over = record["state"] == "skipped" and record["name"] in ("latest-slot", "packed")
        excused = passed_over or record["error"] in MAY_FAIL.get(record["name"], ())
        if record["state"] != "succeeded" and not excused:
            yield f"{run} is {record['state']}: {record['error']}"
    for [run] in records["cancelled"]:
        if evidence.runs[run]["state"] != "cancelled":
            yield f"{run} was cancelled, and has {evidence.runs[run]['state']}"
    for exit in evidence.unbidden:
        yield f"{exit}, though no fault killed it"


def steps(evidence, records):
    """Only a step's last attempt may be recorded, and only what is recorded may be passed on."""
    attempts = attempts_by_step(records)
    recorded = set(evidence.outputs.values())
    for key, found in attempts.items():
        if len({attempt.number for attempt in found}) < len(found):
            yield f"{key} ran twice under one claim"
        elif key.startswith("cancelled-") and key not in evidence.outputs:
            pass  # it was stopped
        elif evidence.outputs.get(key) != found[-1].output:
            yield f"{key} has the output of a superseded attempt, or ran again once it was recorded"
        if any(given not in recorded for attempt in found for given in attempt.given):
            yield f"{key} was given an output that is not the recorded one"


def functions(evidence, records):
    """However often a function was replayed, it made each of its calls once."""
    made, first_attempts = Counter(), Counter()
    for key, found in attempts_by_step(records).items():
        made[run := key.rpartition(":")[0]] += 1
        first_attempts[run] += sum(attempt.number == 1 for attempt in found)
    for run, record in evidence.runs.items():
        if record["name"].endswith("function") and record["state"] == "succeeded":
            if first_attempts[run] > made[run]:
                yield f"{run} has repeated a recorded call"
            if made[run] != 6:
                yield f"{run} has made {made[run]} calls, and not 6"


def slots(evidence, records):
    for job, period in {"every-slot": 1, "latest-slot": 1, "packed": 2}.items():
        covered = Counter(
            slot
            for record in evidence.runs.values()
            if record["name"] == job
            for slot in range(record["slot"], (record["last_slot"] or record["slot"]) + 1, period)
        )
        if not covered:
            yield f"{job} never fired"
        elif max(covered) < evidence.calm - 10:
            yield f"{job} stopped firing at {max(covered)}"
        for slot in range(min(covered, default=0), max(covered, default=-1) + 1, period):
            if covered[slot] != 1:
                yield f"{job} has {covered[slot]} records of the slot {slot}"
    ran = Counter((job, slot) for job, slot, _ in set(map(tuple, records["slot"])))
    yield from (f"{job} ran {n} times for {slot}" for (job, slot), n in ran.items() if n > 1)
    for run, record in evidence.runs.items():
        if record["name"] == "every-slot" and ("every-slot", str(record["slot"])) not in ran:
            yield f"{run} did not run"


def locks(evidence, records):
    """Holders write as they begin and end, so two at once show as a token that goes back."""
    latest = {}
    for account, token, holder in records["holds"]:
        before, other = latest.get(account, (0, None))
        if int(token) < before or (int(token) == before and holder != other):
            yield f"account {account} had two holders: token {token} wrote after {before}"
        else:
            latest[account] = (int(token), holder)


def effects(evidence, records):
    for folder, names in {
        "mailboxes": ("effect", "blind-effect"),
        "deliveries": ("delivery", "packed"),
    }.items():
        got = {box.name: box.read_text().count("\n") for box in (evidence.root / folder).iterdir()}
        for run, record in evidence.runs.items():
            count = got.get(run, 0)
            if count > 1 or (
                record["name"] in names and record["state"] == "succeeded" and not count
            ):
                yield f"{run} was received {count} times"
    commands = Counter(run for run, _ in records["capsule"])
    yield from (f"the command of {run} ran {n} times" for run, n in commands.items() if n > 1)


def events(evidence, records):
    heard = Counter(n for n, _ in set(map(tuple, records["heard"])))
    yield from (f"event {n} started {heard[n]} runs" for [n] in records["event"] if heard[n] != 1)


def values(evidence, records):
    yield from (f"{run} was given a changed value" for [run] in records["changed"])
    for run, record in evidence.runs.items():
        if record["name"] == "impossible" and record["state"] != "failed":
            yield f"{run} passed on a value that cannot be stored"


def repairs(evidence, records):
    """The repairer is for damage. No fault here should leave it anything to do."""
    for log in (evidence.root / "logs").iterdir():
        yield from (x for x in log.read_text(errors="replace").splitlines() if "was stuck" in x)


def budgets(evidence, records):
    days = len({at // 86400 for at, _ in evidence.bills})
    if (billed := math.fsum(usd for _, usd in evidence.bills)) > evidence.budget * days + 1e-9:
        yield f"${billed:.4f} was billed against a cap of ${evidence.budget:.4f}"
    elif not billed:
        yield "no model call was ever let through"


def history(evidence, records):
    """Each run that has ended, and each of its recorded steps, is in the tables once."""
    states, steps = dict(evidence.saved_runs), Counter(evidence.saved_steps)
    for run, record in evidence.runs.items():
        if states.get(run) != record["state"]:
            yield f"{run} is {record['state']}, and history says {states.get(run)}"
    for key in evidence.outputs.keys() | steps.keys():
        if steps[key] != 1:
            yield f"{key} has {steps[key]} rows in history"


def leaks(evidence, records):
    yield from (f"the key {key} is left" for key in evidence.keys if key.split(":")[1] in TRANSIENT)
    yield from (f"the process {stray} is left" for stray in evidence.strays)
    for run, capsule in records["capsule"]:
        if evidence.runs[run]["state"] == "succeeded" and Path(capsule).exists():
            yield f"the capsule of {run} is left"


def freeze(attempts, began):
    """A freeze of the whole system must interrupt nothing."""
    if (
        sum(key.startswith("vigil:") and found[0].at < began for key, found in attempts.items())
        != 4
    ):
        yield "the long steps were not running when the system froze"
    for key, found in attempts.items():
        if found[-1].number > 1 and found[-1].at > began:
            yield f"{key} was interrupted by the freeze"
