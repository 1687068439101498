"""Flows that are functions: their calls, their replay, and what people can do to their runs."""

import asyncio
import gc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from fnmatch import fnmatch

import pytest
from celery import group
from kombu import Connection as KombuConnection
from kombu import Producer
from pydantic import BaseModel

import duly
from duly import (
    Canvas,
    ItemError,
    Skip,
    aperform,
    approval,
    branch,
    current_run,
    each,
    first,
    flow,
    limits,
    perform,
    schedules,
    sleep,
    step,
    wait_for,
)
from duly.errors import DefinitionError, InvalidValue
from duly.ledger import Connection
from duly.operations import inbox, runs, waterfall

ran = []


class Price(BaseModel):
    cents: int
    at: datetime


class Declined(Exception):
    def __init__(self, code):
        super().__init__(f"declined with {code}")
        self.code = code


@step
def note(word):
    ran.append(word)
    return word


@step
async def anote(word):
    ran.append(word)
    return word


@step
def price(order: int) -> Price:
    if order < 0:
        raise Declined(order)
    return Price(cents=order, at=datetime(2030, 1, 1, tzinfo=UTC))


@step
def count(numbers: set[int]) -> int:
    return len(numbers)


@step
def fail_once(word):
    ran.append(word)
    if ran.count(word) == 1:
        raise Declined(word)
    return word


@pytest.fixture(autouse=True)
def _clear():
    ran.clear()


def test_calls_are_steps_with_their_own_types_retries_and_queues(kit):
    @step(autoretry_for=(Declined,), queue="slow", lock="user:{user}")
    def patient(user: str) -> int:
        fail_once(user)  # inside a step, a call is a plain one
        return current_run().lock_token

    @step
    def count_down(n: int) -> int | Canvas:
        return count_down.s(n - 1) if n else 0

    @flow("child")
    def child(order: int) -> Price:
        return price(order)

    @flow("parent", queue="usual")
    def parent(order: int) -> str:
        assert patient("ada") > 0 and count_down(2) == 0
        one, two = price(order), child(order)
        many = perform(each(price.s(), errors="keep"), [1, -1])
        assert one == two == perform(group(price.s(), note.s()), order)[0]
        assert [type(x) for x in many] == [Price, ItemError]
        assert perform(sleep("30d"), one) == one
        return f"{one.at:%Y} {current_run().name}"

    run = kit.run(parent, order=7)
    assert (run.error, run.output) == (None, "2030 parent")
    assert [(x.name.rpartition(".")[2], x.attempts) for x in run.steps[:2]] == [
        ("patient", 2),
        ("count_down", 1),
    ]
    graphs = [kit.ledger.graph_of(run.id, x.address[:-1]) for x in run.steps[:2]]
    assert [graph.chain[0].queue for graph in graphs] == ["slow", "usual"]
    rows = runs.show(kit.ledger, run.id)[1]
    spans = waterfall.spans(kit.ledger, runs.find(kit.ledger, run.id), rows)
    assert (rows[0].attempts, spans[0][0].kind) == (1, "holding")
    assert price(3).cents == 3
    with pytest.raises(InvalidValue, match="order"):
        parent.delay(order="seven")


@pytest.mark.parametrize("is_async", [False, True])
def test_no_handler_runs_when_it_is_put_aside_and_a_failure_replays_the_same(kit, is_async):
    seen = []

    @contextmanager
    def guard():
        try:
            yield
        finally:
            seen.append("with")

    def pay():
        try:
            price(-4)
        except Declined as error:
            note(f"{error} {error.code}")

    def sync():
        pay()
        print("before"), current_run().publish("before")
        try:
            with guard():
                return perform(wait_for("go"))
        except BaseException:
            seen.append("except")
            raise
        finally:
            print("after")
            note("finally")

    async def asynchronous():
        pay()
        print("before"), current_run().publish("before")
        try:
            with guard():
                return (await asyncio.gather(aperform(wait_for("go"))))[0]
        except BaseException:
            seen.append("except")
            raise
        finally:
            print("after")
            await anote("finally")

    run = kit.run(guarded := flow("guarded")(asynchronous if is_async else sync))
    kit.restart()
    gc.collect()
    assert (run.state, seen, ran) == ("waiting", [], ["declined with -4 -4"])
    kit.emit("go", 5)
    assert (kit.show(run).output, seen, ran[1:]) == (5, ["with"], ["finally"])
    log = runs.log(kit.ledger, runs.find(kit.ledger, run.id))
    assert [line.text for line in log] == ["before", "after"]
    *published, _ = guarded.AsyncResult(run.id).stream()
    assert [update.value for update in published] == ["before"]


