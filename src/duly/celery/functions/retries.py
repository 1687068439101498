"""Works out how much of a function flow's past a retry keeps.

It keeps the results up to the first that must be had anew: the failure that ended the function, or
that of a call with a step that was undone, or that `--from` names. So a failure that the function
caught is replayed, and so is the order of its races.
"""

from duly.ledger import calls as recorded
from duly.ledger.records import Outcome, split_address
from duly.worker.attempt import Attempt


def rewind(attempt: Attempt, turn: str) -> Outcome:
    ledger, claim = attempt.context.ledger, attempt.claim
    run, steps = ledger.runs.get(claim.run), dict(ledger.history.steps(claim.run))
    own, redo = steps[claim.address], run.get("redo", {})
    calls = recorded.calls(ledger.connection, claim, range(own.get("calls", 0)))
    results = recorded.results(ledger.connection, claim, range(own.get("results", 0)))
    positions = {result["call"]: position for position, result in enumerate(results)}

    # A step is in a call's own frame, or in that of a canvas which a step of the call has returned.
    numbers = {call["frame"]: number for number, call in calls.items()}
    inside: dict[str, list[str]] = {}
    for address in steps:
        inside.setdefault(split_address(address)[0], []).append(address)
    kept, undoable = own.get("cause", len(results)), []
    for frame in (frames := list(numbers)):
        number = numbers[frame]
        for address in inside.get(frame, ()):
            step, (_, place, indices) = steps[address], split_address(address)
            if "cleanup" in step or step.get("generation") != calls[number].get("generation"):
                continue
            if "frame" in step:
                numbers[step["frame"]] = number
                frames.append(step["frame"])
            position = ledger.graphs.load(step["canvas"]).positions[place]
            if "undone" in step or position.node.name in redo or address in redo:
                kept = min(kept, positions.get(number, kept))
            elif position.undo is not None and step["state"] == "succeeded":
                undo = ".".join([f"{frame}{position.undo}", *indices])
                cleanup = {"address": undo, "input": step["output"], "undoes": address}
                undoable.append((positions.get(number, len(results)), step["ended"], cleanup))
    undoable.sort(key=lambda each: each[:2])
    return {
        "outcome": "rewind",
        "turn": turn,
        "seen": kept,
        "forgets": [number for number in calls if positions.get(number, kept) >= kept],
        "undo": [cleanup for at, _, cleanup in undoable if at < kept],
    }
