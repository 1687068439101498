import json
import logging
import threading
import time

import apprise
import pytest
import requests
from standardwebhooks import Webhook

from duly import current_run, deliver, flow, schedules, step
from duly.delivery import outcomes
from duly.operations import inbox, runs
from support import free_port
from support.receivers import HANG_UP, Receiver


def test_a_jobs_output_is_sent_once_and_stays_its_output(post, chat):
    post.job("Good <morning> & all")
    run = post.start()
    assert (run.state, run.output, run.delivery.state) == (
        "succeeded",
        "Good <morning> & all",
        "delivered",
    )
    post.kit.retry(run, from_step="deliver")
    assert chat.texts == ["Good <morning> & all"]


def test_a_503_retries_only_the_send_and_first_within_seconds(post, chat):
    chat.script += [503] * 80
    post.policies("quiet = false")
    post.job(more="timeout = '5s'\non_failure = 'retry'")
    run = post.start()
    assert (run.state, run.output, run.delivery.state) == ("waiting", "Hello", "retrying")
    assert run.delivery.channels[0].reason == "it answered 503"
    post.after(2, run)
    assert len(chat.requests) == 2
    post.after("1h", run)
    assert [item.name for item in post.inbox] == ["team"]
    assert post.after("13h", run).delivery.state == "delivered"
    assert (chat.texts, post.worked, post.inbox) == (["Hello"], 1, [])


@pytest.mark.parametrize(
    "answer", [(429, {"Retry-After": 90}), (429, {}, {"parameters": {"retry_after": 90}})]
)
def test_a_service_that_names_a_time_is_left_alone_until_then(post, chat, answer):
    chat.script.append(answer)
    post.job()
    run = post.after(89, post.start())
    assert len(chat.requests) == 1
    assert post.after(1, run).delivery.state == "delivered"


@pytest.mark.parametrize("option", ["url = 'json", "webhook = 'http", "own = true\nurl = 'mailto"])
def test_a_refused_connection_is_retried_until_its_time_is_up(post, option):
    address = f"127.0.0.1:{free_port()}?from=a@example.com&to=b@example.com"
    post.policies(f"[channels.down]\nretry_for = '1m'\n{option}://{address}'")
    post.job(deliver="down")
    run = post.after("2m", post.start())
    assert (run.state, run.delivery.state, run.delivery.channels[0].tries) == (
        "failed",
        "failed",
        5,
    )


@pytest.mark.parametrize("answer", [HANG_UP, 500, 502, 504, 520, (503, {}, "upstream reset")])
@pytest.mark.parametrize("resend", [True, False])
def test_a_message_that_may_have_arrived_waits_for_a_person(post, chat, answer, resend):
    chat.script.append(answer)
    post.job()
    run = post.after("2d", post.start())
    (item,) = post.inbox
    assert (run.delivery.state, item.kind, len(chat.requests)) == ("unknown", "effect", 1)
    assert "the message to team may or may not have arrived" in item.question
    inbox.decide(post, item, approved=resend)
    assert (post.after(0, run).state, len(chat.requests)) == ("succeeded", 1 + resend)


def test_a_final_refusal_alerts_and_a_retry_resumes_at_the_unsent_part(post, chat, owner):
    lines = [f"line {number} " + "x" * 990 for number in range(90)]
    chat.script += [200, 403]
    post.job("\n".join(lines), more="on_failure = 'retry'")
    run = post.after("1h", post.start())
    assert (run.state, run.delivery.channels[0].sent, len(chat.requests)) == ("failed", 1, 2)
    post.alert()
    assert f"team: it answered 403\nduly retry {run.id}" in owner.texts[0]
    assert post.kit.retry(run).state == "succeeded"
    assert ("\n".join(chat.texts).split("\n"), post.worked, post.inbox) == (lines, 1, [])
    assert [x.json["title"][-5:] for x in chat.requests] == ["[1/3]", "[2/3]", "[2/3]", "[3/3]"]


def test_a_message_of_too_many_parts_is_refused_before_any_is_sent(post, chat):
    post.policies(f"[channels.sms]\nurl = 'ntfy://127.0.0.1:{chat.port}/topic?mode=private'")
    post.job("word " * 200_000, deliver="sms")
    assert "DULY_MAX_MESSAGE_PARTS" in post.start().error
    assert not chat.requests


def test_one_channel_that_fails_holds_up_no_other(post, chat, owner):
    chat.script += [503, 404]
    post.job(deliver=["team", "me"])
    run = post.start()
    assert {x.channel: x.state for x in run.delivery.channels} == {
        "team": "retrying",
        "me": "delivered",
    }
    assert post.after(2, run).state == "failed"
    post.kit.retry(run)
    assert chat.texts == owner.texts == ["Hello"]


