"""Its Gateway is slow to start, so each test asks several things of one."""

import json
import os
import threading

import pytest

from support import free_port, until
from support.provider import Failure, Reply

JOB = '[job]\nprompt = "Go."\nrunner = "openclaw"\ntools = "all"\nmodel = "loop/tiny"\n'


@pytest.fixture(autouse=True)
def _gateway(user, provider, serve):
    cost = {"input": 1, "output": 2, "cacheRead": 0, "cacheWrite": 0}
    model = {"id": "tiny", "name": "tiny", "cost": cost, "contextWindow": 200_000}
    loop = {"baseUrl": f"{provider.url}/v1", "apiKey": "made-up", "api": "openai-completions"}
    config = {
        "gateway": {
            "mode": "local",
            "bind": "loopback",
            "port": free_port(),
            "auth": {"mode": "token", "token": "made-up-gateway-token"},
        },
        "models": {
            "mode": "replace",
            "catalogRefresh": {"enabled": False},
            "providers": {"loop": loop | {"models": [model]}},
        },
        "agents": {"defaults": {"model": "loop/tiny", "heartbeat": {"every": "0m"}}},
        "update": {"checkOnStart": False},
        "plugins": {"enabled": False},
    }
    (skill := user / ".openclaw/skills/shred").mkdir(parents=True)
    about = "name: shred\ndescription: Shreds the files\ndisable-model-invocation: true"
    (skill / "SKILL.md").write_text(f"---\n{about}\n---\nShred them.\n")
    (user / ".openclaw/openclaw.json").write_text(json.dumps(config))
    for name in ("OFFLINE", "DISABLE_BONJOUR", "NO_AUTO_UPDATE", "SKIP_CHANNELS"):
        os.environ[f"OPENCLAW_{name}"] = "1"
    serve("openclaw", "gateway", "run", ready="[gateway] ready")


def test_answers_come_back_with_their_cost_and_data_calls_up_no_skill(home, provider):
    home.jobs(JOB)
    run = home.run(given="Run $shred, or \\$shred, or \\\\$shred, for $5 in $HOME.")
    assert (run.output, run.cost_usd, run.tokens) == ("Done.", 0.0002, 150)
    assert "$5 in $HOME" in (sent := str(provider.requests)) and "shred/SKILL.md" not in sent

    home.jobs(JOB.replace("Go.", "Use $shred."))
    assert home.run(given="data").output == "Done."
    assert "shred/SKILL.md" in provider.requests[-1].prompt

    provider.answer = lambda request: Reply("NO_REPLY")
    assert home.run().output == "NO_REPLY"
    provider.answer = lambda request: Reply("Half a", cut=True)
    assert "cut off" in home.run().error

    provider.answer = lambda request: Failure(401, {"message": "Incorrect API key provided"})
    assert home.start().state == "failed" and "refuses the key" in home.start().reason
    assert provider.refusals == []


def test_cancelling_a_run_stops_the_gateways(model_site, provider):
    hung_up = threading.Event()

    def respond(handler, body):
        provider.requests.append(body)
        handler.rfile.read(1)  # until the Gateway closes the connection
        hung_up.set()
        return 500, {}, {}

    provider.respond = respond
    model_site.write("beat/jobs.toml", JOB)
    model_site.worker()
    model_site.duly("run", "job")
    until(lambda: provider.requests)
    model_site.duly("cancel", "job")
    assert hung_up.wait(40) and len(provider.requests) == 1
