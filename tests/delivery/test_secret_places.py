import os
import time

import pytest

from duly import secrets
from duly.config.settings import settings_of
from duly.delivery.checks import check_channels
from duly.errors import DefinitionError


@pytest.mark.parametrize(
    ("policy", "value", "hidden"),
    [
        ('channels.a = "${X}"', "json://127.0.0.1:9/urlsecret123456", True),
        ('channels.a.url = "json://127.0.0.1:9/s/${X}"', "abcdefgh1234", True),
        ('channels.a.url = "tgram://${X}/${UNSET}"', "123456:AAbbCCdd", True),
        ('channels.a.url = "mailto://me:${X}@example.com"', "123456789", True),
        ('channels.a = { webhook = "http://localhost/", secret = "${X}" }', "123456789", True),
        ('hooks.a.secret = ["${UNSET}", "${X}"]', "abcdefgh1234", True),
        ('providers.a.api_key = "${X}"', "abcdefgh1234", True),
        ('mcp.a.headers = { X-Who = "Key ${X}" }', "abcdefgh1234", True),
        ('mcp.a.env = { DB = "${X}" }', "abcdefgh1234", True),
        ('oauth.a.refresh_token = "${X}"', "abcdefgh1234", True),
        ('watchdog.ping = "${X}"', "https://example.com/0b1c2d3e", True),
        ('channels.a.url = "json://${X}/s"', "chat.example.com", False),
        ('channels.a.webhook = "${X}/in"', "https://example.com", False),
        ('channels.a.url = "tgram://1:abc/${X}"', "-1001234567890", False),
        ('channels.a.pull_request = "${X}"', "Acme/Website", False),
        ('mcp.a.env = { GIT_REPO = "${X}" }', "Acme/Website", False),
        ('providers.a.base_url = "${X}"', "http://localhost:11434/v1", False),
    ],
)
def test_a_variable_is_a_secret_by_where_an_edit_puts_it(post, monkeypatch, policy, value, hidden):
    monkeypatch.setenv("X", value)
    post.workspace.load_env()
    assert secrets.redact(value) == value
    post.policies(policy)
    time.sleep(0.11)
    assert secrets.redact(f"see {value}.") == f"see {'[X]' if hidden else value}."


def test_a_worker_that_has_used_no_channel_stores_none_of_their_secrets(private_site):
    site = private_site
    files = {
        ".env": "WHERE=json://127.0.0.1:9/urlsecret123456\nTOK=toksecret123456\n",
        "policies/c.toml": 'channels.a.url = "${WHERE}"\n'
        'channels.b = { webhook = "http://127.0.0.1:9/", secret = "${TOK}" }',
        "beat/j.toml": "[tell]\ncommand = 'echo $WHERE $TOK'",
    }
    for name, text in files.items():
        (site.root / name).parent.mkdir(exist_ok=True)
        (site.root / name).write_text(text)
    assert site.json("run", "tell", "--follow")["output"].strip() == "[WHERE] [TOK]"
    (report,) = {path.read_text() for path in site.root.glob("reports/tell/*.md")}
    assert "[WHERE] [TOK]" in report


@pytest.mark.parametrize(
    "policy",
    [
        'hooks.a.secret = "$MINE"',
        'hooks.a.secret = ["${NEW}", "$MINE"]',
        'channels.a = "$MINE"',
        'watchdog.ping = "$MINE"',
        'providers.a.base_url = "$MINE"',
        'mcp.a = { url = "http://localhost", headers = { Authorization = "Bearer $MINE" } }',
    ],
)
def test_a_variable_without_braces_is_refused(policy):
    with pytest.raises(DefinitionError, match=r"^a.toml.*Did you mean \$\{MINE\}\?"):
        settings_of({"a.toml": policy})


def test_a_shell_line_keeps_its_own_variables():
    assert settings_of({"a.toml": 'channels.a.command = "$SENDER"'}).channels["a"].command


def test_a_web_address_is_a_url_only_if_apprise_knows_it():
    with pytest.raises(DefinitionError, match="write `webhook`"):
        settings_of({"a.toml": 'channels.a.url = "http://127.0.0.1:9/in"'})
    known = f"https://discord.com/api/webhooks/{'1' * 18}/{'a' * 64}"
    assert settings_of({"a.toml": f'channels.a.url = "{known}"'}).channels["a"].url == known


def test_doctor_has_apprise_read_each_url_that_is_set(post):
    assert "UNSET" not in os.environ
    post.policies('channels.bad = "tgarm://abcdefgh/1"\nchannels.off = "${UNSET}"')
    (fault,) = (x for x in check_channels(post) if x.level != "ok")
    assert (fault.level, "'bad'" in fault.message) == ("error", True)
    assert "abcdefgh" not in fault.message