def test_a_webhook_is_signed_and_resent_under_one_key_if_it_drops_repeats(post, chat, monkeypatch):
    monkeypatch.setenv("SIGNING", secret := "whsec_c2lnbmluZy1rZXktZm9yLXRlc3Rz")
    post.policies(
        f"[channels.ci]\nwebhook = '{chat.url}/in'\nsecret = '${{SIGNING}}'\nidempotent = true"
    )
    chat.script += [HANG_UP]
    post.at("2027-03-01T03:00Z")  # a program does not sleep
    post.job("héllo", deliver="ci")
    run = post.after(2, post.start())
    first, second = (Webhook(secret).verify(x.body, dict(x.headers)) for x in chat.requests)
    assert first == second
    assert (first["run"], first["text"], run.state) == (run.id, "héllo", "succeeded")
    assert {x.headers["Idempotency-Key"] for x in chat.requests} == {first["id"]}


def test_a_command_gets_the_text_as_data_and_its_status_decides(post):
    line = "test -e up || { touch up; exit 75; }; cat >> got; echo ${DULY_KEY} > key"
    post.policies(f"channels.cmd.command = '{line}'\nchannels.dies.command = 'kill -9 $$'")
    post.job("$(touch oops) 'x'", deliver="cmd")
    assert not post.registry.get("job").lacks
    assert post.after(2, post.start()).delivery.state == "delivered"
    assert (post.root / "got").read_text() == "$(touch oops) 'x'"
    assert (post.root / "key").read_text().startswith("msg_")
    post.job(deliver="dies")
    assert post.start().delivery.state == "unknown"


def test_a_command_that_fails_may_have_sent_its_message(post):
    post.policies("channels.cmd.command = 'cat >> got; exit 1'")
    post.job(deliver="cmd")
    assert post.after("1h", post.start()).delivery.state == "unknown"
    assert (post.root / "got").read_text() == "Hello"


@pytest.mark.parametrize("option", ["url = 'json", "webhook = 'http"])
@pytest.mark.parametrize("status", [302, 303])
def test_a_message_that_is_answered_with_a_redirect_is_not_sent_again(post, chat, option, status):
    chat.script.append((status, {"Location": f"http://127.0.0.1:{free_port()}/receipt"}))
    post.policies(f"channels.moved.{option}://127.0.0.1:{chat.port}'")
    post.job(deliver="moved")
    assert (post.after("1h", post.start()).delivery.state, len(chat.requests)) == ("unknown", 1)


def test_a_webhook_gets_the_data_as_it_is_or_the_run_names_the_field(post, chat):
    post.policies(f"channels.hook.webhook = '{chat.url}'")
    passing = flow("passing", step(lambda row: row, name="same").s() | deliver("hook"))
    row = {"id": 2**70, "dsn": "postgres://user:password@localhost/app", "text": "a\0\r\n"}
    assert post.kit.run(passing, row).state == "succeeded"
    assert chat.requests[0].json["output"] == row
    run = post.kit.run(passing, {"most": [float("inf")]})
    assert ("output.most[0] is inf" in run.error, len(chat.requests)) == (True, 1)


@pytest.mark.parametrize(
    ("reply", "state", "mails"),
    [("451 Later", "delivered", 1), ("550 No", "failed", 0), (HANG_UP, "unknown", 1)],
)
def test_a_mail_servers_reply_decides_what_follows(post, mail, reply, state, mails):
    mail.script.append(reply)
    post.policies(f"[channels.mail]\nurl = '{mail.url}'\nown = true")
    post.job("# News\n<b>1</b>", deliver="mail")
    assert post.after("1h", post.start()).delivery.state == state
    assert [(x["Subject"], x.get_content_type()) for x in mail.mails] == [
        ("News", "text/plain")
    ] * mails


def test_a_channels_url_is_in_no_record_and_no_log(post, server, caplog):
    caplog.set_level(logging.DEBUG)
    with Receiver(503, HANG_UP, 404) as receiver:
        hook, url = f"{receiver.url}/hush-hush", f"{receiver.apprise_url}/hush-hush"
        post.policies(f"channels.a.url = '{url}'\nchannels.b.webhook = '{hook}'")
        post.job(deliver=["a", "b"])
        run = post.after(5, post.start())
    assert [x.state for x in run.delivery.channels] == ["failed", "unknown"]
    stored = b"".join(path.read_bytes() for path in server.folder.rglob("*.aof"))
    assert b"it answered 404" in stored
    assert b"hush-hush" not in stored + caplog.text.encode()


def test_a_flow_delivers_as_a_step_and_passes_its_value_on(post, chat):
    @step
    def count() -> dict[str, int]:
        return {"new": 2}

    @step
    def double(counts: dict[str, int]) -> int:
        return counts["new"] * 2

    run = post.kit.run(flow("counting", count.s() | deliver("team") | double.s()))
    assert (run.output, run.delivery.state, json.loads(chat.texts[0])) == (
        4,
        "delivered",
        {"new": 2},
    )


