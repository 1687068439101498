"""The functions in every canvas. A result spells out all that led to it, so no slip can hide."""

import json
import sys

from adoption.canvases.shapes import build


def echo(*args, **kwargs):
    return {"args": args, **kwargs}


def fail(*args, n, **kwargs):
    raise ValueError(n)


def define(decorator, kind, **options):
    """Make the functions tasks with `decorator`, and return them by name."""

    def become(self, *args, source, **kwargs):
        canvas = build(source, tasks)
        raise self.replace(tasks["echo"].si(*args) | canvas if args else canvas)

    def task(function, bind=False):
        return decorator(name=f"{kind}.{function.__name__}", bind=bind, **options)(function)

    tasks = {"echo": task(echo), "fail": task(fail), "become": task(become, bind=True)}
    return tasks


def outcome(get):
    """Return what `get` returns or raises, as data."""
    try:
        return {"value": get()}
    except Exception as error:
        return {"error": type(error).__name__, "message": str(error)}


def serve(run):
    """Read a list of calls from standard input, and print what `run` makes of them."""
    json.dump(run(json.load(sys.stdin)), sys.stdout)
