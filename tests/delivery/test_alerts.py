import pytest

from duly import flow, step
from duly.operations import inbox
from duly.schedule import journal

FLAKY = "[job]\ncommand = 'test -e mended'\n"


def fail(post, times):
    for _ in range(times):
        assert post.start().state == "failed"
        post.alert()


@pytest.mark.parametrize("more", ["", "on_failure = 'review'"])
def test_23_failures_give_one_alert_and_the_recovery_one_more(post, owner, more):
    post.publish(FLAKY + more)
    fail(post, 3)
    inbox.decide(post, post.inbox[0], approved=False)
    fail(post, 20)
    (post.root / "mended").touch()
    post.start(), post.start(), post.alert()
    first, second = owner.texts
    assert "exited with status 1" in first
    assert second == "job: it works again"
    (post.root / "mended").unlink()
    fail(post, 2)
    assert len(owner.texts) == 3


def test_with_no_channel_alerts_are_in_the_inbox_and_the_failure_log(post, owner):
    post.policies("alerts = false")
    post.publish(FLAKY)
    fail(post, 3)
    assert [(item.kind, item.name) for item in post.inbox] == [("alert", "job")]
    (post.root / "mended").touch()
    post.start()
    journal.flush(post.ledger, post.workspace)
    log = (post.root / ".duly/logs/failures.log").read_text()
    assert (log.count("event=alert"), log.count("event=recovered")) == (1, 1)
    assert post.inbox == post.alert() == owner.texts == []


def test_a_job_can_keep_its_alerts_out_of_the_channels(post, owner):
    post.publish(FLAKY + "alerts = false")
    fail(post, 1)
    assert (len(post.inbox), owner.texts) == (1, [])


def test_only_a_critical_alert_passes_quiet_hours(post, owner):
    post.at("2027-03-01T02:00Z")
    post.publish(FLAKY + "[vital]\ncommand = 'false'\non_failure = 'retry'")
    post.start(), post.after("1h", post.start("vital")), post.alert()
    assert [text.split("\n")[0] for text in owner.texts] == [
        "vital: critical: it failed after 3 tries"
    ]
    post.kit.advance("5h")
    assert owner.texts[1].startswith("job: it is failing")


def test_missed_slots_are_told_together_and_once(post, owner):
    post.publish("\n".join(f"{name} = {{ every = '1h', command = 'true' }}" for name in "abc"))
    post.tick("2027-03-01T16:30Z"), post.alert()
    assert [text[:16] for text in owner.texts] == ["a, b, c: missed:"]
    post.tick("2027-03-01T17:00Z"), post.alert()
    assert owner.texts[1:] == ["a, b, c: it works again"]


def test_schedulers_that_overlap_or_die_send_each_alert_once(post, owner, monkeypatch):
    post.ledger.notices.post("provider:x", "x", "paused")
    submit = post.ledger.runs.submit

    def die(*args):
        submit(*args)
        raise SystemExit

    def overlap(*args):
        monkeypatch.setattr(post.ledger.runs, "submit", submit)
        post.ledger.notices.post("provider:y", "y", "paused")
        post.alert()
        return submit(*args)

    monkeypatch.setattr(post.ledger.runs, "submit", die)
    with pytest.raises(SystemExit):
        post.alert()
    monkeypatch.setattr(post.ledger.runs, "submit", overlap)
    post.alert()
    assert (owner.texts, post.alert()) == (["x: paused", "y: paused"], [])


def test_an_alert_is_not_mailed_to_others_without_approval(post, mail):
    post.policies(f"alerts = 'list'\nchannels.list = '{mail.url}'")
    post.ledger.notices.post("late:x", "x", "late")
    (run,) = post.alert()
    assert (post.kit.show(run).delivery.state, mail.mails) == ("awaiting approval", [])
    post.kit.approve(run)
    assert (mail.texts, post.alert()) == (["x: late"], [])


def test_alerts_wait_while_the_policies_cannot_be_read(post, owner):
    post.ledger.notices.post("late:x", "x", "late")
    post.policies("[oops")
    assert post.alert() == []
    post.policies("")
    post.alert()
    assert owner.texts == ["x: late"]


def test_an_alert_that_cannot_be_sent_raises_no_further_ones(post, owner):
    owner.answer = lambda request: 404
    post.ledger.notices.post("late:x", "x", "late")
    assert [post.kit.show(run).name for run in post.alert()] == ["duly.alert"]
    assert (post.alert(), len(owner.requests)) == ([], 1)


def test_an_alert_whose_outcome_is_unknown_is_sent_again_and_asks_nobody(post, owner):
    owner.script += [502, 504]
    post.ledger.notices.post("late:x", "x", "late")
    (run,) = post.alert()
    assert (post.after("1m", run).state, owner.texts) == ("succeeded", ["x: late"])
    assert [item.kind for item in post.inbox] == ["alert"]


def test_a_cap_gives_one_alert_and_not_a_second_for_the_failure(post, owner, chat):
    post.policies(f"""
        providers.local.base_url = "{chat.url}/v1"
        prices."local/tiny" = {{ input = 1000.0, output = 1000.0 }}
    """)
    post.publish("job = { prompt = 'Hi', model = 'local/tiny', budget = { day = 0.000001 } }")
    fail(post, 2)
    assert (len(owner.texts), len(post.inbox), owner.texts[0].count("job: ")) == (1, 1, 1)
    assert "BudgetExceeded" in owner.texts[0]


@pytest.mark.parametrize(
    ("says", "check"),
    [
        ("Saved", "'test -s out/report.md'"),
        ("Fetching\n===DONE_ERR=== source unavailable", "{ fail_pattern = '===DONE_ERR===' }"),
        ("What would you like me to do?", "\"grep -q '^## Top'\""),
    ],
)
def test_a_green_run_that_did_nothing_is_not_delivered_and_alerts(post, chat, owner, says, check):
    post.job(says, more=f"verify = {check}")
    fail(post, 2)
    assert (chat.requests, len(owner.texts)) == ([], 1)


def test_a_flow_that_code_has_called_fails_to_its_caller_alone(post):
    @step
    def broken() -> None:
        raise ValueError

    assert post.kit.run(flow("called", broken.s())).state == "failed"
    assert post.inbox == post.alert() == []


def test_an_alert_channel_that_is_broken_or_public_keeps_it_from_no_other(post, owner, mail):
    post.policies(f"""
        alerts = ["bad", "list", "me"]
        channels = {{ bad = "nonesuch://x", list = "{mail.url}" }}
    """)
    post.ledger.notices.post("late:x", "x", "late")
    post.alert()
    assert (owner.texts, mail.mails) == (["x: late"], [])


def test_a_draft_is_quoted_only_to_its_owner(post, chat, owner):
    post.policies("alerts = ['team', 'me']")
    post.job("Unapproved", more="approve = true")
    post.start(), post.alert()
    assert ["Unapproved" in text for text in chat.texts + owner.texts] == [False, True]


def test_an_alert_leaves_a_full_server(post, owner):
    post.ledger.connection.call("CONFIG", "SET", "maxmemory", 1)
    post.ledger.notices.post("disk", "retention", "the disk is full")
    post.alert()
    assert "the disk is full" in owner.texts[0]
