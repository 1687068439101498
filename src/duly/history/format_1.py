"""Converts the records of format 1, for the ledger's migration and for old archive files.

Format 2 has other names for some fields and for semaphores, and holds a job's retries as a list of
delays. Converting a record twice changes nothing, so a migration can be interrupted at any point.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from duly.graph.retries import RetryPolicy

Json = dict[str, Any]

_FIELDS = {
    "gates": "semaphores",
    "guarded": "exclusive",
    "listed": "enqueued",
    "held": "claimed",
    "era": "input_generation",
    "made": "output_generation",
    "parent_era": "parent_generation",
    "ticket": "sequence",
    "line": "wait_list",
    "passed": "permits",
    "place": "chosen",
    "verdict": "item_outcome",
    "was": "previous_state",
    "gave": "output_key",
    "careful": "awaits_steps",
    "unswept": "clearing_waits",
    "again": "rewinding",
    "stranded": "host_lost",
    "anchors": "pins_host",
}
_KEYS = {
    "duly:lanes": "duly:ready",
    "duly:runs": "duly:created",
    "duly:lost": "duly:unserved",
    "duly:calls:held": "duly:snoozed",
}
_PREFIXES = {"lane": "ready", "bell": "wakeup", "knows": "serves", "held": "claims"}
_PREFIXES |= {"troubles": "incidents", "gate": "semaphore", "line": "waitlist"}
_SEMAPHORES = (
    (r"the lock (.*)", "lock"),
    (r"the last run of (.*) \((\w+)\)", "overlap"),
    (r"the order of (.*?)(?: for (.*))?", "order"),
    (r"the concurrency limit of (.*?)(?: for (.*))?", "concurrency"),
    (r"the rate limit of (.*?)(?: for (.*))?", "rate"),
)


def key(name: str) -> str:
    if not (found := re.fullmatch(r"duly:(\w+):(.*)", name, re.S)) or found[1] not in _PREFIXES:
        return _KEYS.get(name, name)
    rest = semaphore_name(found[2]) if found[1] in ("gate", "line") else found[2]
    return f"duly:{_PREFIXES[found[1]]}:{rest}"


def semaphore_name(name: str) -> str:
    for pattern, kind in _SEMAPHORES:
        if found := re.fullmatch(pattern, name, re.S):
            return f"{kind}:{'|'.join(x for x in found.groups() if x is not None)}"
    return name


def run_field(name: str, text: str) -> str:
    """Convert one field of a run's hash."""
    if name == "followers":
        return _converted(text, lambda specs: list(map(_record, specs)))
    return _converted(text, _record) if name == "run" or name.startswith("step:") else text


def graph(text: str) -> str:
    return _converted(text, _chain)


def schedule_entry(definition: str) -> str:
    """Convert the definition of a RedBeat entry, if it is one of duly's."""

    def convert(entry: Json) -> Json:
        own = entry["options"]["duly"]
        own["run"] = _record(own["run"])
        return entry

    return _converted(definition, convert)


def _converted(text: str, convert: Callable[[Any], object]) -> str:
    try:
        return json.dumps(convert(json.loads(text)), separators=(",", ":"))
    except (ValueError, LookupError, TypeError, AttributeError):
        return text  # it is damaged, and is reported as such by whoever reads it


def _chain(nodes: list[Json]) -> list[Json]:
    for node in nodes:
        for name in node.keys() & {"branches", "handlers", "undo"}:
            node[name] = list(map(_chain, node[name]))
    return list(map(_record, nodes))


def _record(old: Json) -> Json:
    """Convert a run, a run's template, a step or a node."""
    new = {_FIELDS.get(name, name): value for name, value in old.items()}
    for semaphore in new.get("semaphores", ()):
        semaphore.pop("lock", None)
        semaphore["name"] = semaphore_name(semaphore["name"])
        semaphore["kind"] = semaphore["name"].partition(":")[0]
    if "wait_list" in new:
        new["wait_list"] = key(new["wait_list"])
    if new.get("wait") == "gate":
        new["wait"] = "semaphore"
    if "followers" in new:
        new["followers"] = list(map(_record, new["followers"]))
    if isinstance(policy := new.get("job", {}).get("on_failure"), dict):
        retries = RetryPolicy(policy["delay"], policy["backoff"], max_delay=86_400)
        new["retry"] = {"tries": policy["tries"], "delays": retries.delays(policy["tries"] - 1)}
        new["job"]["on_failure"] = policy["then"]
    return new
