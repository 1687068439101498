"""A workspace moves from its private server to one that other hosts can share."""

import os
import signal

from support import until


def ledger_finding(site):
    [finding] = [x for x in site.json("doctor", status=None) if x["check"] == "ledger"]
    return finding["level"], finding["message"]


def test_a_new_url_never_strands_runs_and_one_command_brings_them_along(
    farm, private_site, postgres
):
    site, setting = private_site, f"DULY_REDIS_URL=redis://{farm.login}127.0.0.1:{farm.node().port}"
    site.env["DULY_ACCEPT_RISK"] = "no-persistence"
    site.flows('main = flow("main", step(lambda: (mark("in"), hold("go"), 7)[-1], name="x").s())')
    up = site.up()
    run = site.call("main")
    until(lambda: site.marks("in"))
    assert "no other host shares it" in ledger_finding(site)[1]

    site.write(".env", setting)
    until(lambda: "not reloading: the ledger would change" in up.log.read_text())
    assert ledger_finding(site)[0] == "warning"
    site.release("go")
    site.env["DULY_REDIS_URL"] = "private"  # as doctor advises, to reach the private server
    [worker] = site.json("status")["workers"]
    os.kill(worker["pid"], signal.SIGTERM)
    until(
        lambda: [
            x for x in site.json("status", status=None)["workers"] if x["pid"] != worker["pid"]
        ]
    )
    up.terminate()
    assert up.wait(30) == 0

    queued, url = site.duly("run", "main").stdout.strip(), setting.partition("=")[2]
    site.write("policies/retention.toml", '[retention]\nafter = "0s"')
    start = "import workers; from duly.ledger.retention import RetentionService as S; e = workers.app.engine"
    site.python("-c", f"{start}; s = S(e.ledger, e.workspace); s.save(); s.maintain_by_settings()")

    moved = site.duly("move", "--redis", url, "--history", postgres.new_database())

    assert "The environment sets DULY_REDIS_URL" in moved.stderr
    assert "@" not in moved.stdout
    del site.env["DULY_REDIS_URL"]
    for old in site.root.glob(".duly/history.sqlite*"):
        old.unlink()
    found = {x["id"]: (x["state"], x["output"], x["archived"]) for x in site.json("runs")}
    assert found == {run: ("succeeded", 7, True), queued: ("queued", None, False)}
    assert site.json("inbox") == []


def test_a_worker_with_a_wrong_password_says_so_in_a_line(farm, private_site):
    private_site.env["DULY_REDIS_URL"] = f"redis://:wrong@127.0.0.1:{farm.node().port}"
    said = private_site.celery("worker", status=1).stderr
    assert "refused the password" in said
    assert "Traceback" not in said
    assert ledger_finding(private_site)[0] == "error"
