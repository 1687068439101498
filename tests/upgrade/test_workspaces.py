"""Real processes of the release leave work in every state. This code takes it up, as the changelog says."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import redis
import requests

from support import Site, free_port, until
from support.provider import Provider, Reply, calls, policies
from support.receivers import GitHub
from support.services import Web

CHANGELOG = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
pytestmark = pytest.mark.timeout(900)

# One process for many commands, since each start takes half a second.
SHOW_ALL = """
import json
from click.testing import CliRunner
from duly.cli import main

def duly(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False).stdout

runs = {x["id"]: {} for x in json.loads(duly("runs", "--limit", "1000", "--json"))}
for run in runs:
    assert run in duly("show", run)
    runs[run] = json.loads(duly("show", run, "--json")) | {"log": duly("logs", run)}
print(json.dumps(runs))
"""
WAITING = """
from pathlib import Path
from duly import flow, sleep, step, wait_for

@step(autoretry_for=(FileNotFoundError,), max_retries=10_000, default_retry_delay=2)
def read() -> str:
    return Path("mended").read_text()

@step
def double(number: int) -> int:
    return 2 * number

flow("retries", read.s())
flow("naps", sleep("1s") | double.s())
flow("hibernates", double.s() | sleep("30d") | double.s())
flow("listens", wait_for("paid") | double.s())
"""
SETUP = r"""
mkdir -p notes prompts "$HOME/tickets/new"
echo "call the plumber" | tee notes/monday.txt notes/today.md app.log "$HOME/tickets/new/1"
echo "Sum it up." | tee prompts/digest.md prompts/newsletter.md
for name in audit briefing invoices fetch-figures; do echo "echo $name" > $name.sh; chmod +x $name.sh; done
git init -q --bare -b main blog.git && git clone -q blog.git "$HOME/blog" && cd "$HOME/blog"
git config user.name Ada && git config user.email ada@example.com
git checkout -q -B main && git commit -q --allow-empty -m Begin && git push -q -u origin main
"""
PATTERNS = "tickets long-digest scripts audit briefing invoices journal costs errors fetch post"
SCHEDULED = [*PATTERNS.split(), "newsletter", "disk", "digest", "seo-audit"]


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def sh(site, script):
    env = site.env | {"PATH": f"{Path(sys.executable).parent}:{site.env['PATH']}"}
    done = subprocess.run(["sh", "-ec", script], cwd=site.root, env=env, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


def install(site, release=None):
    """Have the site's next processes be those of the release, or else of this code."""
    site.env.pop("PYTHONPATH", None)
    site.env |= {"PYTHONPATH": str(release / "src")} if release else {}
    found = site.python("-c", "import duly; print(duly.__file__)").stdout
    assert ("/release" in found) == bool(release)


def stop(*processes):
    for process in processes:
        process.terminate()
        process.wait(90)


def stop_private_server(site):
    def find():
        return [
            x
            for x in psutil.process_iter(["cwd"])
            if x.info["cwd"] == str(site.root / ".duly/data")
        ]

    for server in find():
        server.terminate()
    until(lambda: not find())


def start(site, name, *options):
    return site.json("run", name, *options)["id"]


def reaches(site, run, state):
    def look():
        view = site.json("show", run)
        assert view["state"] in (state, "queued", "running", "waiting"), view
        return view["state"] == state and view

    return until(look, 120)


def records(site):
    return json.loads(site.python("-c", SHOW_ALL).stdout)


def assert_same(before, after):
    """Every run is there. One that had ended reads as it did, and one that sleeps keeps its time."""
    assert before.keys() <= after.keys()
    keys = (
        "name",
        "state",
        "slot",
        "input",
        "output",
        "error",
        "cost_usd",
        "tokens",
        "created_at",
        "ended_at",
        "log",
    )
    step_keys = ("name", "state", "attempts", "input", "output", "error", "until")
    for run, old in before.items():
        if old["ended_at"] or old["name"] == "hibernates":
            assert {x: after[run][x] for x in keys} == {x: old[x] for x in keys}
            steps = (
                [[step[x] for x in step_keys] for step in view["steps"]]
                for view in (after[run], old)
            )
            assert next(steps) == next(steps)


def model(request):
    if request.prompt.startswith("Write a script"):
        return Reply("", [(request.tools[-1], {"response": ["A script."]})])
    if request.prompt.startswith("Write posts/") and not request.turn:
        return calls("write", path=request.prompt.split()[1].rstrip("."), text=f"# {id(request)}")
    return Reply("# Today\nCall the plumber.")


