"""Who may send an event, and what each answer means."""

import asyncio
import base64
import hmac
import json
import socket
from datetime import UTC, datetime, timedelta

import pytest
from standardwebhooks import Webhook

from duly import flow, wait_for
from duly.errors import DefinitionError, UsageError
from duly.hooks import batch_writer, events, overview
from duly.jobs import scheduling
from duly.ledger import Connection
from duly.web import address

NOBODY = {"authorization": None}


def test_an_event_reaches_a_command_on_stdin_and_never_as_shell(desk):
    desk.open()
    payload = {"text": "$(touch hit) `touch hit`; é", "line": "touch hit", "big": 2**70, "no": []}
    reply = desk.post(payload, "b-1").json()
    (run,) = desk.runs()
    assert reply == {
        "ok": True,
        "hook": "builds",
        "id": "b-1",
        "admission": "admitted",
        "runs": [{"job": "work", "run": run.id}],
    }
    assert (json.loads(run.output), (desk.root / "hit").exists()) == (payload, False)


def test_a_hook_starts_only_the_jobs_that_name_it_and_takes_only_its_own_secret(desk):
    jobs = "".join(
        f'[{job}]\non = "{hook}"\ncommand = "cat"\n'
        for job, hook in {"work": "builds", "too": "builds", "other": "pay"}.items()
    )
    desk.open('secret = "open sesame"\n[hooks.pay]\nsecret = "other"', jobs)
    desk.post({}, path="/hooks/pay", status=401)
    desk.post({}, path="/hooks/work", status=404)
    desk.post({"n": 1})
    assert [desk.inputs(job) for job in ("work", "too", "other")] == [[{"n": 1}], [{"n": 1}], []]


def test_a_repeat_gets_the_first_answer_even_once_its_run_is_gone_and_other_payload_is_409(desk):
    desk.open()
    first = desk.post({"a": 1, "b": 2}, "b-1")
    (run,) = desk.runs()
    desk.ledger.connection.call("DEL", f"duly:run:{run.id}")
    desk.serve()
    again = desk.post(id="b-1", content=b'\xef\xbb\xbf{ "b": 2,\r\n"a": 1 }')
    assert (again.content, again.headers["idempotent-replayed"]) == (first.content, "true")
    desk.post({"a": 2, "b": 2}, "b-1", status=409)
    assert (desk.runs(), desk.event("b-1").repeats) == ([], 1)
    assert 29 < desk.ledger.connection.call("TTL", "duly:arrival:builds b-1") / 86_400 <= 30


def test_concurrent_requests_share_round_trips_and_repeats_among_them_share_a_run(desk):
    desk.open(jobs='[work]\non = "builds"\ncommand = "cat"\npaused = true')

    async def storm():
        return await asyncio.gather(*(desk.request({"id": n % 150}) for n in range(300)))

    replies = desk.loop.run_until_complete(storm())
    assert len({reply.json()["runs"][0]["run"] for reply in replies}) == 150
    calls = desk.ledger.history.server("commandstats")["cmdstat_fcall"]
    assert int(calls.partition(",")[0].removeprefix("calls=")) < 30


@pytest.mark.parametrize(
    ("options", "status", "said"),
    [
        ({"content": b"{"}, 400, "not JSON"),
        ({"content": b""}, 400, "not JSON"),
        ({"content": b'"\xff"'}, 400, "not JSON"),
        ({"content": b"[" * 5000}, 400, "not JSON"),
        ({"content": b'{"a": NaN}'}, 400, "not JSON"),
        ({"content": b'{"a": 1e999}'}, 400, "too large"),
        ({"body": {"id": ["x"]}}, 400, "id is"),
        ({"body": {"id": "a\nb"}}, 400, "printable"),
        ({"body": {}, "params": {"wait": "soon"}}, 400, "wait=soon"),
        ({"body": {}, "params": {"token": "open sesame"}}, 400, "header"),
        ({"body": {}, "headers": NOBODY}, 401, "missing"),
        ({"body": {}, "headers": {"authorization": b"Bearer \xe9"}}, 401, "wrong"),
        ({"content": b" " * (4 * 2**20 + 1)}, 413, "DULY_MAX_HOOK_BYTES"),
    ],
)
def test_a_bad_request_is_refused_and_leaves_nothing(desk, options, status, said):
    desk.open()
    assert said in desk.post(status=status, **options).json()["error"]
    assert (events.recent(desk.ledger), desk.runs()) == ([], [])


