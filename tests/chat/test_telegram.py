"""Buttons in Telegram, with the scheduler's real pollers on the kit's ledger."""

import pytest
import requests
from celery import group

from duly import approval, flow, step
from duly.chat import checks
from duly.config.settings import Settings
from duly.errors import DefinitionError
from duly.operations import audit, inbox, runs
from support import until
from support.telegram import ADA, BOB, TOKEN


def test_only_an_approver_counts_and_only_once_and_the_message_says_who(office, telegram, readers):
    run = office.ask("<b>Hello_ @everyone")
    card = telegram.wait_for("job: Send this to readers?\n\n<b>Hello_ @\u200beveryone")
    assert list(telegram.buttons(card)) == ["Approve", "Reject"]
    with office.scheduler():
        assert "Your id is 77" in telegram.told(telegram.tap(card, "Approve", BOB))
        telegram.reply(card, "Bob's words", BOB)
        first, second = telegram.tap(card, "Approve"), telegram.tap(card, "Reject")
        assert telegram.told(first) == "Approved: send it."
        assert telegram.told(second) == "Approved by Ada (42). Nothing was done."
        telegram.wait_for("Approved by Ada (42).", buttons=False)
    assert office.after(0, run.id).state == "succeeded"
    assert readers.texts == ["<b>Hello_ @everyone"]
    (change,) = (x for x in audit.changes(office) if x.action.startswith("inbox"))
    assert (change.by, change.via, change.action) == ("Ada (42)", "telegram", "inbox.approve")


def test_a_reply_replaces_the_draft_which_still_needs_a_tap(office, telegram, readers):
    run = office.ask()
    card = telegram.wait_for("Hello")
    with office.scheduler():
        telegram.reply(card, "looks good")
        mistake = telegram.wait_for("Edited by Ada (42):\nlooks good")
        assert "has changed" in telegram.told(telegram.tap(card, "Approve"))
        telegram.told(telegram.tap(mistake, "Undo edit"))
        telegram.reply(telegram.wait_for("Hello"), None)  # such as a sticker
        telegram.wait_for("Only text can replace", buttons=False)
        telegram.reply(card, "🙂" * 2048)
        telegram.wait_for("the reply has the rest")
        telegram.reply(card, "Good morning", kind="edited_message")
        telegram.told(telegram.tap(telegram.wait_for("Good morning"), "Approve"))
    office.after(0, run.id)
    assert readers.texts == ["Good morning"]
    assert not [x for x in telegram.refused if "Conflict" not in x]


def test_an_edit_must_fit_the_next_step_and_a_runs_questions_come_in_turn(office, telegram):
    @step
    def pay(amount: int) -> int:
        return amount

    @step
    def price() -> int:
        return 5

    both = price.s() | group(approval("Pay A?") | pay.s(), approval("Pay B?") | pay.s())
    run = flow("paying", both).delay()
    office.kit.advance(0)
    office.alert()
    card = telegram.wait_for("Pay A?\n\n5")
    with office.scheduler():
        for wrong, said in (("seven", "is not JSON"), ('"seven"', "nothing was approved")):
            telegram.reply(card, wrong)
            telegram.wait_for(said, buttons=False)
        telegram.reply(card, "7")
        telegram.told(telegram.tap(telegram.wait_for("Edited by"), "Approve"))
        until(lambda: office.kit.advance(0) or "Pay B?" in telegram.messages[-1]["text"])
        telegram.told(telegram.tap(telegram.wait_for("Pay B?"), "Approve"))
    assert office.after(0, run.id).output == [7, 5]


def test_a_message_follows_an_answer_given_elsewhere_and_never_answers_a_later_draft(
    office, telegram, readers
):
    run = office.ask(more="approve = '1h'")
    old = telegram.wait_for("Hello")
    telegram.floods["editMessageText"] = 1
    with office.scheduler():
        inbox.decide(office, office.inbox[0], approved=False, by="Cy")
        telegram.wait_for("Rejected by Cy.", buttons=False)
        office.after(1, run.id)
        runs.retry(office, runs.find(office.ledger, run.id))
        office.after(0, run.id)
        office.alert()
        assert "Nothing was done" in telegram.told(telegram.tap(old, "Approve"))
        assert telegram.wait_for("Hello")["message_id"] != old["message_id"]
        office.after("2h", run.id)
        telegram.wait_for("Nobody answered: its approval expired.", buttons=False)
    assert not readers.texts


