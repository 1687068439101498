"""Function flows on real workers."""

import signal

import pytest

from support import alive, until

FLOWS = """
    @step
    def add(n: int) -> int:
        return n + 1

    @step
    def marked(n: int) -> int:
        mark("marked", n)
        return n

    @step
    async def twice(n: int) -> int:
        return 2 * n

    @step
    def endless():
        try:
            mark("endless")
            hold("never")
        finally:
            mark("stopped")

    @flow("loop")
    def loop(calls: int) -> int:
        mark("loop")
        count = 0
        while count < calls:
            count = add(count)
        return count

    @flow("crashing")
    async def crashing() -> int:
        total = sum(await asyncio.gather(*map(twice, range(4))))
        marked(1)
        if not Path("crashed").exists():
            Path("crashed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return total + marked(2) + loop(3)

    @flow("race")
    def race() -> str:
        return perform(first(slow=endless.s(), stop=wait_for("stop")))[0]

    @flow("guarded")
    async def guarded(n: int) -> int:
        mark("guarded")
        try:
            await asyncio.gather(aperform(wait_for("go")))
        finally:
            mark("finally", n)
        return n
"""


def test_one_executor_runs_loops_children_and_races_and_survives_a_crash(site):
    site.env["DULY_MAX_WAITING_FUNCTIONS"] = "4"
    site.flows(FLOWS)
    site.worker("-c", "1")
    assert site.ledger.runs.wait(site.call("loop", 500), 60)["output"] == "500"
    assert len(site.marks("loop")) == 1

    assert site.wait(site.call("crashing")).output == 17
    assert [detail for *_, detail in site.marks("marked")] == ["1", "2"]

    race = site.call("race")
    until(lambda: site.marks("endless"))
    site.ledger.runs.emit("stop", b"null")
    assert site.wait(race).output == "stop"
    until(lambda: site.marks("stopped"))
    until(lambda: not site.ledger.connection.call("EXISTS", "duly:cancelling"))

    # An executor that holds too many waiting functions is replaced, and none of them notices.
    code = "import workers, flows.main as x; print(*map(x.guarded.delay, range(6)))"
    started = site.python("-c", code).stdout.split()
    until(lambda: all(site.show(run).state == "waiting" for run in started))
    until(lambda: not alive(site.marks("guarded")[0][0]))
    assert site.marks("finally") == []


@pytest.mark.parametrize("pool", ["threads", "prefork"])
def test_a_waiting_function_is_left_alone_when_one_of_celerys_pools_shuts_down(site, pool):
    site.flows(FLOWS)
    worker = site.worker("-P", pool, "-c", "1")
    run = site.call("guarded", 1)
    assert site.wait(site.call("loop", 50)).output == 50
    until(lambda: site.show(run).state == "waiting")
    worker.send_signal(signal.SIGTERM)
    worker.wait(60)
    assert site.marks("finally") == []
