import pytest

from duly import step
from duly.ledger import keys, replies
from duly.ledger.feeds import JOURNAL, Feed
from duly.schedule import journal
from duly.telemetry import app
from duly.telemetry.subscribers import Subscribers


@pytest.fixture
def broken():
    @step(name="broken")
    def broken():
        raise ValueError("no")

    return broken


def test_nothing_is_kept_for_watchers_that_are_off_or_gone_for_a_day(post, broken):
    assert list(app.reporters(post.kit.engine)) == []
    post.kit.run(broken)
    for subscriber in ("metrics", "sentry", "traces"):
        Subscribers(post.ledger.connection).keep_on(subscriber)
    post.kit.advance("25h")
    post.kit.run(broken)
    kept = ("duly:counters", keys.FEED + "sentry", keys.FEED + "traces")
    assert post.ledger.connection.call("EXISTS", *kept) == 0
    Subscribers(post.ledger.connection).keep_on("sentry")
    post.kit.run(broken)
    assert post.ledger.connection.call("EXISTS", *kept) == 1


def test_lines_that_cannot_be_written_stay_in_the_journal(post, broken):
    run, file = post.kit.run(broken), post.workspace.private("logs") / "events.log"
    file.symlink_to(post.root / "no/such/folder")
    with pytest.raises(OSError, match="No such file"):
        journal.flush(post.ledger, post.workspace)
    file.unlink()
    assert [journal.flush(post.ledger, post.workspace) for _ in "12"] == [True, False]
    assert file.read_text().count(run.id) == 1


def test_one_reader_has_a_feed_at_a_time_and_one_that_died_has_lost_nothing(post, broken):
    runs, seen = [post.kit.run(broken).id for _ in range(3)], []
    connection, feed = post.ledger.connection, Feed(post.ledger.connection, JOURNAL)
    connection.run(
        replies.FEED, {"key": keys.FEED + JOURNAL, "holder": "dead", "lease": 60_000, "most": 2}
    )
    assert not feed.read(2, seen.extend)
    connection.call("PEXPIRE", f"{keys.FEED}{JOURNAL}:turn", 0)
    while feed.read(2, seen.extend):
        pass
    assert [event["run"] for event in seen if event["event"] == "failed"] == runs


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"SENTRY_DSN": "not-a-dsn"}, "SENTRY_DSN is not a DSN"),
        (
            {
                "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1",
                "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
            },
            "OTLP over HTTP",
        ),
    ],
)
def test_a_setting_that_cannot_work_is_named_and_stops_no_worker(
    post, monkeypatch, caplog, variables, said
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert list(app.reporters(post.kit.engine)) == [] and said in caplog.text
