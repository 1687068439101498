import shutil
from contextlib import closing
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from retention.traces import PRIVATE, forget, traces

from duly import approval, current_run, each, flow, schedules, sleep, step
from duly.api import tokens
from duly.backups import backup, snapshots
from duly.backups import restore as restoring
from duly.backups.checks import check_restore
from duly.config.workspace import Workspace
from duly.errors import DulyError, UsageError
from duly.jobs import overview, scheduling
from duly.ledger import Connection, Ledger, repairs
from duly.operations import audit, inbox, status
from duly.server.private import PrivateServer
from hosts.servers import PASSWORD, SENTINEL_PASSWORD, Farm, certify
from support import Site, until
from support.provider import policies


@pytest.fixture
def restore(office, retain, tmp_path):
    """Back up now. Calling what that returns stops the kit's worker, and restores."""

    def back_up():
        file = tmp_path / backup.backup(office, tmp_path).file

        def restore(file=file, replace=True):
            office.kit.now = office.kit.now.fromtimestamp(
                office.kit.now.timestamp() + 5, office.kit.now.tzinfo
            )
            return restoring.restore(office, file, replace=replace)

        restore.file = file
        return restore

    return back_up


def test_an_effect_that_was_sent_since_the_backup_is_not_sent_again(office, restore):
    kit, paid = office.kit, []
    pay = step(lambda: current_run().once("rent", lambda: paid.append(1) or 7), name="pay")
    run, back = pay.delay().id, restore()
    kit.advance(0)
    inbox.decide(kit, inbox.find(kit.ledger, back().item), approved=True)
    assert (kit.show(run).output, paid) == (7, [1])


def test_dynamic_jobs_go_back_and_the_audit_trail_and_revocations_do_not(office, restore):
    schedules.put("export", command="true")
    tokens.create(office.ledger, tokens.Grant(name="billing", scope="run"))
    back = restore()
    office.kit.advance(1)
    schedules.remove("export")
    tokens.revoke(office.ledger, "billing")
    back()
    assert schedules.list()[0].name == "export"
    assert tokens.listed(office.ledger)[0].revoked_at
    actions = [x.action for x in audit.changes(office)]
    assert actions == ["ledger.restore", "token.revoke", "token.create"]


@pytest.mark.parametrize("age", ["0s", "8d"])
def test_a_restore_does_not_bring_back_what_was_forgotten(
    office, either_database, retain, restore, age
):
    echo = step(lambda text: text, name="echo")
    run, kept = office.kit.run(flow("bound", echo.si(PRIVATE))), office.kit.run(echo, "kept")
    retain(age)
    back = restore()
    forget(office.kit, office.ledger.history.records([run.id]))
    back()
    assert (traces(office.ledger, office.root), office.kit.show(kept).output) == ([], "kept")
    assert office.kit.show(run).state == "succeeded"


@pytest.mark.parametrize("ledger_is_lost", [False, True])
def test_a_cap_holds_across_a_restore(site, provider, ledger_is_lost):
    site.write("policies/providers.toml", policies(provider))
    site.flows('flow("buy", step(lambda: record_spend(0.9, "speech"), name="buy1").s())')
    site.write("beat/jobs.toml", '[ask]\nprompt = "Go."\nmodel = "local/tiny"')
    site.write("policies/cap.toml", "budget = { day = 0.5 }")
    site.duly("backup", "morning.tar")
    site.duly("run", "buy", "--follow")
    if ledger_is_lost:
        site.ledger.connection.call("FLUSHDB")
    else:
        shutil.rmtree(site.root / ".duly/spend")
    site.duly("approve", site.json("restore", "morning.tar", "--replace")["item"])
    assert site.json("run", "ask", "--follow", status=1)["error"].startswith("BudgetExceeded")
    assert provider.requests == []


def test_a_restore_holds_runs_schedules_and_effects_until_a_person_approves(office, restore):
    kit, done = office.kit, []

    @step(lock="bank")
    def pay(name):
        current_run().once(f"pay:{name}", lambda: done.append(name))
        return current_run().lock_token

    @step
    def note(name):
        done.append(name)

    flow("tick", note.si("tick"))
    office.publish("[tick]\ncron = '0 * * * *'\nflow = 'tick'", at="2027-03-01T00:30Z")
    old, unwanted = note.delay("old").id, note.delay("unwanted").id
    back = restore()
    office.tick("2027-03-01T01:00Z")
    token = kit.run(pay, "lost").output
    done.clear()

    restored = back()

    assert (restored.unfinished, list(restored.due)) == ({note.name: 2}, ["tick"])
    note.delay("new")
    paying = pay.delay("new payment").id
    office.tick("2027-03-01T01:05Z")
    kit.advance("20s")
    assert done == ["new"]
    assert all("held since a restore" in kit.show(x, settle=False).reason for x in (old, paying))
    item = inbox.find(kit.ledger, restored.item)
    assert "tick (from 2027-03-01 01:00)" in item.question
    inbox.decide(kit, item, approved=False)
    kit.ledger.runs.cancel(unwanted, "it ran")
    kit.advance("20s")
    assert done == ["new"]

    inbox.decide(kit, item, approved=True)

    office.tick("2027-03-01T01:10Z")
    assert sorted(done) == ["new", "new payment", "old", "tick"]
    assert kit.show(paying).output > token


