"""Recognises a job whose name has been changed in its file, so that it keeps all that is its own.

duly:definitions   hash   JOB -> its Definition, as the scheduler last saw it
"""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pydantic_core import from_json, to_json

from duly.jobs.dynamic import SOURCE
from duly.jobs.loader import JobFiles
from duly.jobs.policy import JobPolicy
from duly.ledger import Ledger, scans

logger = logging.getLogger("duly")

_KEY = "duly:definitions"
_INCIDENTAL = {"description", "paused", "after"}  # `after` may name another job that is renamed
_INPUTS = ("input", "stdin", "hydrate", "env", "cwd")
_REMEMBERED = 600  # seconds for which a removed job may turn up again, as in another file


class Definition(NamedTuple):
    whole: str  # a digest of its options
    work: str  # and of those that say what it does
    source: str
    removed: float | None = None


def define(policy: JobPolicy, source: str) -> Definition:
    options = policy.model_dump(exclude=_INCIDENTAL, exclude_defaults=True)
    work = [options.get(key) for key in (*policy.kinds_of_work(), *_INPUTS)]
    return Definition(_digest(options), _digest(work), source)


def follow(
    ledger: Ledger, current: Mapping[str, Definition], faulty: set[str], blank: set[str]
) -> bool:
    """Rename the jobs that have only changed their names, and return whether there were any.

    Jobs whose names or files are in `faulty` may still be there. The files in `blank` are empty.
    """
    now = ledger.history.now()
    known = _known(ledger)
    absent = {k: x for k, x in known.items() if k not in current and not {k, x.source} & faulty}
    expired = [k for k, x in absent.items() if x.removed and now - x.removed > _REMEMBERED]
    gone = {name: x for name, x in absent.items() if name not in expired}
    added = {name: x for name, x in current.items() if name not in known or known[name].removed}
    renames = _take_pairs(gone, added, "whole")
    gone = {name: x for name, x in gone.items() if not x.removed}
    renames |= (likely := _take_pairs(gone, added, "work"))
    _keep_copies_paused(ledger, known, current, added)
    for old in likely.keys() & ledger.jobs.paused() if likely else ():
        text = f"it is taken for {old} under a new name, so it is paused too."
        ledger.notices.post(f"paused:{likely[old]}", likely[old], f"{text} {_resume(likely[old])}")
    if renames:
        forget(ledger, *renames.values())
        ledger.renames.begin(renames)
    for old, new in renames.items():
        logger.info("Job %r is now named %r, and keeps its history.", old, new)
    for name in gone if added else ():
        _ask_if_renamed(ledger, name, list(added), is_only_one=len(gone) == len(added) == 1)
    back = {known[name].source for name in current if name in known and known[name].removed}
    _tell_of_blank_files(ledger, gone, blank, back | {x.source for x in current.values()})
    ledger.renames.finish()
    ledger.renames.release(ledger.renames.renamed().keys() & current.keys())
    changed = {name: x for name, x in current.items() if known.get(name) != x}
    changed |= {name: x._replace(removed=now) for name, x in gone.items()}
    ledger.connection.store([("HSET", _KEY, name, to_json(x)) for name, x in changed.items()])
    forget(ledger, *(name for name in expired if name not in renames.values()))
    return bool(renames)


def remember(ledger: Ledger, files: JobFiles, names: Sequence[str]) -> None:
    """Note jobs that a person acts on before any scheduler has seen them."""
    seen = ledger.connection.pipeline([("HEXISTS", _KEY, name) for name in names])
    unseen = {x for x, is_seen in zip(names, seen, strict=True) if not is_seen} & {*files.policies}
    if not (unseen := {name for name in unseen if files.sources[name] != SOURCE}):
        return
    # A job that does the same work as a missing one may be that job, renamed. It is left
    # unrecorded, since the scheduler looks for renames only among jobs that are new to it.
    absent = {x.work for name, x in _known(ledger).items() if name not in files.sources}
    defined = {name: define(files.policies[name], files.sources[name]) for name in unseen}
    ledger.connection.store(
        [("HSET", _KEY, name, to_json(x)) for name, x in defined.items() if x.work not in absent]
    )