def test_races_time_randomness_and_ids_are_the_same_in_every_replay(kit):
    histories = []

    async def after(seconds):
        await anote(str(duly.uuid4()))
        await asyncio.sleep(seconds)
        return seconds

    @flow("races")
    async def races():
        seen = [await x for x in asyncio.as_completed([after(n) for n in (5, 1, 4, 2, 3, 6)])]
        done, _ = await asyncio.wait([asyncio.create_task(after(n)) for n in range(8)])
        seen += [task.result() for task in done]
        seen += await asyncio.gather(asyncio.to_thread(note, "a"), anote("b"))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(aperform(wait_for("late")), 60)
        seen += [duly.now().isoformat(), duly.rng().random()]
        histories.append(seen)
        for _ in range(3):
            await aperform(wait_for("go"))
        return seen[:6]

    began, run = kit.now, kit.run(races)
    for _ in range(3):
        kit.restart()
        kit.emit("go")
        kit.settle()
    assert kit.show(run).output == [1, 2, 3, 4, 5, 6]
    assert histories == [histories[0]] * 4 and len(set(ran)) == len(ran) == 16
    assert (datetime.fromisoformat(histories[0][-2]) - began).total_seconds() == pytest.approx(
        73, 0.01
    )
    kit.emit("late", "kept")
    assert kit.run(flow("listener", wait_for("late"))).output == "kept"


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        (lambda: price(1), r"calls *price(1)"),
        (lambda: note("b"), "calls *note('b')"),
        (lambda: perform(note.si("a") | sleep(1)), "calls *note | sleep('a', seconds=1.0)"),
        (lambda: {}["key"], "raises KeyError('key')"),
    ],
)
def test_a_mismatch_waits_in_the_inbox_and_names_both_calls(kit, changed, words):
    given = []

    def define(call):
        @flow("changing")
        def changing():
            given.append(call())
            return perform(wait_for("go"))

        return changing

    run = kit.run(define(lambda: note("a")))
    define(changed)
    kit.emit("go", "end")
    assert kit.show(run).state == "waiting"
    (item,) = inbox.items(kit.ledger)
    assert item.kind == "mismatch" and f"was {note.name}('a')" in item.question
    assert fnmatch(item.question, f"*now {words}. *")
    assert kit.approve(run).state == "waiting"
    assert kit.reject(run).error.startswith("Nondeterminism: Call 1 of changing")
    assert kit.retry(run).state == "waiting"
    define(lambda: note(word="a"))
    assert (kit.approve(run).output, ran, given) == ("end", ["a"], ["a", "a"])


@pytest.mark.parametrize(
    ("before", "after", "is_same"),
    [
        (lambda: note(1), lambda: note(True), False),
        (lambda: note({"a": 1, "b": 2}), lambda: note({"b": 2, "a": 1}), False),
        (lambda: perform(note.si(1)), lambda: perform(note.si(1.0)), False),
        (lambda: perform(sleep(1)), lambda: perform(sleep(2)), False),
        (lambda: asyncio.sleep(1), lambda: asyncio.sleep(2), False),
        (lambda: count({0, 8}), lambda: count({8, 0}), True),  # which Python orders differently
        (lambda: note(1), lambda: perform(note.s().set(priority=1), 1), True),
    ],
)
def test_calls_are_the_same_only_if_no_step_could_tell_them_apart(kit, before, after, is_same):
    def define(call):
        @flow("changing")
        async def changing():
            if asyncio.iscoroutine(made := call()):
                await made
            await aperform(wait_for("go"))

        return changing

    run = kit.run(define(before))
    define(after)
    kit.emit("go")
    assert kit.show(run).state == ("succeeded" if is_same else "waiting")
    assert [item.kind for item in inbox.items(kit.ledger)] == ["mismatch"] * (not is_same)


def test_an_output_that_no_longer_fits_its_type_is_not_taken_for_a_failure(kit):
    def define(kind):
        @step(name="quote")
        def quote() -> kind:
            return 5

        @flow("changing")
        def changing(order):
            try:
                found = quote()
            except Exception:
                found = None
            perform(wait_for("go"))
            return found, current_run().value

        return changing

    run = kit.run(define(int), 7)
    define(Price)
    kit.emit("go")
    assert kit.show(run).state == "waiting"
    assert "quote, whose recorded output does not fit" in inbox.items(kit.ledger)[0].question
    define(int | Price)
    assert kit.approve(run).output == [5, 7]