def test_a_restore_keeps_other_keys_expiries_and_the_history_s_later_runs(
    office, either_database, restore, retain
):
    kit, echo = office.kit, step(lambda n: n, name="echo")
    echo.apply_async([1], task_id="first").get()
    retain()
    kit.ledger.connection.call("SET", "theirs", "then")
    back = restore()
    later = kit.run(echo, 2)
    retain()
    kit.ledger.connection.call("SET", "theirs", "now")

    restored = back()

    assert (restored.runs, restored.saved) == (0, 2)
    assert kit.ledger.connection.call("GET", "theirs") == b"now"
    assert kit.ledger.connection.call("TTL", "duly:id:first") > 20 * 86_400
    assert (kit.show("first").output, kit.show(later).output) == (1, 2)
    assert kit.ledger.store.database().query("SELECT count(*) FROM steps") == [(2,)]


def test_what_would_lose_data_or_is_no_backup_is_refused_with_nothing_changed(
    office, restore, tmp_path
):
    run = office.kit.run(step(lambda: 1, name="one"))
    back = restore()
    data, bad = back.file.read_bytes(), tmp_path / "bad.tar"
    assert back.file.stat().st_mode & 0o077 == 0
    with pytest.raises(UsageError, match="exists"):
        backup.backup(office, back.file)
    with pytest.raises(DulyError, match="Stop them"):
        restoring.restore(office, back.file, replace=True)
    with pytest.raises(UsageError, match="--replace"):
        back(replace=False)
    middle = data.index(b"\x1f\x8b\x08") + 100
    for content, message in [
        (b"not a tar", "not a whole backup"),
        (data[:middle], "not a whole backup"),
        (data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :], "backup"),
        (data.replace(b'{"format": 2', b'{"format": 9'), "Upgrade duly"),
        (data.replace(b'{"format": 2, "taken_at"', b'{"format": 2, "archive" '), "not a whole"),
    ]:
        assert content != data
        bad.write_bytes(content)
        with pytest.raises(DulyError, match=message):
            back(bad)
    assert inbox.items(office.ledger) == []
    assert office.kit.show(run).output == 1


def test_a_job_that_follows_a_restored_run_is_held_with_it(office, restore):
    done = []
    flow("nap", step(lambda: 1, name="one").s() | sleep("1h"))
    flow("act", step(lambda *_: done.append(1), name="acting").s())
    office.publish("[a]\nflow = 'nap'\nreport = false\n[b]\nafter = 'a'\nflow = 'act'")
    scheduling.start(office, "a", None)
    office.kit.advance("1m")
    back = restore()
    assert done == []
    office.kit.advance("1h")
    assert done == [1]

    item = back().item

    office.kit.advance("20s")
    assert done == [1]
    inbox.decide(office, inbox.find(office.ledger, item), approved=True)
    office.kit.advance("20s")
    assert done == [1, 1]


def test_a_server_that_would_refuse_the_data_loses_none_of_its_own(office, restore, server):
    back = restore()
    run = office.kit.run(step(lambda: 1, name="one"))
    office.ledger.connection.call("ACL", "SETUSER", "default", "-restore")
    try:
        with pytest.raises(DulyError, match="Nothing was changed"):
            back()
    finally:
        office.ledger.connection.call("ACL", "SETUSER", "default", "+restore")
    assert Ledger(Connection(server.url)).runs.get(run.id)["state"] == "succeeded"


def test_reports_that_are_missing_come_back_and_newer_ones_stay(office, restore):
    (folder := office.root / "reports/daily").mkdir(parents=True)
    for name in ("lost é.md", "edited.md"):
        (folder / name).write_text("then")
    (folder / "link.md").symlink_to(office.root / "elsewhere")
    back = restore()
    (folder / "lost é.md").unlink()
    (folder / "link.md").unlink()
    (folder / "edited.md").write_text("now")

    back()

    found = {path.name: path.read_text() for path in folder.iterdir()}
    assert found == {"lost é.md": "then", "edited.md": "now"}


def test_a_ledger_behind_sentinels_and_tls_is_backed_up_and_restored(office, tmp_path):
    tls = certify(tmp_path)
    with closing(Farm(tmp_path)) as farm:
        watch = f"sentinel monitor main 127.0.0.1 {farm.node(tls=tls).port} 1"
        auth = f'sentinel auth-pass main "{PASSWORD}"'
        port = farm.node(watch, auth, tls=tls, password=SENTINEL_PASSWORD, sentinel=True).port
        options = f"ssl_ca_certs={tls[0]}&sentinel_password={quote(SENTINEL_PASSWORD)}"
        ledger = Ledger(
            Connection(f"rediss+sentinel://{farm.login}127.0.0.1:{port}/main/3?{options}"),
            tmp_path,
        )
        there = SimpleNamespace(ledger=ledger, workspace=office.workspace)
        ledger.jobs.set_paused(["kept"], True)
        file = tmp_path / backup.backup(there, tmp_path).file
        ledger.jobs.set_paused(["later"], True)

        restoring.restore(there, file)

        assert ledger.jobs.paused() == {"kept"}
        assert PASSWORD.encode() not in file.read_bytes()