@pytest.mark.parametrize("policy", ["", "on_failure = 'review'"])
def test_a_failure_has_retry_and_its_message_says_if_it_fails_again(office, telegram, policy):
    run = office.fail(policy)
    card = telegram.wait_for("exited with status 1")
    assert list(telegram.buttons(card)) == ["Retry", "Dismiss"]
    with office.scheduler():
        office.kit.advance(1)
        assert telegram.told(telegram.tap(card, "Retry")).startswith("Retried")
        assert office.after(1, run.id).state == "failed"
        again = telegram.wait_for("Retried by Ada (42). It has failed again.")
        assert telegram.told(telegram.tap(card, "Retry")).endswith("Nothing was done.")
        (office.root / "mended").touch()
        telegram.told(telegram.tap(again, "Retry"))
        assert (office.after(1, run.id).state, office.worked) == ("succeeded", 3)
        telegram.wait_for("Retried by Ada (42).", buttons=False)
    office.alert()
    telegram.wait_for("it works again", buttons=False)  # through Apprise


def test_an_unknown_outcome_is_asked_about_and_an_outage_is_one_message(office, telegram, readers):
    readers.script.append(500)
    run = office.ask(more="")
    card = telegram.wait_for("Approve: send it now. Reject: treat it as sent.")
    with office.scheduler():
        telegram.told(telegram.tap(card, "Approve"))
    assert (office.after(0, run.id).state, readers.texts) == ("succeeded", ["Hello"])
    office.publish("".join(f"[j{n}]\ncommand = 'false'\n" for n in range(11)))
    for n in range(11):
        office.start(f"j{n}")
    office.alert()
    assert len(telegram.messages) == 2
    assert "j0, j1" in telegram.messages[1]["text"]


def test_a_long_draft_is_shown_whole_before_its_buttons(office, telegram):
    words = [f"🙂{n}" for n in range(2000)]
    telegram.floods["sendMessage"] = 1
    run = office.ask(" ".join(words))
    office.after(5, run.id)
    *parts, card = telegram.messages
    assert " ".join(x["text"] for x in parts).split()[5:] == words
    assert "The whole text is above" in card["text"]
    assert [bool(telegram.buttons(x)) for x in telegram.messages] == [False] * len(parts) + [True]
    with office.scheduler():
        telegram.reply(parts[0], "Shorter")
        telegram.wait_for("Edited by Ada (42):\nShorter")


def test_two_hosts_have_one_poller_and_another_program_is_reported(office, telegram):
    def notices():
        return [x.question for x in office.inbox]

    office.policies(telegram.channel() + telegram.channel("team", [ADA, BOB], chat=-5))
    with office.scheduler(), office.scheduler():
        until(lambda: len(telegram.requests) > 1)
        assert not telegram.refused
        url = f"{telegram.url}/bot{TOKEN}/getUpdates"
        until(lambda: requests.post(url, json={}, timeout=30) and notices())
        assert "another program polls its bot" in notices()[0]
        until(lambda: not notices())
        telegram.webhook = "https://example.com/"
        until(lambda: "has a webhook set" in str(notices()))
        assert "has a webhook set" in next(checks.check_buttons(office)).message
        office.policies("")
        until(lambda: not notices())


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"url": "tgram://1:a/2", "approvers": "@ada"}, "Telegram's numbers"),
        ({"url": "ntfy://topic", "approvers": [1]}, "starts with tgram:// or slack://"),
        ({"url": "slack://xoxb-1/C1", "approvers": "U1"}, "need an `app_token`"),
        ({"url": "tgram://1:a/2", "approvers": 1, "public": True}, "would get drafts"),
        ({"command": "cat", "approvers": "1"}, "`approvers` is for a channel with a `url`"),
    ],
)
def test_approvers_that_could_not_work_are_refused(options, said):
    with pytest.raises(DefinitionError, match=said):
        Settings.parse({"channels": {"me": options}})
