"""Handles an authenticated request: stores its event, and waits for its runs if asked."""

import asyncio
import re
import time
from contextlib import suppress
from dataclasses import asdict

from starlette.exceptions import HTTPException

from duly.config.durations import seconds
from duly.errors import DulyError, InvalidValue, Unavailable
from duly.hooks import contract, events, forms, openclaw
from duly.hooks.batch_writer import BatchWriter
from duly.hooks.event_log import AdmitResult, Event, IncomingEvent, Source
from duly.hooks.router import Router, is_prompted
from duly.ledger import Ledger

MAX_WAIT = 300  # seconds
_LARGE = 2**16  # bytes of a body that is checked off the event loop
Reply = tuple[dict[str, object] | None, dict[str, str]]  # a body and its headers


class EventHandler:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._writer = ledger, BatchWriter(ledger.connection)

    async def handle(
        self, router: Router, headers: dict[str, str], query: dict[str, str], body: bytes
    ) -> Reply:
        is_slack = router.hook.auth == "slack"

        def read() -> Event | Reply:
            data = forms.parse(body, headers)
            # Slack checks an address before it sends events there.
            if is_slack and isinstance(data, dict) and data.get("type") == "url_verification":
                return {"challenge": data.get("challenge")}, {}
            return router.contract.read(data, headers)

        if router.hook.protocol == "openclaw":
            return await self._as_openclaw(router, headers, body)
        wait, until = _requested_wait(headers, query)
        event = await asyncio.to_thread(read) if len(body) > _LARGE else read()
        if not isinstance(event, Event):
            return event
        result = await self._admit(router, event)
        if is_slack:  # it would show a body to whoever typed the command, and waits only 3 seconds
            return None, _replay_header(result)
        admission = result.admission if event.payload else "filtered"
        runs = [{"job": job, "run": run} for job, run in sorted(result.runs.items())]
        if wait is not None and (states := await self._wait_for_runs(result, wait, until)):
            runs = list(map(asdict, states))
        reply = {"ok": True, "hook": router.name, "id": event.id, "admission": admission}
        reply |= {"reason": event.reason} if event.reason else {}
        return reply | {"runs": runs}, _replay_header(result)

    async def _as_openclaw(self, router: Router, headers: dict[str, str], body: bytes) -> Reply:
        event, request = openclaw.read(router.hook, contract.parse(body), headers)
        result = await self._admit(router, event)
        reply: dict[str, object] = {"ok": True, "runId": next(iter(result.runs.values()), event.id)}
        job = router.registry.get(openclaw.agent_job(router.hook, request))
        if ignored := request.ignored(prompted=is_prompted(job)):
            reply["ignored"] = ignored
        waits = request.waitForCompletion
        for x in await self._wait_for_runs(result, MAX_WAIT, "delivery") if waits else ():
            with suppress(DulyError):  # an error now would make the sender repeat a stored event
                said = await asyncio.to_thread(events.disposition, self._ledger, x.run)
                if completion := openclaw.completion(request, x.state, said, x.delivery):
                    reply["completion"] = completion
        return reply, _replay_header(result)

    async def _admit(self, router: Router, event: Event) -> AdmitResult:
        source: Source = "hook" if event.payload else "filter"
        result = await self._writer.admit(IncomingEvent(router.route(event.variant), event, source))
        if result.outcome == "conflict":
            raise HTTPException(409, f"The id {event.id!r} came before, with another payload.")
        if result.outcome == "full":
            text = "The backlog is full. Send the event again later."
            raise HTTPException(429, text, {"retry-after": "10"})
        return result

    async def _wait_for_runs(
        self, result: AdmitResult, wait: float, until: str
    ) -> list[events.EventRun]:
        deadline, pause = time.monotonic() + wait, 0.005
        while True:
            try:
                states = await asyncio.to_thread(events.run_states, self._ledger, result.runs)
            except Unavailable:  # the event is stored all the same, which the sender must hear
                return []
            left = deadline - time.monotonic()
            if left <= 0 or all(x.has_finished(until) for x in states):
                return states
            await asyncio.sleep(min(left, pause := min(1.5 * pause, 0.25)))


def _replay_header(result: AdmitResult) -> dict[str, str]:
    return {"idempotent-replayed": "true"} if result.outcome == "known" else {}


def _requested_wait(headers: dict[str, str], query: dict[str, str]) -> tuple[float | None, str]:
    preferred = re.search(r"\bwait\s*=\s*(\d+)", headers.get("prefer", ""))
    text, until = query.get("wait", preferred and preferred[1]), query.get("for", "delivery")
    if until not in ("execution", "delivery"):
        raise InvalidValue(f"for={until[:40]} is not for=execution or for=delivery.")
    try:
        given = None if text is None else seconds(float(text) if text[-1:].isdigit() else text)
    except ValueError:
        raise InvalidValue(f"wait={str(text)[:40]} is not a time such as 10 or 2m.") from None
    return given and min(given, MAX_WAIT), until
