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


def test_probe(home, provider):
    import subprocess, time
    for n, a in enumerate([lambda r: Reply("NO_REPLY"), lambda r: Reply("Half", cut=True), lambda r: Reply("Final.") if r.turn else Reply("Let me look.", [("read", {"path": "nope.txt"})]), lambda r: Failure(402, {"message": "Insufficient credits", "code":402}), lambda r: Failure(429, {"message": "Slow down"}), lambda r: time.sleep(20)]):
        provider.answer = a; provider.requests.clear(); t=time.time()
        r = subprocess.run(["openclaw","agent","--json","--message","Go.","--session-key",f"s{n}","--timeout","6"],capture_output=True,text=True)
        o = json.loads(r.stdout)
        m = o.get("result",{}).get("meta",{})
        for k in ("systemPromptReport","executionTrace","finalPromptText","requestShaping"): m.pop(k,None)
        m["agentMeta"]={k:v for k,v in m.get("agentMeta",{}).items() if k in ("usage","costUsd")}
        print("##", round(time.time()-t), r.returncode, len(provider.requests), json.dumps(o))
