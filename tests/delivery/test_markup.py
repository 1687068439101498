"""Apprise's real plugins, with their addresses turned to loopback."""

import html
import random
import re

import pytest
from apprise.plugins.discord import NotifyDiscord
from apprise.plugins.slack import NotifySlack
from apprise.plugins.telegram import NotifyTelegram

from duly.delivery.apprise_sender import split
from duly.delivery.extensions import without_mentions

TEXT = "<b>1</b> & *2* <!channel> @everyone a@example.com\n\n  [x](https://example.com/a_b)"
DISARMED = TEXT.replace("@everyone", "@\u200beveryone")


@pytest.fixture
def send(post, chat, monkeypatch):
    monkeypatch.setattr(NotifyTelegram, "notify_url", f"{chat.url}/bot")
    monkeypatch.setattr(NotifyDiscord, "notify_url", chat.url)
    monkeypatch.setattr(NotifySlack, "webhook_url", chat.url)
    chat.answer = lambda request: (200, {}, b"ok")
    post.policies(f"""
        [channels]
        telegram = "tgram://123456:abcdefg/42"
        discord = "discord://{"1" * 24}/{"a" * 64}"
        slack = "slack://TAAAAAAAA/BAAAAAAAA/aaaaaaaaaaaaaaaaaaaaaaaa"
        ntfy = "ntfy://127.0.0.1:{chat.port}/topic?mode=private"
    """)

    def send(channel, text):
        post.job(text, deliver=channel)
        run = post.after(5, post.start())
        assert run.delivery.state == "delivered", run.delivery
        return [request.json for request in chat.requests]

    return send


def test_telegram_gets_escaped_html_with_the_lines_as_they_were(send):
    (message,) = send("telegram", TEXT)
    assert message["text"] == "<b>job</b>\n" + html.escape(DISARMED, quote=False)
    assert message["parse_mode"] == "HTML"


def test_slack_gets_no_markup_and_no_mention(send):
    (message,) = send("slack", TEXT)
    assert (message["mrkdwn"], message["attachments"][0]["text"]) == (
        False,
        html.escape(DISARMED, False),
    )


def test_discord_gets_escaped_markdown_and_links_that_still_work(send):
    (message,) = send("discord", TEXT)
    assert message["content"] == (
        "job\r\n\\<b>1\\</b> & \\*2\\* \\<!channel> @\u200beveryone a@example.com\n\n"
        "  \\[x](https://example.com/a_b)"
    )


@pytest.mark.parametrize("text", ["Done.@everyone", "x@here", "a/@channel", "-@ann", "@**all**"])
def test_a_mention_is_disarmed_whatever_it_follows(text):
    assert without_mentions(text) == text.replace("@", "@\u200b")


def test_addresses_are_no_mentions():
    text = "ann@example.com, bob@allied.example, https://example.com/@ann"
    assert without_mentions(text) == text


def test_discords_429_is_waited_out_in_the_ledger(send, chat):
    chat.script.append((429, {"Retry-After": 4}))
    assert len(send("discord", "Hi")) == 2


@pytest.mark.parametrize(
    ("channel", "field", "size", "most"),
    [
        ("telegram", "text", lambda x: len(html.unescape(x).encode("utf-16-le")) // 2, 4096),
        ("discord", "content", len, 2000),
        ("ntfy", "message", lambda x: len(x.encode()), 4096),
    ],
)
def test_long_text_is_split_in_order_within_each_services_limit(send, channel, field, size, most):
    parts = [x[field] for x in send(channel, " ".join(f"w{n}<*😀@a" for n in range(900)))]
    assert len(parts) > 1
    assert max(map(size, parts)) <= most
    assert re.findall(r"w(\d+)", "".join(parts)) == list(map(str, range(900)))


def test_splitting_loses_nothing_but_space():
    dice = random.Random(6)
    for _ in range(300):
        text = "".join(dice.choices(["a", "é", "😀", " ", "\n", "\n\n", "long" * 9], k=80))
        most = dice.randint(4, 60)
        parts = list(split(text, most, lambda part, most=most: len(part.encode()) <= most))
        assert all(0 < len(part.encode()) <= most for part in parts)
        assert "".join("".join(parts).split()) == "".join(text.split())
