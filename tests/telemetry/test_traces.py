import pytest

from duly import current_run, each, flow, sleep, step
from duly.telemetry.relay import NotSent


@pytest.fixture
def post(post, receiver, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
    post.watch()
    return post


@pytest.fixture
def echo():
    @step(name="echo")
    def echo(value):
        return value

    return echo


def tree(spans, parent=None):
    below = [(x.name, tree(spans, x.id)) for x in spans if x.parent == parent]
    return sorted(below)


def test_a_run_is_one_trace_with_its_attempts_items_and_waits(post, receiver, echo):
    @step(name="shaky", autoretry_for=(OSError,), retry_backoff=60, retry_jitter=False)
    def shaky(items):
        if current_run().attempt == 1:
            raise OSError("not yet")
        return items

    run = post.kit.run(flow("all", shaky.s() | sleep("2h") | each(echo.s())), ["unseen", "b"])
    post.send(), post.send()
    spans = receiver.spans
    fan = ("each(echo)", [("echo", []), ("echo", [])])
    assert tree(spans) == [("all", [fan, ("shaky", []), ("shaky", []), ("sleep", [])])]
    assert len({x.trace for x in spans}) == 1 and {x.about["duly.run"] for x in spans} == {run.id}
    assert {x.name: x.seconds for x in spans if x.seconds} == {"all": 7260, "sleep": 7200}
    [failed] = [x for x in spans if x.failed]
    assert failed.errors == [{"exception.type": "OSError", "exception.message": "not yet"}]
    assert b"unseen" not in receiver.raw and receiver.service == "duly"


def test_a_retry_adds_to_the_trace_only_what_it_ran(post, receiver, echo):
    @step(name="second")
    def second(value):
        assert current_run().attempt > 1

    run = post.kit.run(flow("two", echo.s() | second.s()), 1)
    post.send()
    post.kit.advance("1h")
    post.ledger.runs.retry(run.id)
    post.kit.advance(0)
    post.send()
    assert tree(receiver.spans) == [
        ("two", [("echo", []), ("second", [])]),
        ("two", [("second", [])]),
    ]
    assert len({x.trace for x in receiver.spans}) == 1
    assert [x.failed for x in receiver.spans if not x.parent] == [True, False]


def test_a_returned_canvas_is_in_the_trace_and_a_child_run_is_linked(post, receiver, echo):
    child = flow("child", echo.s())

    @step(name="more")
    def more(items):
        return echo.s(items) | each(echo.s())

    post.kit.run(flow("parent", more.s() | child.s()), [1])
    post.send()
    assert tree(receiver.spans) == [
        ("child", [("echo", [])]),
        ("parent", [("child", []), ("each(echo)", [("echo", [])]), ("echo", []), ("more", [])]),
    ]
    [root] = [x for x in receiver.spans if x.name == "child" and not x.parent]
    assert [x.links for x in receiver.spans if x.links] == [[(root.trace, root.id)]]


def test_a_large_each_has_spans_for_its_first_items_and_its_failures(post, receiver, monkeypatch):
    monkeypatch.setattr("duly.telemetry.spans.MAX_ITEMS", 3)

    @step(name="item")
    def item(number):
        return 1 / (number - 8)

    post.kit.run(flow("many", each(item.s(), errors="keep")), list(range(10)))
    post.send()
    items = [x.about["duly.address"][-1] for x in receiver.spans if x.name == "item"]
    assert sorted(items) == list("0128")


def test_spans_that_a_collector_refuses_are_sent_again_for_an_hour(post, receiver, echo):
    receiver.status = 404
    post.kit.run(flow("lost", echo.s()), 1)
    post.kit.advance("61m")
    post.send()
    post.kit.run(flow("kept", echo.s()), 1)
    with pytest.raises(NotSent):
        post.send()
    receiver.status = 200
    post.send()
    assert tree(receiver.spans) == [("kept", [("echo", [])])]


def test_a_run_whose_spans_are_bad_data_holds_up_no_other(post, receiver, echo):
    receiver.most_bytes = 2000
    post.kit.run(flow("large", each(echo.s())), list(range(15)))
    post.kit.run(flow("small", echo.s()), 1)
    post.send()
    assert tree(receiver.spans) == [("small", [("echo", [])])]


def test_the_usual_sampler_and_service_name_apply(post, receiver, echo, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.5")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "shop")
    post.watch()
    for number in range(40):
        post.kit.run(echo, number)
    post.send()
    traces = tree(receiver.spans)
    assert 0 < len(traces) < 40 and all(steps for _, steps in traces)
    assert receiver.service == "shop"
