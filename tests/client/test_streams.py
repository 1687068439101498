"""A run's updates come in order, once each, from wherever a reader has left off."""

import asyncio
import random

import pytest
from celery.exceptions import TimeoutError

from duly import current_run, each, flow, secrets, step, wait_for
from duly.errors import InvalidValue, NotFound
from duly.ledger.records import Claim
from duly.worker.context import current_attempt
from duly.worker.updates import TextWriter, UpdateBuffer


def brief(updates):
    return [getattr(x, "value", None) or getattr(x, "done", None) or x.kind for x in updates]


def flush():
    """Do what an executor does while a step is slow, and then again, as after a lost reply."""
    attempt = current_attempt()
    commit = attempt.take_updates()
    for _ in range(2):
        attempt.context.client.exchange([commit])


def test_updates_come_in_order_and_resume_from_any_of_them(kit):
    @step
    def work(item: str) -> str:
        run = current_run()
        run.publish(f"{item} began")
        for done in (1, 2):
            run.progress(done, 2, "rows")
            flush()
        run.publish({"item": item})
        return item

    result = flow("outer", each(flow("inner", work.s()).s(), limit=1)).delay(["a", "b"])
    updates = list(result.stream())

    assert brief(updates) == ["a began", 2, {"item": "a"}, "b began", 2, {"item": "b"}, "end"]
    first, progress, *_, end = updates
    assert (first.step, first.attempt, end.state) == (work.name, 1, "succeeded")
    assert (progress.total, progress.note) == (2, "rows")
    assert brief(work.AsyncResult(first.run).stream()) == ["a began", 2, {"item": "a"}, "end"]
    for index, update in enumerate(updates, 1):
        assert list(result.stream(after=update.id)) == updates[index:]
    for wrong in ("x", "99.0", "1.1\n"):
        with pytest.raises(InvalidValue, match="is not the id of an update"):
            list(result.stream(after=wrong))
    with pytest.raises(NotFound):
        list(work.AsyncResult("nothing").stream())


def test_a_stream_times_out_and_goes_on_after_a_retry(kit):
    @step
    async def flaky(_: object) -> None:
        current_run().publish(f"attempt {current_run().attempt}")
        assert current_run().attempt > 1

    async def read(after=None):
        return [x async for x in result.astream(after=after)]

    result = flow("flaky", wait_for("go") | flaky.s()).delay()
    with pytest.raises(TimeoutError, match="no update"):
        asyncio.run(read())
    kit.emit("go")
    failed = asyncio.run(read())
    assert (brief(failed), failed[-1].state) == (["attempt 1", "end"], "failed")
    kit.retry(result.id)
    assert brief(asyncio.run(read(failed[-1].id))) == ["attempt 2", "end"]
    assert asyncio.run(result.aget()) is None


@pytest.mark.parametrize(("count", "size", "every"), [(10_200, 1, 9000), (100, 60_000, 30)])
def test_a_run_keeps_its_latest_updates_and_says_that_others_are_missed(kit, count, size, every):
    @step
    def chatter() -> None:
        for number in range(1, count + 1):
            current_run().publish([number, "x" * size])
            if number % every == 0:
                flush()

    missed, *kept, _ = (result := chatter.delay()).stream()
    assert missed.kind == "missed" and len(kept) == min(10_000, 4 * 2**20 // (size + 150))
    assert [x.value[0] for x in kept] == list(range(count - len(kept) + 1, count + 1))
    assert kit.ledger.connection.call("HLEN", f"duly:run:{result.id}") < len(kept) + 10


def test_a_step_that_outruns_its_executor_drops_its_oldest_updates_and_says_so(kit):
    @step
    def chatter() -> None:
        current_run().publish("first")
        flush()
        for number in range(60):
            current_run().publish([number, "x" * 60_000])

    first, missed, *kept, _ = chatter.delay().stream()
    assert (first.value, missed.kind, kept[-1].value[0]) == ("first", "missed", 59)


def test_published_values_are_bounded_and_free_of_secrets(kit, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "sk-0123456789abcdef")

    @step
    def tell() -> None:
        current_run().publish({"key": "it is sk-0123456789abcdef"})
        current_run().publish("x" * 70_000)

    result = tell.delay()
    assert brief(result.stream()) == [{"key": "it is [SHOP_API_KEY]"}, "end"]
    assert "DULY_MAX_UPDATE_BYTES" in kit.show(result.id).error


def test_text_hides_secrets_however_it_is_cut_into_pieces():
    for name, secret in {
        "KEY": "sk-0123456789",
        "PHRASE": "open the 门 now",
        "PIN": "4711",
    }.items():
        secrets.learn(secret, name)
    text = (
        "Use sk-0123456789, or open the 门 now. open the door; 47110 4711 db://me:pässword@host 完"
    )
    chance = random.Random(1)
    for _ in range(200):
        pieces, buffer = [], UpdateBuffer(Claim("run", "name", "graph", "0", 1, "null"), "ask")
        buffer.text = lambda offset, piece, pieces=pieces: pieces.append(piece)
        writer, rest = TextWriter(buffer), text
        while rest:
            writer.write(rest[: (size := chance.randint(1, 9))])
            rest = rest[size:]
        assert len(pieces) > 3
        writer.write("", last=True)
        assert "".join(pieces) == secrets.redact(text)
    assert "[KEY], or [PHRASE]." in secrets.redact(text)