@pytest.fixture
def studio(release, tmp_path):
    """The release's catalogue, with all of its tutorial and its patterns, against servers on loopback."""
    site = Site(tmp_path / "studio")
    shutil.rmtree(site.root)
    for folder in ("beat", "flows", "policies"):
        shutil.copytree(release / folder, site.root / folder)
    site.env |= {"HOME": str(tmp_path), "no_proxy": "127.0.0.1"}
    install(site, release)
    site.duly("init", ".")
    sh(site, SETUP)

    tutorial, patterns = ((release / f"docs/{x}.md").read_text() for x in ("tutorial", "patterns"))
    for text in blocks(tutorial, "python") + blocks(tutorial, "toml"):
        site.write(text.split()[1].replace("/", "/tutorial_"), text)
    site.write(
        "beat/patterns.toml", "".join(blocks(patterns, "toml")).replace("[digest]", "[long-digest]")
    )
    site.write(
        "flows/patterns.py", blocks(patterns, "python")[0].replace("...", 'return ["gates"]')
    )
    site.write("flows/waiting.py", WAITING)
    site.duly("add", "disk", "--schedule", "0 6 * * *", "--command", "df -h .")

    with ExitStack() as stack:
        site.provider, web = stack.enter_context(Provider()), stack.enter_context(Web())
        site.github = stack.enter_context(GitHub(site.root / "blog.git"))
        site.provider.answer, web.pages["/"] = model, "<title>Home</title>"
        channels = (site.root / "policies/channels.toml").read_text()
        site.write("policies/channels.toml", f'{channels}api = "{site.github.url}"\n')
        site.write(
            "policies/local.toml",
            'channels.me.command = "cat >> me.txt"\nchannels.readers.command = "cat >> readers.txt"\n'
            'hooks.calls.secret = "${NOTE_SECRET}"\n' + policies(site.provider),
        )
        site.write(
            ".env",
            f"NOTE_SECRET={'n' * 32}\nSEO_AUDIT_URLS={web.url}/\n"
            f"GITHUB_TOKEN={site.github.token}\nBLOG_GITHUB_REPO=acme/site\n",
        )
        stack.callback(stop_private_server, site)
        stack.callback(site.close)
        yield site


def post(port, hook, key):
    headers = {"Authorization": f"Bearer {'n' * 32}", "Idempotency-Key": key}
    with requests.Session() as session:
        session.trust_env = False
        reply = session.post(
            f"http://127.0.0.1:{port}/hooks/{hook}", json={"text": key}, headers=headers
        )
    assert reply.status_code == 200, reply.text
    return reply


def run_every_job(site, port, key):
    runs = [start(site, name) for name in (*PATTERNS.split(), "disk", "seo-audit")]
    for hook in ("note", "calls"):
        post(port, hook, key)
    for run in runs:
        reaches(site, run, "succeeded")
    for name in ("analyze", "recommend", "save-note", "call-notes"):
        reaches(site, name, "succeeded")


def assert_pages_open(site, runs, jobs):
    with requests.Session() as session:
        session.trust_env = False
        home = session.get(site.json("dashboard")["url"]).url.rstrip("/")
        paths = ["", "runs", "workers", "audit", "inbox", "costs", "events"]
        for path in (*paths, *(f"runs/{x}" for x in runs), *(f"jobs/{x}" for x in jobs)):
            assert session.get(f"{home}/{path}").status_code == 200, path


