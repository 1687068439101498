"""Apprise's real plugins, with their addresses turned to loopback."""

import html
import random
import re

import pytest
from apprise.plugins.discord import NotifyDiscord
from apprise.plugins.slack import NotifySlack
from apprise.plugins.telegram import NotifyTelegram

from duly.delivery import markdown
from duly.delivery.apprise_sender import split
from duly.delivery.extensions import without_mentions
from support.receivers import Chats

TEXT = "<b>1</b> & *2* <!channel> @everyone a@example.com\n\n  [x](https://example.com/a_b)"
DISARMED = TEXT.replace("@everyone", "@\u200beveryone")


@pytest.fixture
def chat():
    with Chats() as chats:
        yield chats


@pytest.fixture
def send(post, chat, monkeypatch):
    monkeypatch.setattr(NotifyTelegram, "notify_url", f"{chat.url}/telegram/bot")
    monkeypatch.setattr(NotifyDiscord, "notify_url", f"{chat.url}/discord")
    monkeypatch.setattr(NotifySlack, "webhook_url", f"{chat.url}/slack")
    monkeypatch.setattr(NotifySlack, "throttle", lambda *_, **__: None)
    urls = {
        "telegram": "tgram://123456:abcdefg/42",
        "discord": f"discord://{'1' * 24}/{'a' * 64}",
        "slack": (slack := "slack://TAAAAAAAA/BAAAAAAAA/aaaaaaaaaaaaaaaaaaaaaaaa"),
        "slack-blocks": f"{slack}?blocks=yes",
        "mattermost": f"mmost://127.0.0.1:{chat.port}/mattermost/token",
        "ntfy": f"ntfy://127.0.0.1:{chat.port}/topic?mode=private",
    }

    def send(channel, text, format="text"):
        chat.requests.clear()
        post.policies(f"channels.{channel} = {{ url = '{urls[channel]}', format = '{format}' }}")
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


@pytest.mark.parametrize("channel", ["mattermost", "discord", "telegram", "slack"])
def test_code_arrives_as_it_was_written_even_if_it_is_cut(send, channel):
    block = "".join(f"@step  # {n} <!-- -->\n" for n in range(300))
    parts = send(channel, f"@ann, run `npm i @types/node`:\n\n```py\n{block}```\n@bob", "markdown")
    sent = str(parts)
    assert re.findall(r"(.)\\u200b(\w*)", sent) == [("@", "ann"), ("@", "bob")]
    assert sent.count("@step") == 300 and "@types/node" in sent
    assert channel == "telegram" or all(str(x).count("```") == 2 for x in parts)


@pytest.mark.parametrize(
    "text",
    [
        "`@all",
        "\\`@all`",
        "    @all",
        "``@all`",
        "```@all\nx\n```",
        "`a\n\n@all`",
        "<div>\n`@all`\n</div>",
        "a | b\n-|-\n`a | @all`",
        "https://example.com/`a @all`",
        "`\ue0009\ue000` ab @all",
    ],
)
def test_what_only_looks_like_code_is_disarmed(text):
    assert markdown.without_mentions(text, code_is_safe=True) == text.replace("@", "@\u200b")


def test_a_call_to_everyone_stays_in_code_only_where_that_is_known_to_be_safe(send):
    text = "`@here <@123>`\n\n~~~\n@everyone\n~~~\n\n    @all"
    assert send("mattermost", text, "markdown")[0]["text"].endswith(text)
    assert send("discord", text, "markdown")[0]["content"].count("@\u200b") == 4


@pytest.mark.parametrize("format", ["text", "markdown"])
@pytest.mark.parametrize("channel", ["telegram", "discord", "slack-blocks", "mattermost", "ntfy"])
def test_each_service_takes_whatever_is_printed(send, channel, format):
    pieces = ["*", "**", "_", "`", "\n```\n", "<b>", "&", "[a](", ")", "\\", "\n# ", "\n> ", "@a"]
    pieces += [
        "\n- ",
        "\x1b[0m\x1b[0m",
        '""',
        "😀",
        "é",
        " word ",
        "\n\n",
        "https://example.com/a_b",
    ]
    dice = random.Random(channel + format)
    text = "".join(dice.choices(pieces, k=1000)) + "\x1b[0m." * 1600 * (channel == "ntfy")
    assert str(send(channel, text, format)).count("word") == text.count("word")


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
