"""An agent's change to a job, as a run of two nodes: an approval, and a step that applies it.

So it is an ordinary inbox item, which outlives any crash and can be answered from anywhere.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pydantic_core import to_json

from duly.api import previews
from duly.api.caller import Caller
from duly.api.operation import Operation
from duly.api.steps import Change, apply
from duly.config.workspace import host_name
from duly.errors import Conflict, InvalidValue
from duly.graph import Graph, Node
from duly.ledger import NewRun, notices
from duly.operations import audit
from duly.secrets import redact_value

NAME = "duly.proposal"  # of the runs
_WAIT, _MOST_OPEN, _MOST_CHARACTERS = 7 * 86_400, 20, 20_000


@dataclass
class Proposal:
    run: str
    item: str  # its id in the inbox
    state: str
    draft: str  # what the person is shown


def propose(caller: Caller, operation: Operation, arguments: Mapping[str, Any]) -> Proposal:
    name, engine, ledger = (
        caller.check_name(arguments["name"]),
        caller.deployment.engine,
        caller.ledger,
    )
    # A person must be able to read all that they approve, and a secret would be hidden from them.
    if len(to_json(arguments)) > _MOST_CHARACTERS:
        raise InvalidValue(f"It is over {_MOST_CHARACTERS:,} characters. Put long text in a file.")
    if redact_value(arguments) != arguments:
        raise InvalidValue("It has a secret in it. Put that in .env, and use its name.")
    preview = previews.of(caller.deployment, operation.name, arguments)
    change = Change(
        operation=operation.name,
        arguments=dict(arguments),
        before=preview.before,
        after=preview.after,
        by=caller.grant.name,
    )
    tags = {"job": name, "change": hashlib.sha256(to_json(change)).hexdigest()[:16]}
    waiting = list(islice(ledger.history.runs(NAME, "waiting"), _MOST_OPEN))
    if not (run := next((x["id"] for x in waiting if x.get("tags") == tags), None)):
        if len(waiting) == _MOST_OPEN:
            raise Conflict(f"{_MOST_OPEN} proposals wait already. Ask a person to answer those.")
        question = f"{change.by} proposes to {preview.verb} the job {name}. Apply it?"
        chain = [
            Node("approval", text=question, timeout=_WAIT),
            Node("step", apply.name, kwargs={"change": vars(change)}, host="preferred"),
        ]
        new_run = NewRun(NAME, Graph(engine.bind(chain, None)), to_json([[preview.text], {}]))
        new_run.tags, new_run.host = tags, host_name(caller.deployment.workspace)
        run = ledger.runs.submit(new_run)
        audit.record(ledger, "job.propose", name, run, preview.verb)
    state = "Nothing has changed yet. It waits for a person's approval."
    return Proposal(run, notices.item_id(run, "0"), state, preview.text)