def test_a_workspace_is_upgraded_taken_back_and_restored(studio, release):
    site, port = studio, free_port()
    # Paused jobs can be run by hand, and no slot of theirs can fall due in the middle of the test.
    site.duly("pause", *SCHEDULED)
    site.write("policies/retention.toml", 'retention = { after = "1s", at_least = "1s" }')
    up = site.up("--port", port)
    archived = [start(site, name) for name in ("words", "tickets")]  # one fails, and one spends
    until(lambda: all(site.json("show", run)["archived"] for run in archived), 180)
    stop(up)
    (site.root / "policies/retention.toml").unlink()

    up = site.up("--port", port)
    run_every_job(site, port, "before")
    failed, retrying = (start(site, x) for x in ("words", "retries"))
    listening, sleeping = (start(site, x, "--input", "1") for x in ("listens", "hibernates"))
    drafts = [start(site, name) for name in ("digest", "newsletter")]
    reaches(site, failed, "failed")
    for run in (retrying, listening, sleeping, *drafts):
        reaches(site, run, "waiting")
    stop(up)
    napping, queued = start(site, "naps", "--input", "2"), start(site, "audit")
    site.duly("backup", "old.tar")
    before, inbox, costs = records(site), site.json("inbox"), site.json("costs")
    jobs, asked = site.json("list"), len(site.provider.requests)
    assert costs["cost_usd"] > 0 and len(inbox) == 2

    install(site)
    assert_same(before, records(site))
    assert [x["id"] for x in site.json("inbox")] == [x["id"] for x in inbox]
    assert site.json("costs")["cost_usd"] == costs["cost_usd"]
    keys = ("name", "state", "paused", "needs")
    assert sorted([x[k] for k in keys] for x in site.json("list")) == sorted(
        [x[k] for k in keys] for x in jobs
    )
    assert {x["name"] for x in jobs if x["paused"]} == {*SCHEDULED}

    up = site.up("--port", port)
    assert_pages_open(site, before, [x["name"] for x in jobs])
    site.write("mended", "yes")
    site.write("goal", "500")
    site.duly("emit", "paid", "3")
    site.duly("retry", failed, archived[0])
    for item in inbox:
        site.duly("approve", item["id"])
    outputs = {retrying: "yes", listening: 6, napping: 4, queued: "audit\n"}
    outputs |= dict.fromkeys(drafts, "# Today\nCall the plumber.")
    assert {run: reaches(site, run, "succeeded")["output"] for run in outputs} == outputs
    # Neither counts again: the archived run was before the webhook's note, which is one word.
    for run, words in ((failed, 4), (archived[0], 3)):
        view = reaches(site, run, "succeeded")
        assert view["output"] == f"{words} words, of a goal of 500"
        assert view["steps"][0]["attempts"] == 1
    for name in ("outbox.txt", "readers.txt"):
        assert (site.root / name).read_text().count("plumber") == 1
    assert post(port, "note", "before").headers["Idempotent-Replayed"] == "true"
    assert len(site.provider.requests) == asked  # nothing was bought twice

    run_every_job(site, port, "after")
    assert re.findall("before|after", (site.root / "notes/inbox.txt").read_text()) == [
        "before",
        "after",
    ]
    site.duly("doctor")
    assert "Traceback" not in up.log.read_text()
    stop(up)

    stop_private_server(site)
    install(site, release)
    sh(site, blocks(CHANGELOG, "sh")[0])  # the way back
    assert_same(before, records(site))
    install(site)
    assert before.keys() <= records(site).keys()

    stop_private_server(site)
    shutil.rmtree(site.root / ".duly")
    site.duly("restore", "old.tar")
    assert_same(before, records(site))


APP = """
from pathlib import Path
from celery import Celery, group
from duly import adopt, approval, flow, sleep

app = adopt(Celery("proj", broker="URL", backend="URL"))

@app.task
def add(x, y=1):
    return x + y

@app.task
def total(numbers):
    return sum(numbers)

@app.task(bind=True, max_retries=None)
def patient(self, x):
    if not Path("mended").exists():
        raise self.retry(countdown=2)
    return x

@app.task
def fragile(x):
    return x + int(Path("mended").read_text())

flow("report", add.s() | group(add.s(10), add.s(20)) | total.s())
flow("retries", add.s() | patient.s())
flow("fails", add.s() | group(fragile.s(), add.s()) | total.s())
flow("asks", add.s() | approval("Go?") | add.s())
flow("naps", sleep("1s") | add.s())
flow("hibernates", add.s() | add.s().set(countdown=30 * 86_400))
flow("ticks", add.si(1), every="2s")
"""


def test_an_adopted_app_is_upgraded(release, server, tmp_path):
    redis.Redis.from_url(
        server.url, protocol=2
    ).flushall()  # the fixture has marked it as this format's
    site = Site(tmp_path / "app")
    shutil.rmtree(site.root)
    site.write("proj.py", APP.replace("URL", server.url))
    site.env["DULY_APP"] = "proj"
    install(site, release)

    def call(name):
        return site.celery("call", name, "--args", "[1]", app="proj").stdout.strip()

    def result(run):
        return int(
            site.python("-c", f"import proj; print(proj.app.AsyncResult({run!r}).get(60))").stdout
        )

    def serve():
        return site.spawn("celery", "-A", "proj", "worker", "-c", "1"), site.beat("proj")

    def slots():
        return {
            x["id"] for x in site.json("runs", "ticks", "--state", "succeeded", "--limit", "1000")
        }

    with ExitStack() as stack:
        stack.callback(site.close)
        processes = serve()
        runs = {
            name: call(name)
            for name in ("proj.add", "report", "fails", "retries", "asks", "hibernates")
        }
        assert (result(runs["proj.add"]), result(runs["report"])) == (2, 34)
        reaches(site, runs["fails"], "failed")
        for name in ("retries", "asks", "hibernates"):
            reaches(site, runs[name], "waiting")
        until(slots)
        stop(*processes)
        runs |= {"naps": call("naps"), "queued task": call("proj.add"), "queued": call("report")}
        before, fired = records(site), slots()

        install(site)
        site.write("mended", "5")
        processes = serve()
        assert_same(before, records(site))
        site.duly("approve", runs["asks"])
        site.duly("retry", runs["fails"])
        runs["new"] = call("report")
        outputs = {"proj.add": 2, "report": 34, "fails": 10, "retries": 2, "asks": 3, "naps": 2}
        outputs |= {"queued task": 2, "queued": 34, "new": 34}
        assert {name: result(runs[name]) for name in outputs} == outputs
        until(lambda: len(slots() - fired) > 1)
