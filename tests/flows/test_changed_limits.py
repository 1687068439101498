"""A limit that is changed, added or removed holds for the runs that are queued already."""

from datetime import timedelta

import pytest
from celery import group

from duly import flow, sleep, step
from duly.graph import Graph, Node
from duly.ledger.work import ExecutorClient


def starts(kit, define, before, after):
    """Queue six runs under one limit, and return the second at which each starts under another."""
    began, seen = kit.now, []

    def work(account):
        seen.append(round((kit.now - began).total_seconds()))

    old = define(work, before)
    for _ in range(6):
        old.delay("shop")
    kit.now += timedelta(milliseconds=1)
    define(work, after)
    kit.settle()
    return seen


def on_the_flow(work, options):
    return flow("limited", step(work, name="work").s() | sleep(10), **options)


def on_the_step(work, options):
    return step(work, name="work", **options)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({"concurrency": 1}, {"concurrency": 3}, [0, 0, 0, 10, 10, 10]),
        ({"concurrency": 1}, {}, [0] * 6),
        ({}, {"concurrency": 2}, [0, 0, 10, 10, 20, 20]),
        ({"concurrency": 2}, {"concurrency": 1}, [0, 0, 10, 20, 30, 40]),
    ],
)
def test_a_flows_concurrency(kit, before, after, expected):
    assert starts(kit, on_the_flow, before, after) == expected


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({"rate_limit": "1/h"}, {"rate_limit": "2/m"}, [0, 0, 60, 60, 120, 120]),
        ({"rate_limit": "100/s"}, {"rate_limit": "3/m"}, [0, 0, 0, 60, 60, 60]),
        ({}, {"rate_limit": "3/m", "key": "{account}"}, [0, 0, 0, 60, 60, 60]),
    ],
)
def test_a_steps_rate(kit, before, after, expected):
    assert starts(kit, on_the_step, before, after) == expected


@pytest.mark.parametrize("before", [{}, {"rate_limit": "100/s"}])
def test_a_flow_that_starts_with_a_group_meets_its_new_limit(kit, before):
    def with_a_group(work, options):
        first = group(step(work, name="work").s(), step(lambda _: 1, name="other").s())
        return flow("limited", first | sleep(10), **options)

    assert starts(kit, with_a_group, before, before | {"concurrency": 2}) == [0, 0, 10, 10, 20, 20]


def test_a_retried_run_has_the_long_lease_of_its_lock(kit):
    work = step(lambda: 1, name="work")
    new_run = kit.engine.prepare_run(flow("books", work.s(), lock="books"), [], {})
    new_run.graph = Graph([*new_run.graph.chain, Node("milestone")])
    run = kit.ledger.runs.submit(new_run)
    assert kit.show(run).state == "succeeded" and kit.ledger.runs.retry(run, ["work"])
    client = ExecutorClient(kit.ledger.connection, kit.ledger.values, "other#1", ["celery|work"])
    client.register({})
    assert [claim.exclusive for claim in client.exchange([], capacity=1)] == [True]
