"""Async steps share an event loop, and must not suffer for one another."""

import os
import signal

import pytest

from support import alive, until

BYSTANDER = """
@step(max_crashes=1)
async def bystander(_=None):
    mark("bystander")
    while not Path("go").exists():
        await asyncio.sleep(0.05)

waiting = flow("waiting", bystander.s())
"""


@pytest.mark.parametrize(
    "start", ["main.delay(range_).get()", "[r.get() for r in [meet.delay(n) for n in range_]]"]
)
def test_500_steps_wait_at_the_same_time_in_one_run_or_in_500(site, start):
    site.flows("""
        arrived = set()

        @step(time_limit=40)
        async def meet(n):
            arrived.add(n)
            while len(arrived) < 500:
                await asyncio.sleep(0.05)
            return n

        main = flow("main", each(meet.s()))
    """)
    site.worker()
    script = f"from flows.main import *; range_ = list(range(500)); assert {start} == range_"
    site.python("-c", script)


def test_a_limit_cancels_one_step_and_its_subprocess_and_leaves_the_loop_alone(site):
    site.flows(
        BYSTANDER
        + """
@step(time_limit=1)
async def slow():
    child = await asyncio.create_subprocess_exec("sleep", "600")
    mark("child", child.pid)
    await child.wait()

main = flow("main", slow.s())
"""
    )
    site.worker()
    other = site.call("waiting")
    assert "TimeLimitExceeded" in site.wait(site.call("main"), "failed").error
    assert not alive(site.marks("child")[0][2])
    site.release("go")
    assert site.wait(other).steps[0].attempts == 1


@pytest.mark.parametrize(
    "misdeed",
    [
        "time.sleep(600)",
        "await asyncio.to_thread(time.sleep, 600)",
        "while True:\n        try: await asyncio.sleep(600)\n        except BaseException: pass",
    ],
    ids=["blocks the loop", "leaves a thread", "refuses to be cancelled"],
)
def test_when_the_loop_must_be_killed_its_bystanders_lose_nothing(site, misdeed):
    site.flows(
        BYSTANDER
        + f"""
@step(time_limit=1)
async def rogue():
    mark("rogue")
    {misdeed}

main = flow("main", rogue.s())
"""
    )
    site.worker()
    other = site.call("waiting")
    until(lambda: site.marks("bystander"))
    assert "TimeLimitExceeded" in site.wait(site.call("main"), "failed").error
    site.release("go")
    assert [each.state for each in site.wait(other).steps[0].history] == [
        "interrupted",
        "succeeded",
    ]
    [(pid, _, _)] = site.marks("rogue")
    assert not alive(pid)


def test_a_step_that_crashes_the_loop_leaves_it_at_once_and_costs_the_others_nothing(site):
    site.flows(
        BYSTANDER
        + """
@step(max_crashes=3)
async def rogue():
    await asyncio.sleep(0.01)
    os.kill(os.getpid(), signal.SIGSEGV)

main = flow("main", rogue.s())
"""
    )
    site.worker()
    other = site.call("waiting")
    until(lambda: site.marks("bystander"))
    assert "3 times" in site.wait(site.call("main"), "failed").error
    site.release("go")
    assert site.wait(other).steps[0].attempts == 2


CROWD = """
@step(max_crashes={})
async def bystander(n):
    mark("bystander")
    while not Path("go").exists():
        await asyncio.sleep(0.2)

crowd = flow("crowd", each(bystander.s()))
"""


@pytest.mark.parametrize("max_crashes", [2, 5])
def test_a_crash_that_cannot_be_traced_still_fails_only_the_step_at_fault(site, max_crashes):
    site.flows(
        CROWD.format(max_crashes)
        + f"""
@step(max_crashes={max_crashes})
async def rogue():
    await asyncio.to_thread(lambda: (time.sleep(0.3), os.kill(os.getpid(), signal.SIGSEGV)))

main = flow("main", rogue.s())
"""
    )
    site.worker()
    other = site.call("crowd", [0])
    until(lambda: site.marks("bystander"))
    assert "SIGSEGV" in site.wait(site.call("main"), "failed").error
    site.release("go")
    site.wait(other)


def test_steps_whose_loop_is_killed_again_and_again_from_outside_keep_running_together(site):
    site.flows(CROWD.format(5))
    site.worker("-c", "2")
    run = site.call("crowd", list(range(10)))
    until(lambda: len(site.marks("bystander")) == 10)
    for _ in range(3):
        starts = site.marks("bystander")
        os.kill(starts[-1][0], signal.SIGKILL)
        until(lambda starts=starts: len(site.marks("bystander")) == len(starts) + 10)
    site.release("go")
    site.wait(run)


def test_a_step_is_not_timed_out_for_another_that_blocked_its_loop(site):
    site.flows("""
        @step(time_limit=2)
        async def brief():
            await asyncio.sleep(0.5)

        @step
        async def blocker():
            await asyncio.sleep(0.1)
            hold("go")

        main = flow("main", group(brief.s(), blocker.s()))
    """)
    site.worker()
    run = site.call("main")
    until(lambda: site.show(run).steps[0].state == "succeeded")
    site.release("go")
    site.wait(run)


def test_steps_that_ask_for_threads_block_at_the_same_time_and_keep_their_time_limits(site):
    site.flows("""
        import threading
        from duly import perform

        together = threading.Barrier(100)

        @step(threads=True)
        def call(n: int) -> int:
            together.wait(50)
            print("call", n)
            return current_run().checkpoint("double", lambda: 2 * n)

        @step(threads=True, time_limit=0.2)
        def hang() -> None:
            time.sleep(600)

        @flow("main")
        def main() -> int:
            return sum(perform(each(call.s()), list(range(100))))
    """)
    site.worker()
    run = site.wait(site.call("main"))
    assert run.output == 9900 and "call 99" in site.duly("logs", run.id).stdout
    assert "TimeLimitExceeded" in site.wait(site.call("flows.main.hang"), "failed").error


def test_a_default_pool_grows_past_its_cores_for_short_steps_that_wait(site):
    site.flows("""
        @step
        def query(n: int) -> None:
            mark("query")
            time.sleep(0.005)

        main = flow("main", each(query.s()))
    """)
    site.worker()
    site.call("main", list(range(15_000)))
    until(lambda: len({pid for pid, *_ in site.marks("query")}) >= 8)
