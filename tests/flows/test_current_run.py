"""What a step can know and keep: earlier results, checkpoints, effects and state."""

import logging
import urllib.request
from functools import partial

import pytest
from pydantic import BaseModel

from duly import current_run, each, flow, step
from duly.errors import UsageError
from duly.operations import inbox, runs
from support import free_port

RETRIES = {"autoretry_for": (OSError,), "max_retries": 3}


class Order(BaseModel):
    id: int


def test_earlier_results_come_back_typed_and_from_the_same_item(kit):
    @step
    def fetch() -> list[Order]:
        return [Order(id=1), Order(id=2)]

    @step
    def price(order: Order) -> int:
        return order.id * 10

    @step
    def look_back(_) -> list[int]:
        run = current_run()
        return [run.result(fetch)[-1].id, run.result("price")]

    canvas = fetch.s() | each(price.s() | step(lambda _: None, name="forget").s() | look_back.s())
    assert kit.run(flow("looking", canvas)).output == [[2, 10], [2, 20]]


def test_the_key_is_the_same_in_every_attempt_and_the_attempt_counts_up(kit):
    seen = []

    @step(**RETRIES)
    def flaky():
        seen.append((current_run().key, current_run().attempt))
        raise OSError

    kit.run(flaky)
    assert seen == [(seen[0][0], n) for n in (1, 2, 3, 4)]


def test_a_loop_resumes_from_its_checkpoints_until_a_person_asks_for_it_anew(kit):
    calls = []

    def fetch(page):
        calls.append(page)
        return Order(id=page)

    @step(**RETRIES)
    def loop() -> int:
        run, found = current_run(), 0
        for page in range(4):
            if page == 2 and run.attempt == 1:
                raise OSError
            found += run.checkpoint(page, partial(fetch, page), returns=Order).id
        return found

    run = kit.run(loop)
    assert (run.output, calls) == (6, [0, 1, 2, 3])
    kit.retry(run, from_step=loop)
    assert calls == [0, 1, 2, 3] * 2


def test_async_steps_await_their_checkpoints_and_effects(kit):
    calls = []

    async def call() -> Order:
        calls.append(1)
        return Order(id=7)

    @step(**RETRIES)
    async def twice() -> int:
        run = current_run()
        found = (
            await run.acheckpoint("a", call),
            await run.aonce("b", lambda: call(), returns=Order),
        )
        if run.attempt == 1:
            raise OSError
        return sum(order.id for order in found)

    assert (kit.run(twice).output, len(calls)) == (14, 2)


def sender(send, **options):
    @step(**RETRIES)
    def notify():
        return current_run().once("invoice:7", send, **options)

    return notify


def test_an_effect_is_sent_once_across_retries_from_and_other_runs(kit):
    sent = []
    notify = sender(lambda: sent.append(1) or "receipt")
    first = kit.run(notify)
    outputs = [first.output, kit.retry(first, from_step=notify).output, kit.run(notify).output]
    assert (outputs, sent) == (["receipt"] * 3, [1])


@pytest.fixture
def timing_out():
    """A send that reaches its receiver, and the first time loses the answer."""
    sent = []

    def send():
        sent.append(1)
        if len(sent) == 1:
            raise TimeoutError
        return "receipt"

    return send, sent


@pytest.mark.parametrize(
    ("answer", "output", "sends"), [("approve", "receipt", 2), ("reject", None, 1)]
)
def test_an_effect_of_unknown_outcome_waits_for_a_person(kit, timing_out, answer, output, sends):
    send, sent = timing_out
    run = kit.run(sender(send))
    assert (run.state, [item.kind for item in inbox.items(kit.ledger)], len(sent)) == (
        "waiting",
        ["effect"],
        1,
    )
    done = getattr(kit, answer)(run)
    assert (done.state, done.output, len(sent)) == ("succeeded", output, sends)


@pytest.mark.parametrize(
    ("options", "output", "sends"),
    [
        ({"lookup": lambda: "found"}, "found", 1),
        ({"lookup": lambda: None}, "receipt", 2),
        ({"idempotent": True}, "receipt", 2),
        ({"not_sent": (TimeoutError,)}, "receipt", 2),
    ],
)
def test_doubt_is_settled_without_a_person_where_it_can_be(kit, timing_out, options, output, sends):
    send, sent = timing_out
    assert (kit.run(sender(send, **options)).output, len(sent)) == (output, sends)


def test_a_refused_connection_proves_that_nothing_was_sent(kit):
    closed = f"http://127.0.0.1:{free_port()}/"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    run = kit.run(sender(lambda: direct.open(closed)))
    assert (run.state, run.steps[0].attempts, inbox.items(kit.ledger)) == ("failed", 4, [])


def test_state_is_saved_only_when_the_run_succeeds(kit):
    @step
    def advance(works: bool):
        state = current_run().state
        state["cursor"] = state.get("cursor", 0) + 1
        return works

    @step
    def finish(works: bool):
        assert works
        return current_run().state["cursor"]

    polling = flow("polling", advance.s() | finish.s())
    assert [kit.run(polling, works).output for works in (True, False, True)] == [1, None, 2]


def test_what_a_step_prints_and_logs_is_kept_bounded_and_without_secrets(kit, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("SHOP_API_KEY", "hunter2-hunter2")

    @step
    def chatty():
        logging.getLogger(__name__).info("the key is %s", "hunter2-hunter2")
        logging.getLogger("a.library").info("GET /bot1234/send")
        for n in range(20_000):
            print(n)
        raise OSError("cannot reach redis://app:letmein@db with hunter2-hunter2")

    run = kit.run(chatty)
    lines = [line.text for line in runs.log(kit.ledger, runs.find(kit.ledger, run.id))]
    assert lines[:2] == ["the key is [SHOP_API_KEY]", "0"]
    assert (len(lines), lines[5000], lines[-1]) == (5101, "[14,901 lines left out]", "19999")
    assert run.error == "OSError: cannot reach redis://app:***@db with [SHOP_API_KEY]"
    assert "hunter2" not in run.traceback


def test_outside_a_step_there_is_no_current_run():
    with pytest.raises(UsageError, match="inside a running step"):
        current_run()