def test_a_body_with_no_length_is_cut_off_at_the_limit_and_one_below_it_arrives_whole(desk):
    async def endless():
        while True:
            yield b" " * 2**16

    desk.open(jobs='[work]\non = "builds"\ncommand = "wc -c"')
    desk.post(content=endless(), status=413)
    desk.post("x" * (4 * 2**20 - 2))
    assert int(desk.runs()[0].output) == 4 * 2**20 - 2


def test_many_wrong_secrets_get_429_and_the_right_one_still_passes(desk):
    desk.open()
    for _ in range(20):
        desk.post({}, headers=NOBODY, status=401)
    assert 0 < int(desk.post({}, headers=NOBODY, status=429).headers["retry-after"]) <= 60
    desk.post({})


def test_an_outage_is_503_and_never_a_success(desk, server, monkeypatch):
    monkeypatch.setattr(batch_writer, "_OUTAGE_SECONDS", 0)
    desk.open()
    server.kill()
    refused = desk.post({}, "b-1", status=503)
    assert (refused.headers["retry-after"], str(server.port) in refused.text) == ("5", False)
    server.start()
    assert desk.post({}, "b-1").json()["admission"] == "admitted"


def test_githubs_signature_covers_the_body_and_its_headers_give_the_id_and_type(desk):
    def send(body, kind, id, status=200, signed=None):
        signature = "sha256=" + hmac.new(b"open sesame", signed or body, "sha256").hexdigest()
        headers = {"x-hub-signature-256": signature, "x-github-event": kind}
        return desk.post(content=body, headers=headers | {"x-github-delivery": id}, status=status)

    desk.open('auth = "github"\ntypes = ["push"]')
    desk.post({}, status=401)
    send(b'{"ref": "b"}', "push", "d-0", 401, signed=b'{"ref": "a"}')
    assert send(b'{"zen": "hi"}', "ping", "d-1").json()["admission"] == "filtered"
    send(b'{"ref": "a"}', "push", "d-2")
    assert (desk.inputs(), desk.event("d-2").type) == ([{"ref": "a"}], "push")


@pytest.mark.parametrize(
    ("hook", "taken"), [("", 1), ('type = "action"', 1), ('types = ["ping", "push"]', 2)]
)
def test_githubs_ping_starts_nothing_unasked(desk, hook, taken):
    desk.open(f'auth = "github"\n{hook}')
    body = b'{"action": "created"}'
    signed = {"x-hub-signature-256": "sha256=" + hmac.digest(b"open sesame", body, "sha256").hex()}
    for kind in ("ping", "push"):
        desk.post(content=body, headers=signed | {"x-github-event": kind})
    assert desk.inputs() == [{"action": "created"}] * taken


def test_a_standard_webhook_must_be_signed_and_recent(desk):
    secret = "whsec_" + base64.b64encode(b"0123456789abcdef01234567").decode()
    desk.open(f'auth = "standard"\nsecret = "{secret}"')
    for age, id, status in [(600, "m-1", 401), (0, "m-2", 401), (0, "m-1", 200)]:
        at = datetime.now(UTC) - timedelta(seconds=age)
        headers = {"webhook-id": id, "webhook-timestamp": str(int(at.timestamp()))}
        headers["webhook-signature"] = Webhook(secret).sign("m-1", at, '{"type": "paid"}')
        desk.post(content=b'{"type": "paid"}', headers=headers, status=status)
    assert (len(desk.runs()), desk.event("m-1").type) == (1, "paid")


def test_a_secret_rotates_by_edits_of_dotenv_and_without_one_the_hook_is_off(desk):
    def statuses():
        replies = (desk.request({}, headers={"authorization": f"Bearer {x}"}) for x in ("a", "b"))
        return [desk.loop.run_until_complete(reply).status_code for reply in replies]

    desk.open('secret = ["${HOOK_NOW}", "${HOOK_BEFORE}"]')
    (view,) = overview.hooks(desk)
    assert (view.state, "needs HOOK_NOW" in view.reason, statuses()) == ("off", True, [503, 503])
    for text, expected in [
        ("HOOK_NOW=a", [200, 401]),
        ("HOOK_NOW=b\nHOOK_BEFORE=a", [200, 200]),
        ("HOOK_NOW=b\n", [401, 200]),
        ("HOOK_NOW=", [503, 503]),
    ]:
        desk.write(".env", text)
        assert statuses() == expected


def test_no_event_is_acknowledged_without_a_job_that_a_slip_has_hidden(desk):
    desk.open()
    desk.write("beat/more.toml", '[more]\non = "builds"\ncommand = "cat"')
    desk.post({"n": 1})
    desk.write("beat/more.toml", '[more]\non = "builds"\ncommand = cat')
    desk.post({"n": 2})
    assert desk.inputs("more") == [{"n": 1}, {"n": 2}]
    desk.serve()
    desk.post({"n": 3})
    assert desk.inputs("more")[-1] == {"n": 3}
    (desk.root / ".duly/last-good.json").unlink()
    desk.serve()  # on a host that has never seen the job as it was
    desk.post({"n": 4}, status=503)
    assert "beat/more.toml" in overview.hooks(desk)[0].reason


