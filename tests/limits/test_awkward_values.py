"""Whatever a public argument is given, the run ends or the call is refused, and no other run is hurt."""

import json
import math
from contextlib import suppress
from datetime import UTC, datetime

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from pydantic_core import to_json

from duly import (
    Skip,
    approval,
    branch,
    current_run,
    each,
    flow,
    record_spend,
    sleep,
    step,
    wait_for,
)
from duly.celery.backend import result_of
from duly.errors import DulyError
from duly.ledger import repairs
from duly.operations import inbox, runs


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


class Big(int):
    def __repr__(self):  # Python refuses to print it
        return "10**5000"


EDGES = [math.inf, -math.inf, math.nan, 1e308, 1e15, 10**30, 10**400, Big(10**5000), -1, 0, 1e-320]
EDGES += [
    "",
    " ",
    "\0",
    "a\0b",
    "\ud800",
    "x" * 20_000,
    "a b\n",
    "{",
    "@value:x",
    "$[",
    "*1:0",
    "%s",
]
EDGES += [[], {}, None, True, b"\xff", nested(140), nested(230), {"\ud800": 1}, {"\0": math.nan}]
EDGES += [datetime.max.replace(tzinfo=UTC), datetime.min.replace(tzinfo=UTC)]
SCALARS = st.floats() | st.integers() | st.text(st.characters(), max_size=5)
AWKWARD = st.recursive(SCALARS, lambda x: st.lists(x) | st.dictionaries(st.text(), x), max_leaves=4)


def echo(**options):
    return step(lambda value=None, *more: value, name="echo", **options)


def inside(call, **options):
    return step(lambda: call(current_run()), name="inside", **options).delay()


def raising(error):
    raise error


def retrying(**options):
    return step(lambda self: self.retry(max_retries=1, **options), name="again", bind=True).delay()


def started(canvas, value=1, **options):
    return flow("subject", canvas, **options).delay(value)


def answered(kit, **answer):
    run = started(approval())
    kit.settle()
    inbox.decide(kit, inbox.find(kit.ledger, run.id), **{"approved": True} | answer)
    return run


def slowed(error, seconds):
    error.retry_after = seconds
    return error


USES = {
    **{
        f"apply_async {name}": lambda kit, x, name=name: echo().apply_async(**{name: x})
        for name in ("countdown", "eta", "expires", "priority", "task_id", "queue")
    },
    **{
        f"step {name}": lambda kit, x, name=name: echo(**{name: x}).delay()
        for name in ("lock", "concurrency", "rate_limit", "priority", "max_crashes", "time_limit")
    },
    **{
        f"set {name}": lambda kit, x, name=name: started(echo().s().set(**{name: x}))
        for name in ("countdown", "eta", "expires", "lock")
    },
    "input": lambda kit, x: echo().delay(x),
    "output": lambda kit, x: started(step(lambda _: x, name="give").s() | echo().s()),
    "argument": lambda kit, x: started(echo().s(x)),
    "lock key": lambda kit, x: started(step(lambda key: 1, name="keyed", lock="{key}").s(), x),
    "flow key": lambda kit, x: started(echo().s(), x, concurrency=1, key="{value}"),
    "items": lambda kit, x: started(each(echo().s()), [x]),
    "each limit": lambda kit, x: started(each(echo().s(), limit=x), [1, 2]),
    "each batch": lambda kit, x: started(each(echo().s(), batch=x), [1, 2]),
    "branch": lambda kit, x: started(branch(echo().s(), {"a": echo().s()}, echo().s()), x),
    "sleep": lambda kit, x: started(sleep(x)),
    "event name": lambda kit, x: started(wait_for(x, timeout=1)),
    "event key": lambda kit, x: started(wait_for("paid:{value}", timeout=1), x),
    "event timeout": lambda kit, x: started(wait_for("never", timeout=x)),
    "event default": lambda kit, x: started(wait_for("never", timeout=1, default=x)),
    "emit name": lambda kit, x: kit.emit(x),
    "emit payload": lambda kit, x: (kit.emit("now", x), started(wait_for("now", timeout=1)))[1],
    "question": lambda kit, x: started(approval(x, timeout=1)),
    "edit": lambda kit, x: answered(kit, edit=x),
    "note": lambda kit, x: answered(kit, approved=False, note=x if isinstance(x, str) else None),
    "cancel": lambda kit, x: kit.ledger.runs.cancel(
        echo().delay().id, x if isinstance(x, str) else ""
    ),
    "progress": lambda kit, x: inside(lambda run: run.progress(x, x, x)),
    "state key": lambda kit, x: inside(lambda run: run.state.update({x: 1})),
    "state value": lambda kit, x: inside(lambda run: run.state.update(key=x)),
    "checkpoint key": lambda kit, x: inside(lambda run: run.checkpoint(x, int)),
    "checkpoint value": lambda kit, x: inside(lambda run: run.checkpoint(1, lambda: x)),
    "once key": lambda kit, x: inside(lambda run: run.once(x, int)),
    "once value": lambda kit, x: inside(lambda run: run.once(run.key, lambda: x)),
    "spend": lambda kit, x: inside(lambda run: record_spend(x, "a")),
    "spent on": lambda kit, x: inside(lambda run: record_spend(1, x)),
    "print": lambda kit, x: inside(lambda run: print(x)),
    "skip": lambda kit, x: inside(lambda run: raising(Skip(x))),
    "error": lambda kit, x: inside(lambda run: raising(ValueError(x))),
    "retry_after": lambda kit, x: inside(
        lambda run: raising(slowed(OSError(), x)), autoretry_for=(OSError,), max_retries=1
    ),
    "retry countdown": lambda kit, x: retrying(countdown=x),
    "retry eta": lambda kit, x: retrying(eta=x),
}


def with_edges(test):
    for edge in EDGES:
        test = example(value=edge)(test)
    return test


@pytest.mark.parametrize("use", USES)
@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=8,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(value=AWKWARD)
@with_edges
def test_an_awkward_value_strands_no_run_and_can_be_shown(kit, use, value):
    kit.ledger.connection.call("FLUSHDB")
    kit.now = datetime(2027, 3, 1, tzinfo=UTC)
    bystander = step(lambda: 7, name="bystander").delay()
    with suppress(DulyError):
        USES[use](kit, value)
    kit.advance("1h")
    assert kit.show(bystander.id, settle=False).output == 7
    assert repairs.inspect(kit.ledger.connection, 10) == ({}, True)
    for record in kit.ledger.history.runs():
        run = runs.show(kit.ledger, record["id"])[0]
        assert json.loads(to_json(run))["id"] == run.id
        assert run.state not in ("running", "queued") and "LedgerFault" not in (run.error or "")
        if run.state == "failed":
            with pytest.raises(Exception):  # noqa: B017
                result_of(kit.engine, run.id).get()
