"""Answers a request that has a hook's secret: stores its event, and waits for its runs if asked."""

import asyncio
import re
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from duly.errors import DulyError, InvalidValue, Unavailable
from duly.events import contract, openclaw
from duly.events.intake import Intake
from duly.jobs.hooks import Wiring, is_prompted
from duly.ledger import Ledger
from duly.ledger.arrivals import Answer, Arrival, Event
from duly.operations import events
from duly.policies.durations import seconds
from duly.web.hooks import Refusal

MAX_WAIT = 300  # seconds
_LARGE = 2**16  # bytes of a body that is checked off the event loop
_Reply = tuple[dict[str, Any], dict[str, str]]  # a body and its headers


class Admission:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._intake = ledger, Intake(ledger.link)

    async def answer(
        self, wiring: Wiring, headers: dict[str, str], query: dict[str, str], body: bytes
    ) -> _Reply:
        def read() -> Event:
            return wiring.contract.read(contract.parse(body), headers)

        if wiring.hook.protocol == "openclaw":
            return await self._as_openclaw(wiring, headers, body)
        wait, until = _wait_of(headers, query)
        event = await asyncio.to_thread(read) if len(body) > _LARGE else read()
        answer = await self._admit(wiring, event)
        admission = answer.admission if event.payload else "filtered"
        runs = [{"job": job, "run": run} for job, run in sorted(answer.runs.items())]
        if wait is not None and (facts := await self._facts(answer, wait, until)):
            runs = list(map(asdict, facts))
        reply = {"ok": True, "hook": wiring.name, "id": event.id, "admission": admission}
        reply |= {"reason": event.reason} if event.reason else {}
        return reply | {"runs": runs}, _replayed(answer)

    async def _as_openclaw(self, wiring: Wiring, headers: dict[str, str], body: bytes) -> _Reply:
        event, request = openclaw.read(wiring.hook, contract.parse(body), headers)
        answer = await self._admit(wiring, event)
        reply: dict[str, Any] = {"ok": True, "runId": next(iter(answer.runs.values()), event.id)}
        job = wiring.catalogue.get(openclaw.agent_job(wiring.hook, request))
        if ignored := request.ignored(prompted=is_prompted(job)):
            reply["ignored"] = ignored
        facts = await self._facts(answer, MAX_WAIT, "delivery") if request.waitForCompletion else []
        for x in facts:
            with suppress(DulyError):  # a refusal now would have the message sent and run again
                said = await asyncio.to_thread(events.disposition, self._ledger, x.run)
                if completion := openclaw.completion(request, x.state, said, x.delivery):
                    reply["completion"] = completion
        return reply, _replayed(answer)

    async def _admit(self, wiring: Wiring, event: Event) -> Answer:
        route = wiring.route(event.variant)
        answer = await self._intake.admit(
            Arrival(route, event, "hook" if event.payload else "filter")
        )
        if answer.outcome == "conflict":
            raise Refusal(409, f"The id {event.id!r} came before, with another payload.")
        if answer.outcome == "full":
            raise Refusal(429, "The backlog is full. Send the event again later.", retry_after=10)
        return answer

    async def _facts(self, answer: Answer, wait: float, until: str) -> list[events.EventRun]:
        deadline, pause = time.monotonic() + wait, 0.005
        while True:
            try:
                facts = await asyncio.to_thread(events.facts, self._ledger, answer.runs)
            except Unavailable:  # the event is stored all the same, which the sender must hear
                return []
            if (left := deadline - time.monotonic()) <= 0 or all(x.has(until) for x in facts):
                return facts
            await asyncio.sleep(min(left, pause := min(1.5 * pause, 0.25)))


def _replayed(answer: Answer) -> dict[str, str]:
    return {"idempotent-replayed": "true"} if answer.outcome == "known" else {}


def _wait_of(headers: dict[str, str], query: dict[str, str]) -> tuple[float | None, str]:
    preferred = re.search(r"\bwait\s*=\s*(\d+)", headers.get("prefer", ""))
    text, until = query.get("wait", preferred and preferred[1]), query.get("for", "delivery")
    if until not in ("execution", "delivery"):
        raise InvalidValue(f"for={until[:40]} is not for=execution or for=delivery.")
    try:
        given = None if text is None else seconds(float(text) if text[-1:].isdigit() else text)
    except ValueError:
        raise InvalidValue(f"wait={str(text)[:40]} is not a time such as 10 or 2m.") from None
    return given and min(given, MAX_WAIT), until
