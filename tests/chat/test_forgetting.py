"""Alerts and their cards quote a run, and are erased with it."""

from retention.traces import PRIVATE, forget, traces

from duly.ledger.retention import RetentionService
from duly.operations import inbox


def test_a_forgotten_draft_and_error_leave_their_alerts_and_cards(office, telegram, tmp_path):
    ledger = office.ledger
    ledger.location.root, ledger.location.url = tmp_path, ""
    asked = office.ask(PRIVATE)
    inbox.decide(office, inbox.items(ledger)[0], approved=False)
    office.publish("[other]\ncommand = 'cat says.txt >&2; false'")
    failed = office.start("other")
    office.alert()
    RetentionService(ledger).save()
    assert len([x for x in telegram.messages if PRIVATE in x["text"]]) == 2
    (office.root / "says.txt").unlink()

    done = forget(office.kit, ledger.history.records([asked.id, failed.id])).done

    assert len([run for run in done if run.startswith("duly.alert@")]) == 2
    assert traces(ledger, tmp_path) == []
