"""Random canvases give the same results on stock Celery and on duly, each on a real worker.

To explore: CANVAS_SEEDS=1000:6000 pytest tests/adoption/test_differential.py -s --timeout 0
"""

import json
import os
from collections import Counter
from pathlib import Path

import pytest

from adoption.canvases.differences import explain
from adoption.canvases.shapes import random_call

SEEDS = range(*map(int, os.environ.get("CANVAS_SEEDS", "0:250").split(":")))
AT_ONCE = 500
TESTS = Path(__file__).parents[1]


def echo(*args, **kwargs):
    return {"args": list(args), **kwargs}


# For each deliberate difference: a canvas, Celery's value or error, and duly's.
EXAMPLES = {
    "A group inside a group": (
        "chord([echo.si(1), group(echo.si(2), echo.si(3))], echo.s())",
        echo([echo(1), echo(3), echo(2)]),
        echo([echo(1), echo(2), echo(3)]),
    ),
    "Keyword arguments for a chord in a chain": (
        "chain(chord([echo.s(1)], echo.s()), echo.s())",
        echo(echo([echo(1)])),
        echo(echo([echo(1, k="z")])),
    ),
    "A chain of one group": (
        "chain(group(echo.s(1), echo.s(2)))",
        [echo(1), echo(2)],
        [echo(1, k="z"), echo(2, k="z")],
    ),
    "`chunks` inside a canvas": (
        "echo.chunks([(1,), (2,), (3,)], 2) | echo.s()",
        "EncodeError",
        echo([[echo(1), echo(2)], [echo(3)]]),
    ),
    "A chord that ends in a group": (
        "become.si(source='chord([echo.si(1)], group(echo.si(2), echo.si(3)))')",
        "TimeoutError",
        [echo(2), echo(3)],
    ),
    "A failure that Celery never reports": (
        "fail.s(n=1) | echo.s() | group(echo.s(), echo.s())",
        "TimeoutError",
        "ValueError",
    ),
    "A failure in a chord's header": (
        "chord([chord([fail.s(n=1)], echo.s())], echo.s())",
        "ChordError",
        "ValueError",
    ),
    "Several failures": ("group(fail.s(n=1), fail.s(n=2))", "ValueError", "ValueError"),
}


@pytest.fixture(scope="module")
def race(shared_site):
    """Run calls on both engines. Gives Celery's outcome, and duly's with tasks and with steps."""
    site = shared_site
    site.env |= {"STOCK_URL": site.server.url.removesuffix("0") + "1", "PYTHONPATH": str(TESTS)}
    alone = ["-P", "solo", "--without-mingle", "--without-gossip"]
    site.spawn("celery", "-A", "adoption.canvases.stock", "worker", *alone)
    site.worker("-c2", app="adoption.canvases.durable")

    def race(calls):
        for first in range(0, len(calls), AT_ONCE):
            text = json.dumps(calls[first : first + AT_ONCE])
            stock, durable = (
                json.loads(site.python("-m", f"adoption.canvases.{engine}", input=text).stdout)
                for engine in ("stock", "durable")
            )
            yield from zip(stock, durable["tasks"], durable["steps"], strict=True)

    return race


def test_random_canvases_give_the_results_that_stock_celery_gives(race):
    calls = [random_call(seed) for seed in SEEDS]
    tally, unexplained = Counter(), []
    for call, (celery, tasks, steps) in zip(calls, race(calls), strict=True):
        names = [explain(call, celery, duly) for duly in (tasks, steps)]
        if None in names or ("value" in tasks and tasks != steps):
            unexplained.append({"call": call, "celery": celery, "tasks": tasks, "steps": steps})
        else:
            tally.update(names[0] or ["equal"])
    print(tally)
    unexplained.sort(key=lambda case: len(case["call"][0]))
    assert not unexplained, "\n".join(map(json.dumps, unexplained))
    assert tally.keys() <= {"equal", *EXAMPLES}
    assert tally["equal"] > 0.8 * len(calls)


def test_each_deliberate_difference_is_still_one(race):
    calls = [(source, [], {"k": "z"}) for source, _, _ in EXAMPLES.values()]
    for name, outcomes in zip(EXAMPLES, race(calls), strict=True):
        _, celery, duly = EXAMPLES[name]
        assert [x.get("value", x.get("error")) for x in outcomes] == [celery, duly, duly], name


def test_the_docs_list_each_deliberate_difference():
    page = (TESTS.parent / "docs/celery.md").read_text()
    assert [name for name in EXAMPLES if f"| {name} |" not in page] == []