def test_an_exposed_port_serves_hooks_and_no_page(desk):
    desk.open()
    desk.serve(hooks_only=True)
    desk.post({})
    for path, status in {"/": 404, "/metrics": 404, "/hooks/builds": 405}.items():
        assert desk.loop.run_until_complete(desk.client.get(path)).status_code == status


def test_a_sender_sees_execution_and_delivery_as_they_stand_when_its_wait_ends(desk):
    def facts():
        (run,) = desk.post({}, "b-1", params={"wait": "10ms"}).json()["runs"]
        return run["state"], run["delivery"]

    channel = '[channels.file]\ncommand = "cat >> sent"'
    desk.open(channel, '[work]\non = "builds"\ncommand = "echo done"\ndeliver = "file"')
    assert facts() == ("queued", "pending")
    desk.kit.advance(0)
    assert facts() == ("succeeded", "delivered")


def test_a_paused_job_skips_an_event_and_a_replay_runs_it(desk):
    desk.open()
    scheduling.pause(desk, ["work"])
    desk.post({"n": 1}, "b-1")
    scheduling.resume(desk, [desk.registry.get("work")])
    desk.kit.advance(1)
    events.replay(desk, "builds", "b-1")
    assert [(x.state, x.input) for x in desk.runs()] == [
        ("skipped", {"n": 1}),
        ("succeeded", {"n": 1}),
    ]


def test_a_hook_that_emits_wakes_a_waiting_step_once(desk):
    waiter = flow("waiter", wait_for("paid:7"))
    desk.open('emit = "paid:{order}"', jobs="")
    first = desk.kit.run(waiter)
    for _ in range(2):
        desk.post({"order": 7}, "p-1")
    desk.kit.advance(1)
    assert (desk.kit.show(first).output, desk.kit.run(waiter).state) == ({"order": 7}, "waiting")


@pytest.mark.parametrize(
    ("hook", "said"),
    [
        ('auth = "basic"', "'slack', 'stripe' or 'standard'"),
        ('id = "$.id"', 'name a field as "build.id"'),
        ("filtre = { a = 1 }", "Did you mean 'filter'"),
        ('types = ["push"]', "`types` needs `type`"),
        ('agents = { main = "work" }', 'is for protocol = "openclaw"'),
    ],
)
def test_a_faulty_hook_is_refused_with_its_file(desk, hook, said):
    desk.open(hook)
    with pytest.raises(DefinitionError, match=r"policies/hooks\.toml") as refusal:
        overview.hooks(desk)
    assert said in str(refusal.value)
    desk.post({}, status=503)


def test_a_busy_default_port_gives_way_only_while_no_sender_can_count_on_it(desk, monkeypatch):
    def listen():
        return address.listen("127.0.0.1", None, fixed=address.needs_fixed_port(desk.workspace))

    with socket.create_server(("127.0.0.1", 0)) as busy:
        monkeypatch.setattr(address, "DEFAULT_PORT", port := busy.getsockname()[1])
        desk.open('secret = "${HOOK_UNSET}"')
        with listen() as free:
            assert free.getsockname()[1] != port
        desk.open()
        with pytest.raises(UsageError, match=f"Port {port} on 127.0.0.1 cannot be used"):
            listen()


def test_a_large_payload_goes_beside_the_script_and_is_kept_though_no_run_takes_it(
    desk, monkeypatch
):
    sizes, run = [], Connection.run_once

    def measured(connection, name, request, before=()):
        sizes.append(len(json.dumps(request)))
        return run(connection, name, request, before)

    monkeypatch.setattr(Connection, "run_once", measured)
    desk.open("shadow = true")
    desk.post(payload := {"id": 1, "text": "x" * 100_000})
    assert desk.event("1").payload == payload
    events.replay(desk, "builds", "1")
    assert max(sizes) < 10_000 and desk.inputs() == [payload] == [desk.event("1").payload]
    assert desk.ledger.connection.call("MEMORY", "USAGE", "duly:arrival:builds 1") < 10_000


def test_a_hook_emits_no_more_than_emit_may(desk):
    waiter = flow("waiter", wait_for("paid"))
    desk.open('emit = "paid"', jobs="")
    assert "DULY_MAX_EVENT_BYTES" in desk.post("x" * 2**20, status=400).text
    desk.post("x" * 3000)
    assert desk.kit.run(waiter).output == "x" * 3000