def test_after_a_retry_each_call_finds_its_own_effects_wherever_it_now_comes(kit):
    customers = ["ada", "bob", "bob"]

    @step
    def listed() -> list[str]:
        return customers

    @step
    def charge(who: str) -> str:
        return current_run().once(current_run().key, lambda: note(who))

    run = kit.run(flow("billing")(lambda: [charge(who) for who in listed()]))
    customers[:] = ["bob", "eve", "bob"]
    assert kit.retry(run, from_step=listed).output == customers
    assert ran == ["ada", "bob", "bob", "eve"]


def test_a_value_that_is_passed_on_or_edited_keeps_its_type(kit):
    one = price(1)

    @flow("passing")
    def passing():
        assert perform(price.s() | first(paid=wait_for("paid"), late=sleep(1)), 1) == ["late", one]
        assert perform(each(sleep(1)), [one, one]) == [one, one]
        return perform(approval(), [one])[0].at.year

    edit = [{"cents": 2, "at": "2031-01-01T00:00:00Z"}]
    assert kit.approve(kit.run(passing), edit=edit).output == 2031


def test_patched_changes_a_flow_for_all_runs_but_those_that_were_past_the_change(kit):
    def define(is_new):
        @flow("changing")
        def changing(name):
            perform(wait_for("first:{value}"), name)
            note(f"{name} new") if is_new and duly.patched("new") else note(f"{name} old")
            perform(wait_for("second:{value}"), name)

        return changing

    past, before = kit.run(define(False), "past"), kit.run("changing", "before")
    kit.emit("first:past")
    kit.settle()
    define(True)
    for event in ("first:before", "second:before", "second:past"):
        kit.restart()
        kit.emit(event)
        kit.settle()
    assert [kit.show(run).state for run in (past, before)] == ["succeeded"] * 2
    assert ran == ["past old", "before new"]


def test_a_retry_repeats_only_the_failure_that_ended_it_and_what_follows_from_a_step(kit):
    @flow("mended")
    async def mended():
        try:
            fail_once("caught")
        except Declined:
            note("fallback")
        price(1)
        try:
            return await asyncio.gather(asyncio.to_thread(fail_once, "fatal"), anote("beside"))
        finally:
            note("finally")

    run = kit.run(mended)
    assert run.error == "Declined: declined with fatal" and "in fail_once" in run.traceback
    run = kit.retry(run)
    assert run.output == ["fatal", "beside"]
    assert Counter(ran) == {"caught": 1, "fallback": 1, "fatal": 2, "beside": 1, "finally": 2}
    assert [x.state for x in run.steps] == ["failed"] + ["succeeded"] * 5
    del ran[:]
    ran.append("fatal")
    assert kit.retry(run, from_step=price).state == "succeeded"
    assert sorted(ran[1:]) == ["beside", "fatal", "finally"]


def test_cancelling_undoes_its_calls_and_a_retry_makes_those_again(kit):
    @step
    def release(seat: str) -> None:
        ran.append(f"release {seat}")

    @step(undo=release)
    def book(seat: str) -> str:
        return note(seat)

    @flow("trip")
    def trip():
        note("plan")
        book("out"), book("back")
        return note(perform(approval("Go?"), "draft"))

    run = kit.cancel(kit.run(trip))
    assert (run.state, ran) == ("cancelled", ["plan", "out", "back", "release back", "release out"])
    assert [x.opens for x in run.steps[-2:]] == ["undo", "undo"]
    kit.retry(run)
    assert (kit.approve(run, edit="edited").output, ran[5:]) == (
        "edited",
        ["out", "back", "edited"],
    )
    assert kit.retry(run, from_step="approval").state == "waiting"
    assert (kit.reject(run).state, ran[8:]) == ("cancelled", ["release back", "release out"])


def test_a_failed_canvas_stops_without_the_run_and_a_skip_can_be_caught(kit):
    @step
    def nothing_new():
        raise Skip("nothing new")

    @flow("partial")
    def partial():
        with pytest.raises(Declined):
            perform(group(price.si(-1), sleep(5) | note.si("never")))
        with pytest.raises(Skip):
            nothing_new()
        note(perform(first(late=sleep(10), paid=wait_for("paid")))[0])
        nothing_new()

    run = kit.run(partial)
    assert (run.state, run.reason, ran) == ("skipped", "nothing new", ["late"])