def test_an_interrupted_restore_is_refused_by_all_until_it_is_run_again(
    office, restore, server, monkeypatch
):
    run = office.kit.run(step(lambda: 1, name="one"))
    back = restore()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(snapshots, "_dumps", lambda *_: 1 / 0)
        back()
    with pytest.raises(UsageError, match="run `duly restore` again"):
        Connection(server.url).call("PING")
    back(replace=False)
    assert Ledger(Connection(server.url)).runs.get(run.id)["state"] == "succeeded"


def test_a_live_deployment_moves_to_a_new_workspace_with_its_private_server(site, tmp_path):
    code = """
        @step
        def first(text: str) -> str:
            mark("first")
            print("saw", text)
            return text

        @step
        def second(text: str) -> str:
            hold("go")
            return text.upper()

        flow("work", first.s() | second.s())
        flow("quick", first.s())
    """
    site.flows(code)
    site.write("policies/retention.toml", '[retention]\nafter = "0s"')
    site.worker()
    site.beat()
    site.ledger.connection.call(
        "ACL", "SETUSER", "default", "-@dangerous", "+info"
    )  # SYNC, SAVE, KEYS
    old, running = site.call("quick", "old"), site.call("work", "text")
    until(lambda: len(site.marks("first")) == 2 and site.ledger.history.counts()["runs"] == 1)
    file = site.json("backup", tmp_path / "b.tar")["file"]

    new = Site(tmp_path / "new")
    try:
        new.flows(code)
        new.release("go")
        item = new.duly("restore", file).stdout.split()[-1]
        new.up("--port", 0)
        assert "saw old" in new.duly("logs", old).stdout
        assert new.celery("result", old).stdout == "old\n"
        new.ledger = Ledger(Connection(PrivateServer(Workspace(new.root)).url))
        until(lambda: "held since" in (new.show(running).reason or ""))
        new.duly("approve", item)
        assert new.wait(running).output == "TEXT"
        assert new.marks("first") == []
    finally:
        new.close()


def test_a_run_that_changes_during_a_backup_is_in_it_as_at_one_instant(
    office, restore, retain, monkeypatch
):
    kit, pages, meanwhile = office.kit, snapshots._pages, []
    one = step(lambda: 1, name="one")
    asks = flow("asks", approval("Go?") | approval("Sure?"))
    ending, retried = kit.approve(kit.run(asks, 1)), kit.reject(kit.run(asks, 2))
    retain(0)

    def change_after_the_first_look(names):
        yield from pages(names)
        if not meanwhile:
            meanwhile.extend([kit.approve(ending), kit.retry(retried), kit.run(one)])

    monkeypatch.setattr(snapshots, "_pages", change_after_the_first_look)
    restore()()

    assert [kit.show(x).state for x in meanwhile] == ["succeeded", "waiting", "succeeded"]
    assert repairs.inspect(kit.ledger.connection, 60) == ({}, True)
    assert (retain(), len(list(kit.ledger.history.runs()))) == (1, 3)


def test_a_backup_of_postgres_fills_a_new_database_and_a_new_file(
    office, restore, retain, postgres, tmp_path
):
    location = office.ledger.location
    location.url = postgres.new_database()
    run = office.kit.run(flow("all", each(step(lambda x: x * 2**19, name="grow").s())), [*"aé\\"])
    retain()
    back = restore()
    for location.url in (postgres.new_database(), ""):
        office.ledger.connection.call("FLUSHDB")
        location.forget()
        office.ledger.store._load.cache_clear()
        back()
        assert [x["id"] for x in office.ledger.history.runs("all")] == [run.id]
        assert office.kit.show(run).output == run.output
    assert office.ledger.store.database().place == str(tmp_path / ".duly/history.sqlite")


def test_every_account_of_the_schedules_says_that_a_restore_holds_them(office, restore):
    office.publish("[tick]\ncron = '0 * * * *'\ncommand = 'true'", at="2027-03-01T00:30Z")
    item = restore()().item
    office.tick("2027-03-01T01:05Z")
    said = [
        str(overview.overview(office, "tick")[0].trouble),
        overview.why(office, "tick", 1)[0].why,
        status.status(office.ledger).hold,
        *(f"{x.message} {x.fix}" for x in check_restore(office)),
    ]
    assert ["restore" in x and f"duly approve {item}" in x for x in said] == [True] * 4


@pytest.mark.parametrize("name", ["new/nightly", "v1.2/"])
def test_a_backup_makes_the_folder_that_it_is_given(office, retain, tmp_path, name):
    for hour in (1, 2):
        office.tick(f"2027-03-01T0{hour}:00Z")
        backup.backup(office, f"{tmp_path}/{name}")
    assert len(list((tmp_path / name).glob("duly-*.tar"))) == 2
