"""The flows of the chaos run. Each step writes down what it does, in a file that duly never sees."""

import asyncio
import json
import math
import os
import secrets
import time
from pathlib import Path

from celery import chord

from duly import (
    approval,
    ask,
    current_run,
    deliver,
    each,
    first,
    flow,
    perform,
    sleep,
    step,
    wait_for,
)

ROOT = Path(__file__).parents[1]
RELEASE = 0  # a rollout raises it
_RECORDS = os.open(ROOT / "records", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
DEEP = json.loads("[" * 120 + "]" * 120)
AWKWARD = {
    "": [math.inf, -math.inf, 1e308, 10**400, [], {}, "", "\0"],
    "@value:x": "$[",
    "deep": DEEP,
}
IMPOSSIBLE = ["\ud800", 10**5000, json.loads("[" * 300 + "]" * 300), {1: "a", "1": "b"}, object()]
tough = step(max_crashes=1000)


def record(*words):
    os.write(_RECORDS, " ".join(map(str, words)).encode() + b"\n")


def ran(*given):
    """Record this attempt and what it was given. Return an output that no other attempt has."""
    run, output = current_run(), secrets.token_hex(6)
    record("ran", run.key, run.attempt, output, os.getpid(), time.monotonic(), *given)
    return output


@tough
def begin(n: int = 0) -> str:
    return ran()


@tough
def follow(given: str) -> str:
    return ran(given[:12])


@tough
def bulky(given: str) -> str:
    return ran(given) + "." * 50_000


@tough
def slow(given: str, seconds: float) -> str:
    output = ran(given)
    time.sleep(seconds)
    return output


@tough
async def slow_async(given: str, seconds: float) -> str:
    output = ran(given)
    await asyncio.sleep(seconds)
    return output


@tough
def spread(given: str) -> list[str]:
    return [ran(given)] * 3


@tough
def join(parts: list[str]) -> str:
    return ran(*parts)


@step(max_crashes=1000, lock="account:{account}")
def hold(account: int, seconds: float = 0.02) -> str:
    output, token = ran(), current_run().lock_token
    record("holds", account, token, output)
    time.sleep(seconds)
    record("holds", account, token, output)
    return output


@step(max_crashes=1000, autoretry_for=(TimeoutError,), default_retry_delay=0)
def send(given: str, can_look: bool) -> str:
    output, run = ran(given), current_run()
    mailbox = ROOT / "mailboxes" / run.id

    def post():
        time.sleep(0.01)
        with mailbox.open("a") as letters:
            letters.write("letter\n")
        time.sleep(0.03)  # the answer is on its way
        if run.attempt == 1 and run.id.endswith(("3", "6", "9")):
            raise TimeoutError("The answer never came.")
        return True

    def look():
        return (mailbox.exists() and bool(mailbox.read_text())) or None

    try:
        run.once(run.key, post, lookup=look if can_look else None)
    except BaseException:
        record("waits", output)  # for a retry or a person, and so not for a recovery
        raise
    return output


@tough
def note_event(event: dict) -> str:
    record("heard", event["n"], current_run().id)
    return ran()


@tough
def note_slot() -> str:
    run = current_run()
    record("slot", run.name, int(run.slot.timestamp()), run.id)
    return ran()


@tough
def give_awkward(given: str) -> tuple[str, dict]:
    current_run().progress(math.nan, math.inf, "\0\ud800")
    print("\0\ud800")
    return ran(given), AWKWARD


@tough
def take_awkward(given: tuple[str, dict]) -> str:
    if given[1] != AWKWARD:
        record("changed", current_run().id)
    return ran(given[0])


@tough
def give_impossible(given: str):
    return IMPOSSIBLE[int(current_run().id.rpartition("-")[2]) % len(IMPOSSIBLE)]


@tough
def fail_always(given: str) -> str:
    raise LookupError(given)


@tough
def fail_until_mended(given: str) -> str:
    if not (ROOT / "mended" / current_run().id).exists():
        raise LookupError("A person has yet to mend it.")
    return ran(given)


@flow("function")
def function(n: int) -> str:
    given = begin(n)
    for _ in range(3):
        given = follow(given)
    try:
        return fail_always(given)
    except LookupError:
        _, given = perform(first(never=wait_for("never"), soon=sleep(0.3)), given)
        return follow(given)
    finally:
        follow(given)


@flow("async-function")
async def async_function(n: int) -> str:
    """The order in which the calls end goes into the next call, which a replay must make again."""
    given = begin(n)
    racing = [slow_async(given, 0.02), asyncio.to_thread(follow, given), slow_async(given, 0.01)]
    in_order = [await each for each in asyncio.as_completed(racing)]
    joined = join(in_order)
    await asyncio.sleep(0.3)
    return follow(joined)


FLOWS = [
    function,
    async_function,
    flow("awkward", begin.s() | give_awkward.s() | take_awkward.s()),
    flow("impossible", begin.s() | give_impossible.s() | join.s()),
    flow("cancelled", hold.s() | chord([slow.s(0.3), slow_async.s(0.3)], join.s()) | sleep(0.3)),
    flow("retried", begin.s() | fail_until_mended.s() | follow.s()),
    flow("chain", begin.s() | follow.s() | follow.s()),
    flow("chord", begin.s() | chord([follow.s(), slow_async.s(0.01)], join.s())),
    flow("fan", begin.s() | spread.s() | each(follow.s(), limit=2) | join.s()),
    flow("large", begin.s() | bulky.s() | follow.s()),
    flow("slow", begin.s() | slow.s(0.6) | follow.s()),
    flow("slow-async", begin.s() | slow_async.s(2) | follow.s()),
    flow("lock", hold.s() | follow.s()),
    flow("sleep", begin.s() | sleep(1) | follow.s()),
    flow("approval", begin.s() | approval("Go on?") | follow.s()),
    flow("effect", begin.s() | send.s(True)),
    flow("blind-effect", begin.s() | send.s(False)),
    flow("delivery", begin.s() | deliver("reader")),
    flow(
        "model",
        begin.s() | ask("Say it.", model="local/tiny", max_tokens=300).set(queue="models"),
        budget={"day": float(os.environ["CHAOS_BUDGET"])},
    ),
    flow("hear", note_event.s() | follow.s()),
    flow("tick", note_slot.s() | (follow.s() | follow.s() if RELEASE % 2 else follow.s())),
    # These outlast a short freeze, or they could commit before the first sweep after it.
    flow("vigil", begin.s() | chord([slow.s(8), slow_async.s(8), hold.si(-1, 8)], join.s())),
]