def forget(ledger: Ledger, *names: str) -> None:
    """Take no later job for one of these under a new name."""
    ledger.connection.pipeline([("HDEL", _KEY, name) for name in names])


def same_job(ledger: Ledger, name: str, policies: Mapping[str, JobPolicy]) -> JobPolicy | None:
    """Find a job by its work, while the ledger and this host's files give it different names."""
    text = ledger.connection.call("HGET", _KEY, name)
    work = text and Definition(*from_json(text)).work
    return (
        next((x for x in policies.values() if define(x, "").work == work), None) if work else None
    )


def _known(ledger: Ledger) -> dict[str, Definition]:
    return {k: Definition(*from_json(x)) for k, x in scans.fields(ledger.connection, _KEY).items()}


def _take_pairs(
    gone: dict[str, Definition], added: dict[str, Definition], digest: str
) -> dict[str, str]:
    """Take out the jobs that have the same digest as exactly one on the other side."""
    groups = defaultdict[str, tuple[list[str], list[str]]](lambda: ([], []))
    for side, jobs in enumerate((gone, added)):
        for name, definition in jobs.items():
            groups[getattr(definition, digest)][side].append(name)
    pairs = {old[0]: new[0] for old, new in groups.values() if len(old) == len(new) == 1}
    for old, new in pairs.items():
        del gone[old], added[new]
    return pairs


def _keep_copies_paused(
    ledger: Ledger,
    known: Mapping[str, Definition],
    current: Mapping[str, Definition],
    added: Mapping[str, Definition],
) -> None:
    """A paused job's work may move to a new name while its old name is given to other work."""
    paused = ledger.jobs.paused() & known.keys() & current.keys() if added else ()
    moved = {known[name].work: name for name in paused if known[name].work != current[name].work}
    for new, definition in added.items():
        if old := moved.get(definition.work):
            ledger.jobs.set_paused([new], True)
            text = f"it has the work that {old} had when that was paused, so both are paused."
            ledger.notices.post(f"paused:{new}", new, f"{text} {_resume(new, old)}")


def _resume(*names: str) -> str:
    return f"{' or '.join(f'`duly resume {name}`' for name in names)} ends that."


def _ask_if_renamed(ledger: Ledger, old: str, added: list[str], *, is_only_one: bool) -> None:
    """One job has gone and others have come, and there is no telling whether one of them is it."""
    is_paused = old in ledger.jobs.paused()
    if not (is_paused or ledger.renames.has_kept(old)):
        return
    text = (
        f"it left beat/ as {', '.join(added[:3])} came. If that is a rename, `duly rename {old} "
        f"{added[0] if len(added) == 1 else 'NEW'}` moves its history, pause, spend and state."
    )
    if is_paused and is_only_one:
        ledger.jobs.set_paused(added, True)
        text += f" {added[0]} is paused, as {old} was, until `duly resume {added[0]}`."
    ledger.notices.post(f"renamed:{old}", old, text)


def _tell_of_blank_files(
    ledger: Ledger, gone: Mapping[str, Definition], blank: set[str], restored: set[str]
) -> None:
    """A file that loses several jobs and all its text at once was most likely saved badly."""
    for file in ledger.notices.names("blank:") & restored:
        ledger.notices.recover(f"blank:{file}", file, "its jobs are back")
    for file, count in Counter(x.source for x in gone.values() if x.source in blank).items():
        if count > 1:
            text = f"it is empty now, so its {count:,} jobs no longer run."
            ledger.notices.post(f"blank:{file}", file, f"{text} Restore it, unless you meant that.")


def _digest(options: object) -> str:
    return hashlib.sha256(to_json(options, inf_nan_mode="strings")).hexdigest()[:16]