def test_a_loop_is_never_replayed_while_it_is_live_and_then_is_read_in_bulk(kit, monkeypatch):
    starts, reads, pipeline = [], [], Connection.pipeline

    @flow("loop")
    async def loop():
        starts.append(1)
        for n in range(20):
            note(n), perform(sleep(1))
        total = sum(await asyncio.gather(*map(anote, range(450))))
        return total + await aperform(wait_for("go"))

    run = kit.run(loop)
    assert (len(starts), len(ran)) == (1, 470)
    kit.restart()
    kit.emit("go", 1)
    monkeypatch.setattr(
        Connection, "pipeline", lambda *x, **y: reads.append(1) or pipeline(*x, **y)
    )
    kit.settle()
    assert (len(starts), len(ran)) == (2, 470) and len(reads) < 40
    assert runs.show(kit.ledger, run.id, most=5)[1][0].note == "the last 5 of its 491 calls"
    assert kit.show(run).output == sum(range(450)) + 1


def test_what_no_replay_could_repeat_is_refused(kit):
    async def forever():
        await asyncio.Event().wait()

    async def threaded():
        await asyncio.to_thread(print)

    def pooled():
        with ThreadPoolExecutor() as pool:
            return list(pool.map(note, "ab"))

    def late():
        step(lambda: 1, name="late")()

    @step
    def moment() -> datetime:
        return datetime.now(UTC)

    agree, untyped = step(lambda: True, name="agree"), step(lambda: datetime.now(UTC), name="raw")
    step_with_a_canvas = step(lambda: moment.s(), name="indirect")
    child = flow("child")(lambda value: None)
    producer = Producer(KombuConnection("memory://"))

    for body, words in {
        lambda: note.delay(1): "cannot start a run",
        lambda: current_run().state: "must leave current_run().state to a step",
        lambda: note.s(1): "return perform(canvas)",
        lambda: perform(note): "is not a signature",
        lambda: price("seven", 2): "takes 1 positional",
        lambda: note(datetime.now(UTC)): "but would arrive as",
        lambda: schedules.remove("job"): "must leave schedules to a step",
        lambda: kit.engine.app.send_task(
            "plain", producer=producer, ignore_result=True
        ): "leave sending the task plain",
        lambda: child(datetime.now(UTC)): "but would arrive as",
        lambda: perform(child.si({1: 2})): "but would arrive as",
        lambda: perform(branch(agree.s(), moment.s())): "but would arrive as",
        lambda: step_with_a_canvas(): "but would arrive as",
        lambda: perform(untyped.s() | sleep(1)): "but would arrive as",
        forever: "none of its calls can end",
        threaded: "Do that in a step",
        pooled: "from a thread",
        late: "no worker knows it",
    }.items():
        assert words in kit.run(flow("wrong")(body)).error
    assert ran == []
    with pytest.raises(duly.DulyError, match="only in a function under @flow"):
        perform(sleep(1))
    with pytest.raises(DefinitionError, match=r'Write @flow\("late"\)'):
        flow(late)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_call_that_is_not_awaited_fails_the_run_before_the_next(kit):
    def at_the_end():
        anote("dropped")

    def caught():
        anote("dropped")
        with suppress(Exception):
            note("next")

    async def unapproved():
        aperform(approval(), 1)
        await anote("next")

    async def in_a_task():
        async def inner():
            anote("dropped")

        await asyncio.gather(inner(), return_exceptions=True)

    for body in (at_the_end, caught, unapproved, in_a_task):
        assert "has not awaited" in kit.run(flow("careless")(body)).error
    assert ran == []

    @flow("cut-short")
    async def cut_short():
        one = asyncio.Semaphore()

        async def in_turn(call):
            async with one:
                return await call

        asyncio.create_task(anote("cancelled")).cancel()
        with suppress(InvalidValue):
            await asyncio.gather(*map(anote, ["fine", object()]))
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                await asyncio.gather(in_turn(aperform(sleep(9))), in_turn(anote("never")))
        return await anote("last")

    assert kit.run(cut_short).output == "last" and ran == ["last"]


def test_a_process_that_cannot_be_replaced_ends_its_oldest_functions_without_a_call(
    kit, monkeypatch
):
    monkeypatch.setitem(vars(limits.WAITING_FUNCTIONS), "value", 1)

    @flow("many")
    async def many(n):
        try:
            await asyncio.gather(aperform(wait_for("go")))
        finally:
            note(n)

    started = [kit.run(many, n) for n in range(5)]
    gc.collect()
    assert ran == []
    kit.emit("go")
    assert [kit.show(run).state for run in started] == ["succeeded"] * 5
    assert sorted(ran) == [0, 1, 2, 3, 4]
