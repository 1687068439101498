"""Coroutines start runs and wait for them with no thread for each, on any number of event loops."""

import asyncio
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from textwrap import indent

import pytest
from celery import Celery
from celery.exceptions import TaskRevokedError, TimeoutError

from duly import step
from duly.celery.engine import Engine
from duly.errors import Conflict, InvalidValue, NotFound
from duly.ledger import Connection, Ledger
from duly.testing.kit import Kit
from support import until

FLOWS = """
    from duly import current_run, step

    @step(name="double")
    async def double(number: int) -> list[int]:
        assert number >= 0, "negative"
        return [number * 2] * (1000 if number == 7 else 1)

    @step(name="talk")
    def talk() -> str:
        for number in range(6):
            current_run().publish(number)
            if number == 2:
                hold("talk")
        return "said"
"""


@pytest.fixture
def client(site, monkeypatch):
    """This process as an application that has only the steps' signatures."""
    ledger = Ledger(Connection(site.server.url, retry_for=60))
    monkeypatch.setattr(Engine, "current", Engine(Celery(set_as_current=False), lambda: ledger))

    def double(number: int) -> list[int]: ...

    return step(double, name="double"), step(lambda: None, name="talk")


def channels(site):
    return len(site.ledger.connection.call("PUBSUB", "CHANNELS", "duly:done:*"))


def test_callers_on_several_loops_outlast_cancellations_and_a_restart(site, client):
    double, talk = client
    site.flows(FLOWS)
    threads, heard, said = threading.active_count(), [], talk.delay()

    async def call(number):
        return await (await double.adelay(number)).aget(60)

    async def serve(first):
        calls = [asyncio.create_task(call(n)) for n in range(first, first + 50)]
        return await asyncio.gather(*calls, return_exceptions=True)

    async def listen():
        async for update in said.astream(timeout=60):
            heard.append(update)

    async def give_up():
        result = await double.adelay(1000)
        with pytest.raises(TimeoutError, match="is still queued"):
            await result.aget(0.01)
        waiting = asyncio.create_task(result.aget())
        await asyncio.to_thread(until, lambda: channels(site) == 103)
        waiting.cancel()
        return result

    with ThreadPoolExecutor(4) as pool:
        try:
            loops = [pool.submit(asyncio.run, x) for x in (serve(-1), serve(49), listen())]
            read = pool.submit(lambda: list(said.stream(timeout=60)))
            until(lambda: channels(site) == 101)
            assert threading.active_count() <= threads + 4 + 3
            pending = double.delay(0)
            other = threading.Thread(target=asyncio.run, args=[pending.aget(60)])
            other.start()
            abandoned = asyncio.run(give_up())
            until(lambda: channels(site) == 102)

            site.server.kill()
            site.server.start()
            site.worker()
            until(lambda: len(heard) == 3)
            site.ledger.connection.call("CLIENT", "KILL", "TYPE", "pubsub")
        finally:
            site.release("talk")
        failure, *outputs = loops[0].result() + loops[1].result()
        loops[2].result()
    other.join()

    assert isinstance(failure, AssertionError) and "negative" in str(failure)
    assert outputs == [[n * 2] * (1000 if n == 7 else 1) for n in range(99)]
    assert heard == read.result()
    assert [x.value for x in heard[:-1]] == list(range(6))
    assert asyncio.run(abandoned.aget(60)) == [2000]
    until(lambda: channels(site) == 0)


def test_one_callers_mistake_or_cancellation_leaves_the_others_alone(site, client):
    double, _ = client
    runs, connection = Engine.current.ledger.runs, Engine.current.ledger.connection
    run, sending, proceed = connection.run, threading.Event(), threading.Event()

    def held(*request):
        sending.set()
        proceed.wait()
        return run(*request)

    async def main():
        connection.run = held
        first = asyncio.create_task(double.aapply_async([1], task_id="first"))
        await asyncio.to_thread(sending.wait)
        calls = [(2, "left"), (3, "first"), (4, "twice"), (4, "twice"), ("x", "bad")]
        tasks = [asyncio.create_task(double.aapply_async([x], task_id=y)) for x, y in calls]
        await asyncio.sleep(0)
        for task in (first, tasks[0]):
            task.cancel()
        await asyncio.wait([first, tasks[0]])
        proceed.set()
        _, clash, one, same, bad = await asyncio.gather(*tasks, return_exceptions=True)
        assert isinstance(clash, Conflict) and isinstance(bad, InvalidValue) and one == same

        runs.cancel("twice", "unwanted")
        with pytest.raises(TaskRevokedError):
            await one.aget()
        assert isinstance(await same.aget(propagate=False), TaskRevokedError)
        with pytest.raises(NotFound):
            await type(one)("nothing", backend=one.backend).aget()

    asyncio.run(main())
    assert runs.taken(["first", "left", "twice", "bad"]) == {"first", "twice"}


def test_the_kit_serves_coroutines_without_a_server():
    @step
    async def double(number: int) -> int:
        return number * 2

    async def main():
        results = await asyncio.gather(*map(double.adelay, range(3)))
        kinds = [x.kind async for x in results[0].astream()]
        return kinds, await asyncio.gather(*(x.aget() for x in results))

    with Kit():
        assert asyncio.run(main()) == (["end"], [0, 2, 4])


def test_the_manuals_flow_publishes_and_returns():
    page = (Path(__file__).parents[2] / "docs/client.md").read_text()
    names = {"__name__": "exports"}

    async def main():
        result = await names["export"].aapply_async(["acme"], tags={"customer": "acme"})
        return [x.kind async for x in result.astream()], await result.aget()

    with Kit():
        # In a function, so that its definitions end with this test.
        block = re.search(r"```python\n(.*?)```", page, re.S)[1]
        exec(f"def load():\n{indent(block, '    ')}    return export\nexport = load()", names)
        assert asyncio.run(main()) == (["value", "end"], ["acme.csv"])
