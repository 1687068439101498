from datetime import datetime

import pytest

from duly import deliver, flow, step


@pytest.fixture
def news(tmp_path, monkeypatch, chat, mail):
    for folder in ("beat", "policies"):
        (tmp_path / folder).mkdir()
    (tmp_path / "beat/jobs.toml").touch()
    (tmp_path / "policies/channels.toml").write_text(f"""
        [channels]
        team = "{chat.apprise_url}"
        list = "{mail.url}"
        unset = "${{NOT_SET_IN_TESTS}}"
        printer.command = "touch printed"
    """)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("duly.celery.engine.Engine.current", None)

    @step
    def write(text: str) -> str:
        return text

    return lambda *channels: flow("news", write.s() | deliver(*channels))


def test_the_kit_sends_nothing_and_keeps_what_would_have_gone(news, duly_kit, chat, tmp_path):
    duly_kit.now = datetime(2027, 3, 1, 12).astimezone()  # quiet hours would put the printer first
    telling = news("team", "unset", "printer")
    assert duly_kit.run(telling, "NO_REPLY").delivery.state == "silent"
    run = duly_kit.run(telling, "Hi")
    assert [(x.channel, x.text, x.run) for x in duly_kit.sent] == [
        (channel, "Hi", run.id) for channel in ("team", "unset", "printer")
    ]
    assert (run.state, chat.requests, (tmp_path / "printed").exists()) == ("succeeded", [], False)


def test_mail_needs_approval_under_the_kit_too(news, duly_kit, mail):
    run = duly_kit.run(news("list"), "Hi")
    assert (run.delivery.state, duly_kit.sent) == ("awaiting approval", [])
    duly_kit.approve(run, edit="Better")
    assert ([x.text for x in duly_kit.sent], mail.mails) == (["Better"], [])


def test_the_kit_really_sends_when_asked_to(news, duly_kit, chat):
    duly_kit.really_sends = True
    duly_kit.run(news("team"), "Hi")
    assert chat.texts == ["Hi"]
