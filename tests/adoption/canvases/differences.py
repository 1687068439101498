"""Where duly differs from Celery on purpose. docs/celery.md lists each under the same name.

A difference excuses only the canvases that have its shape, and only in its own respect.
"""

import json
import re

from celery import Celery

from adoption.canvases import work
from adoption.canvases.shapes import build

_TASKS = work.define(Celery(set_as_current=False).task, "shape", shared=False)


def explain(call, celery, duly):
    """Name the differences that account for two outcomes. Return None if they do not."""
    if celery == duly:
        return []
    source, args, kwargs = call
    parts = list(_walk(build(source, _TASKS)))
    nested = ["A group inside a group"] * any(map(_nests_a_group, parts))
    if "error" in duly:
        return _explain_failure(parts, celery, duly)
    if "value" in celery:
        blinds = dict.fromkeys(nested, _members_only)
        if kwargs and any(map(_opens_with_a_chord, parts)):
            blinds["Keyword arguments for a chord in a chain"] = _without_the_keyword
        if names := _equal_but_for(blinds, celery["value"], duly["value"]):
            return names
    elif celery["error"] != "TimeoutError":
        return None
    # On these Celery hangs, or runs tasks with the wrong values: there is nothing left to compare.
    if (args or kwargs) and any(map(_is_a_chain_of_one_group, parts)):
        return ["A chain of one group"]
    if any(map(_goes_on_from_an_open_chord, parts)):
        return ["A chord that ends in a group"]
    return nested if nested and "error" in celery else None


def _equal_but_for(blinds, theirs, ours):
    for names in (*([name] for name in blinds), list(blinds)):
        pair = theirs, ours
        for name in names:
            pair = tuple(map(blinds[name], pair))
        if pair[0] == pair[1]:
            return names
    return None


def _explain_failure(parts, celery, duly):
    failing = {str(part.kwargs["n"]) for part in parts if part.task == "shape.fail"}
    if duly["error"] != "ValueError" or duly["message"] not in failing:
        return None
    unheard = any(x.task == "celery.chord" and _is_empty(x.body) for x in parts)
    if celery.get("error") == "TimeoutError" or ("value" in celery and unheard):
        return ["A failure that Celery never reports"]
    if celery.get("error") not in ("ChordError", "ValueError"):
        return None
    theirs = re.findall(r"\d+", celery["message"])[-1]
    names = ["A failure in a chord's header"] * (celery["error"] == "ChordError")
    return names + ["Several failures"] * (theirs != duly["message"]) if theirs in failing else None


def _members(canvas):
    members = canvas.kwargs.get("tasks", canvas.kwargs.get("header", ()))
    return list(getattr(members, "tasks", members))


def _replacement(canvas):
    source = canvas.kwargs.get("source")
    return [build(source, _TASKS)] if source else []


def _walk(canvas):
    yield canvas
    body = [canvas.body] if canvas.task == "celery.chord" else []
    for part in (*_members(canvas), *body, *_replacement(canvas)):
        yield from _walk(part)


def _is_empty(canvas):
    return canvas.task in ("celery.group", "celery.chain") and all(map(_is_empty, _members(canvas)))


def _nests_a_group(canvas):
    return canvas.task != "celery.chain" and any(map(_ends_in_a_group, _members(canvas)))


def _is_a_chain_of_one_group(canvas):
    parts = [part for part in _members(canvas) if not _is_empty(part)]
    return canvas.task == "celery.chain" and [part.task for part in parts] == ["celery.group"]


def _opens_with_a_chord(canvas):
    return canvas.task == "celery.chain" and any(
        first.task in ("celery.chord", "celery.group", "celery.chain")
        for first in _members(canvas)[:1]
    )


def _goes_on_from_an_open_chord(canvas):
    followed = _members(canvas)[:-1] if canvas.task == "celery.chain" else _replacement(canvas)
    return any(
        part.task == "celery.chord" and _ends_in_a_group(part)
        for each in followed
        for part in _walk(each)
    )


def _ends_in_a_group(canvas):
    if canvas.task == "celery.chord":
        return _ends_in_a_group(canvas.body)
    last = _members(canvas)[-1:] if canvas.task == "celery.chain" else []
    return canvas.task == "celery.group" or any(map(_ends_in_a_group, last))


def _without_the_keyword(value):
    """The run's keyword is `k`, which also hides any `k` that a signature has of its own."""
    if isinstance(value, dict):
        return {key: _without_the_keyword(inner) for key, inner in value.items() if key != "k"}
    return list(map(_without_the_keyword, value)) if isinstance(value, list) else value


def _members_only(value):
    """Forget the order and the nesting of lists, but not of a task's arguments."""
    if isinstance(value, dict):
        return value | {"args": list(map(_members_only, value["args"]))}
    if not isinstance(value, list):
        return value
    parts = map(_members_only, value)
    flat = [item for part in parts for item in (part if isinstance(part, list) else [part])]
    return sorted(flat, key=lambda item: json.dumps(item, sort_keys=True))
