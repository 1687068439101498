"""What holds with real workers, and with the programs that watch them."""

import json
import re
import shlex
import urllib.request
from contextlib import suppress

from support import Site, free_port, kill_family, until

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def test_killed_and_overdue_steps_are_reported_and_a_trace_outlives_its_worker(site, receiver):
    site.write(".env", f"SENTRY_DSN={receiver.dsn}\nOTEL_EXPORTER_OTLP_ENDPOINT={receiver.url}\n")
    site.flows("""
        from opentelemetry import trace

        @step(name="dies", max_crashes=2)
        def dies(): os.kill(os.getpid(), signal.SIGKILL)

        @step(name="hangs", time_limit=0.2)
        def hangs(): time.sleep(60)

        def note():
            here = trace.get_current_span().get_span_context()
            mark("span", f"{here.trace_id:032x} {here.span_id:016x}")

        @step(name="first")
        def first(): note()

        @step(name="second")
        async def second(_): note()

        two = flow("two", first.s() | approval("Go on?") | second.s())
    """)
    one = site.worker("-c", 1)
    run = site.call("two")
    item = until(lambda: site.json("inbox"))[0]
    kill_family(one)
    other = site.worker("-c", 1)
    site.duly("approve", item["id"])
    failures = {name: site.call(name) for name in ("dies", "hangs")}
    site.wait(run), [site.wait(each, "failed") for each in failures.values()]
    other.terminate(), other.wait()  # its last reports go out before it ends

    assert sorted(
        (x["tags"]["run"], x["exception"]["values"][0]["type"]) for x in receiver.events
    ) == sorted([(failures["dies"], "WorkerLostError"), (failures["hangs"], "TimeLimitExceeded")])
    spans = {x.name: x for x in receiver.spans if x.about["duly.run"] == run}
    assert len(spans) == 4 and len({x.trace for x in spans.values()}) == 1
    steps = spans["first"], spans["second"]
    assert [x.about["duly.worker"] for x in steps] == ["w0@test", "w1@test"]
    assert [mark[2] for mark in site.marks("span")] == [f"{x.trace} {x.id}" for x in steps]
    ids = {(x.trace, x.id) for x in receiver.spans if x.failed}
    assert all(
        tuple(map(x["contexts"]["trace"].get, ("trace_id", "span_id"))) in ids
        for x in receiver.events
    )


def test_an_adopted_app_keeps_its_own_sentry_and_gets_no_doubles(site, receiver):
    site.write(
        "shop.py",
        f"""
        import logging, sentry_sdk
        from celery import Celery
        from sentry_sdk.integrations.celery import CeleryIntegration
        from sentry_sdk.integrations.logging import LoggingIntegration
        from duly import adopt, flow, step

        sentry_sdk.init(
            {receiver.dsn!r},
            environment="staging",
            auto_enabling_integrations=False,
            integrations=[CeleryIntegration(), LoggingIntegration(event_level=logging.ERROR)],
            ignore_errors=[LookupError],
            before_send=lambda event, hint: event | dict(logger="theirs"),
        )
        sentry_sdk.set_tag("team", "shop")
        app = adopt(Celery("shop", broker={site.server.url!r}))

        @app.task(name="charge", autoretry_for=(OSError,), max_retries=1, default_retry_delay=0)
        def charge(what): raise OSError(what)

        @step(name="ignored")
        def ignored(): raise KeyError("x")

        checkout = flow("checkout", charge.s())
        """,
    )
    worker = site.worker("-c", 1, app="shop")
    site.python(
        "-c",
        "from shop import *\ncharge.delay('plain')\n"
        "for run in checkout.delay('step'), ignored.delay(): run.get(propagate=False)",
    )
    until(lambda: len(receiver.events) >= 2)
    worker.terminate(), worker.wait()
    events = {x["exception"]["values"][-1]["value"]: x for x in receiver.events}
    assert len(receiver.events) == 2 and events.keys() == {"plain", "step"}
    ours = events["step"]
    assert (ours["environment"], ours["logger"]) == ("staging", "theirs")
    assert (ours["tags"]["team"], ours["tags"]["step"]) == ("shop", "charge")
    assert "job" not in events["plain"]["tags"]


def test_flower_shows_steps_under_their_own_names_and_no_library_loads_while_it_is_off(site):
    site.flows("""
        import sys

        @step
        def fetch(): return [x for x in ("sentry_sdk", "opentelemetry.exporter") if x in sys.modules]

        @step
        async def judge(loaded): raise ValueError(f"loaded {loaded}")

        two = flow("two", fetch.s() | judge.s())
    """)
    site.env["FLOWER_UNAUTHENTICATED_API"], port = "true", free_port()
    site.spawn("celery", "-A", "workers", "flower", "--address=127.0.0.1", f"--port={port}")
    site.worker("-c", 1, "-E")

    def get(path):
        with suppress(OSError):
            return json.load(_direct.open(f"http://127.0.0.1:{port}{path}"))
        return {}

    until(lambda: get("/workers?json=1").get("data"))
    run = site.call("two")
    assert site.wait(run, "failed").error == "ValueError: loaded []"
    shown = {("flows.main.fetch", "SUCCESS", run), ("flows.main.judge", "FAILURE", run)}
    until(
        lambda: {(x["name"], x["state"], x["root_id"]) for x in get("/api/tasks").values()} == shown
    )


def test_every_command_of_the_skill_works_in_a_new_workspace(tmp_path):
    site = Site(tmp_path)
    site.duly("init")  # which brings back the example
    skill, said = (site.root / "skills/duly/SKILL.md").read_text(), {}
    for line in "".join(re.findall(r"```sh\n(.*?)```", skill, re.S)).splitlines():
        _, command, *words = shlex.split(line, comments=True)
        said[command] = json.loads(site.duly(command, *words).stdout)
    assert said["run"]["state"] == "succeeded" and said["run"]["sample"]["month_usd"] == 0
    assert len(said["next"]) == 3 and said["show"]["id"] == said["run"]["id"]
    assert said["why"][0].keys() >= {"state", "why"}
    offered = "".join(
        site.duly(command, "--help").stdout for command in ("add", "run", "next", "runs")
    )
    assert set(re.findall(r"--[a-z][a-z-]+", skill)) <= set(re.findall(r"--[a-z-]+", offered))
