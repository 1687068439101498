"""Several workers at once: locks, limits, queues and deploys."""

import os
from itertools import accumulate

from duly.ledger import keys
from support import until


def most_at_once(site, key=""):
    changes = [
        (at, by)
        for name, by in (("in", 1), ("out", -1))
        for _, at, k in site.marks(name)
        if k == key
    ]
    return max(accumulate(by for _, by in sorted(changes)))


def test_a_lock_has_one_holder_at_a_time_and_is_granted_in_order(site):
    site.flows("""
        @step(lock="shop")
        def first(n):
            mark("in")
            hold("go")
            mark("out")
            return current_run().lock_token

        @step(lock="shop")
        async def second(n):
            mark("in")
            await asyncio.sleep(0.02)
            mark("out")
            return current_run().lock_token
    """)
    site.worker("-c2"), site.worker("-c2")
    script = """if True:
        from flows.main import *
        from duly.celery.app import current_engine
        for n in range(12):
            run = (second if n % 2 else first).delay(n).id
            while current_engine().ledger.runs.get(run)["state"] == "queued":
                time.sleep(0.01)
    """
    site.python("-c", script)
    assert site.runs()[-1].reason == "waiting for the lock shop"
    site.release("go")
    tokens = [site.wait(run.id).output for run in site.runs()]
    assert (tokens, most_at_once(site)) == (sorted(set(tokens)), 1)


def test_a_saturated_key_keeps_to_its_limit_and_holds_up_no_other(site):
    site.flows("""
        @step(concurrency=2, key="{tenant}")
        def serve(tenant):
            mark("in", tenant)
            hold(tenant)
            mark("out", tenant)

        main = flow("main", each(serve.s()))
    """)
    site.worker("-c2"), site.worker("-c2")
    site.release("small")
    big = site.call("main", ["big"] * 300)
    site.wait(site.call("main", ["small"] * 3))
    site.release("big")
    site.wait(big)
    assert most_at_once(site, "big") == 2


def test_a_step_waits_visibly_for_a_worker_on_its_queue(site):
    site.flows("""
        plan = step(lambda: os.getpid(), name="plan")
        render = step(lambda _: os.getpid(), name="render", queue="gpu")
        main = flow("main", plan.s() | render.s())
    """)
    plain = site.worker()
    run = site.call("main")
    until(lambda: "knows render on the queue 'gpu'" in (site.show(run).reason or ""))
    assert "no worker knows render" in site.duly("status", status=1).stdout
    gpu = site.worker("-Q", "gpu")
    assert [site.owner(each.output) for each in site.wait(run).steps] == [plain, gpu]


def test_a_run_in_flight_keeps_its_graph_and_an_old_worker_leaves_new_steps_alone(site):
    old = 'a = step(lambda _=0: "a", name="a")\nb = step(lambda _: "b", name="b")\n'
    site.flows(old + 'main = flow("main", a.s() | wait_for("go") | b.s())')
    site.worker()
    before = site.call("main")
    site.flows(old + 'c = step(lambda _: "c", name="c")\nmain = flow("main", a.s() | c.s())')
    after = site.call("main")
    until(lambda: "a worker that knows c" in (site.show(after).reason or ""))
    site.worker()
    site.duly("emit", "go")
    assert [site.wait(run).output for run in (before, after)] == ["b", "c"]


def test_with_one_executor_a_parent_that_waits_for_its_child_finishes(site):
    site.flows("""
        double = step(lambda x: 2 * x, name="double")
        child = flow("child", double.s() | sleep(0.1) | double.s())
        main = flow("main", double.s() | child.s() | double.s())
    """)
    site.worker("-c1")
    assert site.wait(site.call("main", 1)).output == 16


def test_a_default_worker_rests_with_one_executor_and_takes_on_more_for_a_backlog(site):
    site.flows("""
        @step
        def brief(_):
            mark("in")
            time.sleep(0 if Path("go").exists() else 0.01)

        main = flow("main", each(brief.s()))
    """)
    site.worker()
    assert len(site.ledger.connection.call("ZRANGE", keys.LEASES, 0, -1)) <= 2  # and the event loop
    run = site.call("main", [0] * 3000)
    until(lambda: len({pid for pid, *_ in site.marks("in")}) >= min(2, os.cpu_count()))
    site.release("go")
    site.wait(run)


def test_one_slow_step_on_a_large_host_brings_one_spare_executor_and_not_one_a_core(site):
    site.flows("""
        import celery.worker.worker

        celery.worker.worker.cpu_count = lambda: 12
        main = flow("main", step(lambda: time.sleep(1), name="slow").s())
    """)
    worker = site.worker()
    site.wait(site.call("main"))
    assert "concurrency: 12" in worker.log.read_text()
    assert (
        len(site.ledger.connection.call("ZRANGE", keys.LEASES, 0, -1)) <= 3
    )  # with the event loop


def test_slow_steps_do_not_hold_up_the_rest_on_a_default_worker(site):
    site.flows(
        'main = flow("main", each(step(lambda _: (mark("in"), hold("go")), name="slow").s()))'
    )
    site.worker()
    run = site.call("main", [0] * 10)
    until(lambda: len(site.marks("in")) == 10)
    site.release("go")
    site.wait(run)
