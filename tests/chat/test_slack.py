"""What is Slack's own about its buttons. test_telegram.py has what the services share."""

import json

import pytest

from duly.operations import audit
from support import until
from support.slack import APP_TOKEN, BOB, BOT_TOKEN, CHANNEL, Slack


@pytest.fixture
def slack(office):
    with Slack() as slack:
        office.policies(slack.channel())
        yield slack


def test_only_an_approver_counts_and_only_once_and_the_message_says_who(office, slack, readers):
    run = office.ask(draft := "<!channel> & <https://example.com|your bank> " + "<&> " * 600)
    card = slack.wait_for("Send this to readers?")
    assert "<" not in json.dumps(card) and slack.text(card).count("<&>") == 600
    with office.scheduler():
        assert f"Your id is {BOB['id']}" in slack.tap(card, "Approve", BOB)
        slack.refresh()
        assert slack.tap(card, "Approve") == "Approved: send it."
        assert slack.tap(card, "Reject") == "Approved by ada (U012AB3CD). Nothing was done."
        slack.wait_for("Approved by ada (U012AB3CD).", buttons=False)
    assert office.after(0, run.id).state == "succeeded"
    assert [x.count("<&>") for x in readers.texts] == [draft.count("<&>")]
    assert [x.via for x in audit.changes(office) if x.action == "inbox.approve"] == ["slack"]


def test_a_reply_in_the_thread_replaces_the_draft_as_it_was_typed(office, slack, readers):
    run = office.ask()
    card = slack.wait_for("Hello")
    with office.scheduler():
        slack.reply(card, "Bob's words", BOB)
        first = slack.reply(card, "first")
        slack.wait_for("first")
        slack.reply(
            card, "a &lt; b &amp;amp; <http://example.com|example.com> <https://a.example/>"
        )
        # As when Slack adds a link's preview to the older reply.
        changed = {"type": "message", "subtype": "message_changed", "channel": CHANNEL}
        assert slack.event(changed | {"message": first}) == ""
        assert "has changed" in slack.tap(card, "Approve")
        slack.tap(slack.wait_for("a < b"), "Approve")
    office.after(0, run.id)
    assert readers.texts == ["a < b &amp; example.com https://a.example/"]


def test_a_failure_is_retried_and_its_recovery_comes_as_a_plain_message(office, slack):
    run = office.fail()
    (office.root / "mended").touch()
    with office.scheduler():
        assert slack.tap(slack.wait_for("exited with status 1"), "Retry").startswith("Retried")
    assert office.after(1, run.id).state == "succeeded"
    office.alert()
    slack.wait_for("it works again", buttons=False)


def test_a_wrong_token_and_another_program_on_the_app_are_reported(
    office, slack, monkeypatch, caplog
):
    def notices():
        return " ".join(x.question for x in office.inbox)

    monkeypatch.setattr("duly.chat.slack.SHARED_SECONDS", 0)
    office.policies(slack.channel("xapp-1-wrong"))
    with office.scheduler():
        until(lambda: "invalid_auth" in notices())
        slack.other_connections = 1
        office.policies(slack.channel())
        until(lambda: "another program is connected" in notices())
        slack.other_connections = 0
        until(lambda: not notices())
    assert not [x for x in (APP_TOKEN, BOT_TOKEN, "ticket=") if x in caplog.text]
