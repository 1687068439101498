"""User code that strict mypy must accept. It is checked and never run."""

import asyncio
from datetime import UTC, datetime, timedelta
from typing import Any, assert_type

from celery import Celery, chord, group, shared_task
from pydantic import BaseModel

from duly import (
    App,
    Canvas,
    CurrentRun,
    Flow,
    ItemError,
    RunResult,
    Skip,
    Step,
    adopt,
    aperform,
    approval,
    branch,
    current_run,
    each,
    first,
    flow,
    perform,
    sleep,
    step,
    wait_for,
)
from duly.delivery.testing import DeliveryKit
from duly.testing.kit import Kit


class Video(BaseModel):
    title: str


class OwnApp(Celery):
    pass


assert_type(adopt(OwnApp()), OwnApp)
workspace: Celery = App(__file__)


@step
def forget(videos: list[Video]) -> None: ...


@step(time_limit="5m", autoretry_for=(OSError,), retry_backoff=True, lock="{channel}", undo=forget)
def fetch(channel: str, *, most: int = 10) -> list[Video]:
    if not channel:
        raise Skip("no channel")
    return []


@step(soft_time_limit=timedelta(seconds=5))
async def score(video: Video) -> float:
    run = current_run()
    assert_type(await run.acheckpoint("score", lambda: score(video)), float)
    return 1.0


@step(bind=True, max_retries=None)
def patient(self: Step[..., Any, Any], scores: list[float | ItemError]) -> bool:
    if self.request.retries < 2:
        raise self.retry(countdown=5)
    return True


@step
def page(cursor: int) -> int | Canvas:
    run = current_run()
    assert_type(run, CurrentRun)
    assert_type(run.id, str)
    assert_type(run.slot, datetime | None)
    assert_type(run.result(fetch), list[Video])
    assert_type(run.result(score), float)
    assert_type(run.checkpoint("page", lambda: 5), int)
    assert_type(run.once("mail", lambda: "sent"), str)
    return page.si(cursor + 1) if cursor < 9 else cursor


@shared_task
def add(a: int, b: int) -> int:
    return a + b


async def calling_a_step_calls_its_function() -> None:
    assert_type(fetch("news", most=3), list[Video])
    assert_type(await score(Video(title="")), float)
    assert_type(patient([1.0]), bool)


review = approval("Publish?", timeout="2d") | sleep(datetime.now(UTC)) | wait_for("go", timeout=5)
scores = fetch.s() | each(score.s(), limit=20, errors="keep") | branch(patient.s(), review)
daily = flow("daily", scores, cron="0 6 * * *", tz="UTC", overlap="queue", priority=1)
sums = flow("sums", chord([add.s(1, 2), daily.s()], page.s()) | group(page.s(), page.si(1)))
flow("cases", branch(page.s(), {1: sums.s(), 2: sleep("1h")}, otherwise=add.s(1)), rerun=True)

flow("fan", page.s() | group(page.s(), page.si(1)) | daily.s())
flow("mixed", fetch.s() | group(score.s(), add.s(1)) | page.s())
flow("late", sleep(1) | page.s() | chord([page.s()], page.s()) | group(page.s()) | page.s())

assert_type(daily, Flow)
assert_type(daily.delay(channel="news"), RunResult)
assert_type(fetch.apply_async(["news"], task_id="once", countdown=5).id, str)
fetch.delay("news", most=1)
fetch.delay_on_commit("news")


def test_with_the_kit(duly_kit: Kit) -> None:
    duly_kit.replace(fetch, lambda channel: [])
    assert_type(duly_kit.run(daily, "news").id, str)
    duly_kit.really_sends = not duly_kit.sent and duly_kit.run(daily).delivery.state == "none"


def test_with_typed_messages(duly_kit: DeliveryKit) -> None:
    assert_type(duly_kit.sent[0].text, str)


async def relay(result: RunResult) -> None:
    async for update in result.astream():
        if update.kind == "text":
            assert_type(update.text, str)


@step
def length(text: str) -> int:
    return len(text)


@step
async def half(number: int) -> float:
    return number / 2


@flow("inner", cron="0 6 * * *")
def inner(text: str) -> int:
    perform(first(paid=wait_for("paid"), late=sleep("3d")), text)
    return assert_type(length(text), int)


@flow("outer")
async def outer(text: str) -> float:
    await aperform(sleep(1))
    assert_type(await asyncio.to_thread(length, text), int)
    return assert_type(await half(assert_type(inner(text), int)), float)


a_flow: Flow = outer
assert_type(outer.delay("text"), RunResult)
