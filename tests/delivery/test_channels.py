import inspect
import subprocess
import sys

import apprise
import jsonschema
import pytest
from apprise.result import NotifyAttempt

from duly import secrets
from duly.config.settings import settings_of
from duly.delivery import settings
from duly.delivery.extensions import Channel, NotSent, Secret, Sender, channel_kinds
from duly.errors import DefinitionError, PluginError
from duly.local import schemas


@pytest.fixture
def add_kind(monkeypatch):
    def add(kind):
        monkeypatch.setitem(vars(channel_kinds), "items", [*channel_kinds.items, kind])
        settings._kinds.cache_clear()

    yield add
    settings._kinds.cache_clear()


@pytest.fixture
def pages(add_kind):
    """What a plug-in's kind of channel has tried to send. Its first try finds the line busy."""
    tried = []

    class Pager(Channel):
        key = "pager"
        takes_alerts = False

        pager: str
        pin: Secret = "${PAGER_PIN}"
        backup: Secret | None = None
        token: int = 0  # another kind has an option of this name

        def sender(self, name, message):
            return PagerSender(name, self, message)

    class PagerSender(Sender):
        def send(self, parts, index, key):
            tried.append((self.option("pager"), self.option("pin"), parts[index]))
            if len(tried) == 1:
                raise NotSent("the line is busy")

    add_kind(Pager)
    return tried


def test_a_plugins_kind_is_sent_to_and_retried_and_its_secret_is_hidden(pages, post, monkeypatch):
    monkeypatch.setenv("PAGER_PIN", "opensesame")
    post.policies("channels.doctor = { pager = '555', token = 7 }")
    post.job(deliver="doctor")
    assert secrets.redact("555 opensesame") == "555 [channels.doctor.pin]"
    run = post.start()
    assert run.delivery.channels[0].reason == "the line is busy"
    assert post.after(2, run).delivery.state == "delivered"
    assert pages == [("555", "opensesame", "Hello")] * 2


def test_an_optional_secret_is_hidden_too(pages):
    found = settings_of({"a.toml": "channels.x = { pager = '555', backup = 'abracadabra' }"})
    assert secrets.redact("abracadabra") == "[channels.x.backup]"
    assert ("555" in repr(found), "abracadabra" in repr(found)) == (True, False)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ("[channels.x]\npager = '1'\npn = '2'", "line 3: unknown option 'channels.x.pn'.*'pin'"),
        (
            "[channels.x]\ncommand = 'cat'\npin = '2'",
            "line 3.*`pin` is for a channel with a `pager`",
        ),
        ("[channels.x]\npager = '1'\ntoken = 'a'", "line 3: channels.x.token = 'a'"),
        ("[channels.x]\npager = '1'\ncommand = 'cat'", "exactly one of `command`, `pager`, "),
        ("alerts = 'x'\nchannels.x.pager = '1'", "alerts cannot go to 'x'"),
        ("channels.x = 1", "write a URL, or a table"),
        ("channels = 1", "write a table for each channel"),
    ],
)
def test_a_plugins_kind_is_checked_like_any_other(pages, policy, message):
    with pytest.raises(DefinitionError, match=message):
        settings_of({"a.toml": policy})


def test_two_files_cannot_give_one_channel_two_kinds():
    files = {
        "a.toml": "channels.x.command = 'cat'",
        "b.toml": "channels.x.url = 'json://localhost'",
    }
    with pytest.raises(DefinitionError, match="channel 'x': give it exactly one of"):
        settings_of(files)


def test_two_kinds_cannot_share_a_key(add_kind):
    class Other(Channel):
        key = "command"

    add_kind(Other)
    with pytest.raises(PluginError, match="both define channels with a `command`"):
        settings_of({"a.toml": "channels.x.command = 'cat'"})


def test_editors_know_the_options_of_each_plugins_kind():
    validator = jsonschema.Draft7Validator(schemas.schema("policies"))
    good = {"a": "json://localhost", "b": {"pull_request": "a/b", "token": "x", "retry_for": "1h"}}
    assert validator.is_valid({"channels": good})
    assert not validator.is_valid({"channels": {"b": {"pull_request": "a/b", "tokn": "x"}}})


def test_reading_settings_imports_no_client_library():
    code = """if True:
        import sys
        from duly.config.settings import settings_of
        settings_of({"a.toml": "channels = { a = 'json://localhost', b.pull_request = 'a/b' }"})
        print(sorted({"apprise", "requests"} & set(sys.modules)))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_apprise_still_has_no_hook_for_responses():
    """If this fails, see whether what is new can replace delivery/apprise_patch.py."""
    attempt = NotifyAttempt(apprise.AppriseResultStatus.FAILURE)
    assert set(vars(attempt)) == {"status", "elapsed", "start_time", "end_time", "logs"}
    names = [*dir(apprise.AppriseAsset()), *dir(apprise.NotifyBase())]
    for function in (apprise.Apprise, apprise.Apprise.notify, apprise.AppriseAsset):
        names += inspect.signature(function).parameters
    hooks = ("session", "adapter", "transport", "_hook", "callback", "response")
    found = {name for name in names if any(word in name for word in hooks)}
    assert found == {"log_callback", "http_response_code_lookup"}
