"""The web process and Redis, killed while events come in."""

import http.client
import json
import os
import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psutil

from duly.config.workspace import Workspace
from duly.web import address
from support import free_port, until

EVENTS = int(os.environ.get("DULY_TEST_EVENTS", "1500"))
HOOK = '[hooks.builds]\nsecret = "${BUILDS_SECRET}"'


def declare(site):
    site.write("policies/hooks.toml", HOOK)
    site.write("beat/jobs.toml", '[work]\non = "builds"\ncommand = "cat"')
    site.write(".env", "BUILDS_SECRET=sesame")


def post(port, id, query=""):
    """Send an event until it is acknowledged, as a sender would."""
    while True:
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        with closing(connection), suppress(OSError, http.client.HTTPException):
            headers = {"Authorization": "Bearer sesame"}
            connection.request("POST", f"/hooks/builds{query}", json.dumps({"id": id}), headers)
            reply = connection.getresponse()
            if reply.status != 503:
                assert reply.status == 200, reply.read()
                return json.load(reply)["runs"][0]
        time.sleep(0.05)


def test_every_acknowledged_event_has_exactly_one_run(site):
    declare(site)
    rng, port, answers = random.Random(7), free_port(), []
    distinct = EVENTS * 2 // 3
    ids = [*range(distinct), *rng.choices(range(distinct), k=EVENTS - distinct)]
    rng.shuffle(ids)
    web = site.spawn("duly", "web", "--port", port)
    victims = ["redis", "web", "web and redis"] * max(1, EVENTS // 3000)
    with ThreadPoolExecutor(16) as senders:
        sent = senders.map(lambda id: answers.append((id, post(port, id)["run"])), ids)
        for number, victim in enumerate(victims, 1):
            while len(answers) < number * EVENTS // (len(victims) + 2):
                assert web.poll() is None
                time.sleep(0.001)
            if "web" in victim:
                web.kill()
                web.wait()
            if "redis" in victim:
                site.server.kill()
                site.server.start()
            if "web" in victim:
                assert len(answers) < EVENTS
                web = site.spawn("duly", "web", "--port", port)
        list(sent)
    stored = site.ledger.history.runs("work")
    assert sorted(set(answers)) == sorted((json.loads(x["input"])["id"], x["id"]) for x in stored)
    assert len(set(answers)) == distinct


def test_up_keeps_the_port_open_while_it_restarts_the_web_process(site):
    declare(site)
    up = site.up("--port", 0)
    url = address.find(Workspace(site.root))
    port = int(url.rpartition(":")[2])
    assert url in up.log.read_text()
    assert f"Port {port} on 127.0.0.1" in site.duly("web", "--port", port, status=2).stderr
    (web,) = (x for x in psutil.Process(up.pid).children() if "web --fd" in " ".join(x.cmdline()))
    web.send_signal(signal.SIGKILL)
    until(lambda: "web was killed" in up.log.read_text())
    socket.create_connection(("127.0.0.1", port)).close()
    assert post(port, 1, "?wait=50&for=execution")["state"] == "succeeded"
    up.terminate()
    assert (up.wait(30), address.find(Workspace(site.root))) == (0, None)
