"""`delay_many` checks everything first, and `fair` makes tenants take turns."""

import asyncio

import pytest
from pydantic import BaseModel

from duly import each, flow, limits, step
from duly.errors import Conflict, DefinitionError, InvalidValue, Unavailable


class Order(BaseModel):
    number: int


def recorded(kit):
    return kit.ledger.connection.call("ZCARD", "duly:created")


def test_many_runs_start_in_order_with_the_options_given(kit):
    seen = []

    @step
    def note(number: int, text: str = "") -> int:
        seen.append(number)
        return number + len(text)

    items = [{"number": 0}, (1, "x" * 5000), *range(2, 230)]
    results = flow("note", note.s()).delay_many(iter(items), tags={"import": "7"})

    assert results[1].get() == 5001 and seen == list(range(230))
    assert kit.show(results[-1].id).tags == {"import": "7"}
    assert note.delay_many([]) == []
    assert asyncio.run(note.adelay_many([7]))[0].get() == 7


def test_bad_input_names_the_item_and_its_field_and_starts_nothing(kit, monkeypatch):
    @step
    def ship(order: Order) -> None: ...

    good = [{"order": {"number": n}} for n in range(150)]
    for items, options, words in [
        ([*good, {"order": {"number": "x"}}], {}, r"Item 150: .*order\.number"),
        ([*good, {"ordre": {}}], {}, "Item 150: .*Did you mean 'order'"),
        (good[0], {}, "takes a list"),
        (good[:2], {"task_ids": ["a"]}, "one id for each of the 2 items"),
        (good[:2], {"task_ids": ["a", "a"]}, "Item 1: Item 0 has the id 'a' too"),
        (good[:2], {"task_ids": ["a", ""]}, "Item 1: '' cannot be a run's id"),
    ]:
        with pytest.raises(InvalidValue, match=words):
            ship.delay_many(items, **options)
    monkeypatch.setitem(vars(limits.BULK_RUNS), "value", 5)
    with pytest.raises(InvalidValue, match="DULY_MAX_BULK_RUNS"):
        ship.delay_many(iter(int, 1))
    assert recorded(kit) == 0


def test_with_ids_a_call_that_was_cut_short_can_be_made_again(kit, monkeypatch):
    echo, connection = step(lambda value: value, name="echo"), kit.ledger.connection
    ids, run = [f"order-{n}" for n in range(150)], connection.run

    def fail_after_one_request(*request):
        if recorded(kit):
            raise Unavailable("Redis is away.")
        return run(*request)

    with monkeypatch.context() as patch, pytest.raises(Unavailable, match="least 100 runs have"):
        patch.setattr(connection, "run", fail_after_one_request)
        echo.delay_many(range(150), task_ids=ids)
    with pytest.raises(Conflict, match="Item 1: Run 'order-3' was started with other input"):
        echo.delay_many([1, 2], task_ids=["new", "order-3"])
    assert recorded(kit) == 100
    assert [x.id for x in echo.delay_many(range(150), task_ids=ids)] == ids
    assert recorded(kit) == 150


@pytest.mark.parametrize("where", ["queue", "flow's limit", "step's limit"])
def test_a_tenant_waits_for_one_turn_of_another_tenants_backlog(kit, where):
    seen = []

    @step(**{"concurrency": 1} if where == "step's limit" else {})
    def export(tenant: str) -> None:
        seen.append(tenant)
        if len(seen) == 10:
            exports.delay(tenant="small")

    limit = {"concurrency": 2} if where == "flow's limit" else {}
    exports = flow("exports", export.s(), fair="{tenant}", **limit)
    exports.delay_many(["large"] * 60)
    kit.settle()
    assert len(seen) == 61 and seen.index("small") <= 13
    assert kit.ledger.connection.call("KEYS", "duly:places:*") == []


def test_the_child_runs_of_tenants_take_turns_too(kit):
    seen = []
    inner = flow("inner", step(lambda tenant: seen.append(tenant), name="note").s())
    exports = flow(
        "exports",
        step(lambda tenant: [tenant] * 9, name="split").s() | each(inner.s()),
        fair="{tenant}",
    )
    starts = step(lambda tenant: len(inner.delay_many([tenant] * 9)), name="starts")
    flow("starter", starts.s(), fair="{tenant}").delay_many(["a", "b"])
    kit.settle()
    assert "".join(seen[:6]) == "aababa"
    tenants = [kit.ledger.runs.get(x.id)["fair"] for x in exports.delay_many(["a", "b"])]
    kit.settle()
    children = [x["fair"] for x in kit.ledger.history.runs("inner")]
    assert [children.count(x) for x in tenants] == [18, 18]


def test_a_queue_that_is_never_empty_forgets_the_tenants_that_have_left(kit):
    sizes = []

    @step
    def export(tenant: str) -> None:
        if tenant == "large":
            exports.delay(f"tenant-{len(sizes)}")
            sizes.append(kit.ledger.connection.call("HLEN", f"duly:places:celery|{export.name}"))

    exports = flow("exports", export.s(), fair="{tenant}")
    exports.delay_many(["large"] * 120)
    kit.settle()
    assert 0 < max(sizes) < 30


def test_a_wrong_fair_key_is_named(kit):
    echo = step(lambda tenant: tenant, name="echo")
    with pytest.raises(DefinitionError, match=r'as in "{tenant}"'):
        flow("a", echo.s(), fair="tenant")
    with pytest.raises(InvalidValue, match="Did you mean 'tenant'"):
        flow("b", echo.s(), fair="{tennant}").delay("t")
