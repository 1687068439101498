"""Slack's and Stripe's signatures, and bodies that are forms."""

import hmac
import json
import time
from urllib.parse import urlencode

FORM = {"content-type": "application/x-www-form-urlencoded; charset=utf-8"}


def signed(prefix, body, secret="open sesame"):
    return hmac.new(secret.encode(), prefix.encode() + body, "sha256").hexdigest()


def test_slack_checks_the_url_and_then_sends_events_commands_and_interactions(desk):
    def send(data, status=200, age=0, form=False, at=None, covers=None):
        body = (urlencode if form else json.dumps)(data).encode()
        at = at or str(int(time.time() - age))
        headers = {"x-slack-signature": "v0=" + signed(f"v0:{at}:", covers or body)}
        headers |= {"x-slack-request-timestamp": at} | (FORM if form else {})
        return desk.post(content=body, headers=headers, status=status)

    desk.open('auth = "slack"')
    check = {"token": "old-secret", "challenge": "abc", "type": "url_verification"}
    desk.post(check, status=401)
    for wrong in ({"age": 400}, {"age": -400}, {"at": "soon"}, {"covers": b"{}"}):
        send(check, 401, **wrong)
    assert send(check).json() == {"challenge": "abc"}
    event = {"type": "event_callback", "event_id": "Ev1", "event": {"type": "app_mention"}}
    send(event | {"token": "old-secret"})
    assert send(event).headers["idempotent-replayed"] == "true"
    command = {"command": "/deploy", "text": "café & co", "trigger_id": "1.2"}
    assert send(command, form=True).content == b""
    tap = {"type": "block_actions", "trigger_id": "3.4"}
    send({"payload": json.dumps(tap)}, form=True)
    assert desk.inputs() == [event, command, tap]
    types = [desk.event(id).type for id in ("Ev1", "1.2", "3.4")]
    assert types == ["app_mention", "/deploy", "block_actions"]


def test_stripe_may_sign_with_several_secrets_and_its_resent_event_is_a_repeat(desk):
    def send(header, status, age=0, pending=2):
        body = json.dumps(event | {"pending_webhooks": pending}).encode()
        at = int(time.time() - age)
        good, bad = signed(f"{at}.", body, "whsec_abc"), signed(f"{at}.", body, "whsec_old")
        headers = {"stripe-signature": header.format(at=at, good=good, bad=bad)}
        return desk.post(content=body, headers=headers, status=status)

    desk.open('auth = "stripe"\nsecret = "whsec_abc"\ntypes = "invoice.paid"')
    event = {"id": "evt_1", "type": "invoice.paid"}
    for header in ("", "v1={good}", "t={at}", "t={at},v1={bad},v0={good}", "t=1,t={at},v1={good}"):
        send(header, 401)
    send("t={at},v1={good}", 401, age=400)
    send("t={at},v1={bad},v1={good}", 200)
    assert send("t={at},v1={good}", 200, pending=1).headers["idempotent-replayed"] == "true"
    assert desk.inputs() == [event]


def test_a_form_is_its_fields_and_json_that_curl_calls_a_form_is_still_json(desk):
    desk.open()
    for body in (b"a=1&b=x+y&b=%C3%A9&c=", b' {"a": "b=c"}', b"7", b"payload=hello"):
        desk.post(content=body, headers=FORM)
    for body in (b'{"a": "b=c"', b"a=%FF", b"a=1&" * 1001, b"hello", b""):
        desk.post(content=body, headers=FORM, status=400)
    desk.post(content=b"a=1", headers={"content-type": "application/json"}, status=400)
    form = {"a": "1", "b": ["x y", "é"], "c": ""}
    assert desk.inputs() == [form, {"a": "b=c"}, 7, {"payload": "hello"}]