def test_once_the_work_is_done_a_waiting_draft_blocks_and_undoes_nothing(post, chat):
    undone = []

    @step
    def forget(_: str) -> None:
        undone.append(time.time())

    @step(undo=forget)
    def poll() -> str:
        state = current_run().state
        state["cursor"] = state.get("cursor", 0) + 1
        return f"item {state['cursor']}"

    flow("polling", poll.s())
    post.publish("""
        job = { flow = "polling", lock = "feed", deliver = "team", approve = true }
        next = { after = "job", command = "cat" }
    """)
    first, second = post.start(), post.start()
    assert [item.draft for item in post.inbox] in (["item 1", "item 2"], ["item 2", "item 1"])
    assert (post.kit.reject(first).delivery.state, undone) == ("rejected", [])
    post.kit.approve(second)
    assert post.kit.retry(first).delivery.state == "awaiting approval"
    assert post.start().output == "item 3"
    followers = runs.recent(post.ledger, runs.Filter("next"), 9, full=True)
    assert [run.output for run in followers] == ["item 2"]  # the only one that was approved
    assert chat.texts == ["item 2"]


@pytest.mark.parametrize("option", ["url = 'json", "webhook = 'http"])
def test_a_503_after_a_long_wait_may_hide_a_send(post, chat, monkeypatch, option):
    monkeypatch.setattr(outcomes, "_LONG_WAIT", 0.01)
    chat.script.append(lambda request: time.sleep(0.02) or 503)
    post.policies(f"channels.slow.{option}://127.0.0.1:{chat.port}'")
    post.job(deliver="slow")
    assert (post.after("1h", post.start()).delivery.state, len(chat.requests)) == ("unknown", 1)


def test_apprise_does_not_abandon_a_send_that_is_under_way(post, chat, monkeypatch):
    monkeypatch.setattr(apprise.AppriseAsset, "_service_timeout", 0.01)
    chat.script.append(lambda request: time.sleep(0.3) or 200)
    post.job()
    assert (post.after("1h", post.start()).delivery.state, len(chat.requests)) == ("delivered", 1)


def test_a_url_that_apprise_calls_optional_still_cannot_lose_a_message(post, chat):
    chat.script.append(503)
    post.policies(f"channels.out = '{chat.apprise_url}?optional=yes'")
    post.job(deliver="out")
    assert (post.after(2, post.start()).delivery.state, chat.texts) == ("delivered", ["Hello"])


def test_a_thread_of_the_users_is_left_alone_while_a_message_is_sent(post, chat, owner, caplog):
    got = []

    def meanwhile():
        logging.getLogger("theirs").warning("still heard")
        got.extend(requests.post(owner.url, timeout=30).status_code for _ in range(2))

    def answer(request):
        (thread := threading.Thread(target=meanwhile)).start()
        thread.join()
        return 503

    owner.script.append(429)
    chat.script.append(answer)
    post.job()
    assert (post.start().delivery.state, got) == ("retrying", [429, 200])
    assert "still heard" in caplog.text


@pytest.mark.parametrize("answer", [403, 503])
def test_a_channel_that_changes_its_service_in_mid_message_loses_no_text(post, chat, owner, answer):
    post.policies(f"channels.out = 'ntfy://127.0.0.1:{chat.port}/topic?mode=private'")
    chat.script += [200, answer]
    post.job(text := " ".join(map(str, range(3000))), deliver="out")
    run = post.start()
    post.policies(f"channels.out = '{owner.apprise_url}'")
    run = post.kit.retry(run) if run.state == "failed" else post.after(2, run)
    assert (run.delivery.state, owner.texts) == ("delivered", [text])


def test_each_part_of_a_long_message_gets_its_first_retry_within_seconds(post, chat):
    chat.script += [503, 200] * 3
    post.job("word " * 16_000)
    assert (post.after(6, post.start()).delivery.state, len(chat.texts)) == ("delivered", 3)


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({"ok": False, "error_code": 403, "description": "bot was kicked"}, ": bot was kicked"),
        ({"errors": [{"message": "No /hush-hush here", "id": "x"}]}, ": No /... here"),
        (b"channel_is_archived\n", ": channel_is_archived"),
        (b"<html><title>Access denied</title><body>...", ": Access denied"),
        ({"echo": "the message"}, ""),
    ],
)
def test_a_refusal_keeps_the_services_reason_but_not_the_url(post, body, said):
    with Receiver((403, {}, body)) as receiver:
        post.policies(f"channels.a.webhook = '{receiver.url}/hush-hush'")
        post.job(deliver="a")
        assert post.start().error.endswith(f"a: it answered 403{said}")


@pytest.mark.parametrize(("code", "state"), [(535, "failed"), (454, "retrying")])
def test_a_refused_mail_login_is_judged_by_its_code(post, mail, code, state):
    mail.login_reply = f"{code} stale-password has expired"
    url = mail.url.replace("//", "//me:stale-password@") + "&smtp=127.0.0.1"
    post.policies(f"[channels.mail]\nurl = '{url}'\nown = true")
    post.job(deliver="mail")
    [channel] = post.start().delivery.channels
    assert (channel.state, channel.reason) == (
        state,
        f"the mail server answered {code}: ... has expired",
    )


def test_a_dynamic_job_delivers(post, chat):
    schedules.put("hello", command="echo Hello", deliver="team")
    assert (post.run("hello").state, chat.texts) == ("succeeded", ["Hello"])
