"""pydantic-ai's own checks of a durable engine, run on the ledger."""

import asyncio

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from duly import DulyDurability, flow, step
from duly.ledger import keys
from duly.worker.context import CurrentRun
from duly.worker.effects import Effect


class Engine:
    name = "duly"
    current = None

    def __init__(self, kit):
        self.kit, self.recorded = kit, []

    def durability(self):
        return DulyDurability()

    async def run(self, agent, prompt):
        self.agent = agent
        return await self._attempt(lambda: self.kit.run(conformance, prompt))

    async def recover(self, run, *, after=None):
        for call in self.recorded[after:] if after is not None else ():
            if isinstance(call, Effect):
                assert self.kit.ledger.connection.call("DEL", keys.EFFECT + call.key)
            else:
                field = f"checkpoint:{call.attempt.claim.address}:0:{call.key}"
                assert self.kit.ledger.connection.call("HDEL", keys.RUN + run.id, field)
        return await self._attempt(lambda: self.kit.retry(run.id))

    async def _attempt(self, start):
        self.recorded, self.output = [], None
        run = await asyncio.to_thread(start)
        return EngineRun(run.id, self.output, [call.key for call in self.recorded])


@step
async def converse(prompt: str) -> None:
    try:
        Engine.current.output = (await Engine.current.agent.run(prompt)).output
    except Exception as error:
        Engine.current.output = error
    raise RuntimeError("It fails, so that it can be retried.")


conformance = flow("conformance", converse.s())


class TestConformance(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, home, monkeypatch):
        engine, real = Engine(home.kit), CurrentRun._acall

        async def record(self, call):
            result = await real(self, call)
            if not call.key.endswith((" call", " acted")):
                engine.recorded.append(call)
            return result

        monkeypatch.setattr(CurrentRun, "_acall", record)
        monkeypatch.setattr(Engine, "current", engine)
        return engine
