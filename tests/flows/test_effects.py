"""Only proof that nothing was sent lets `once` send again."""

import asyncio
import subprocess
import sys
from urllib.request import urlopen

import httpx2
import pytest
import requests

from duly import current_run, step
from support import free_port, until
from support.receivers import Receiver


async def post_async(url):
    async with httpx2.AsyncClient(follow_redirects=True) as client:
        return (await client.post(url, content=b"{}")).status_code


CLIENTS = {
    "urllib": lambda url: urlopen(url, b"{}").status,
    "requests": lambda url: requests.post(url, b"{}").status_code,
    "after a subprocess": lambda url: (
        subprocess.run([sys.executable, "-c", f"import requests; requests.post({url!r}, '{{}}')"]),
        urlopen(f"http://127.0.0.1:{free_port()}"),
    ),
    "async": lambda url: asyncio.run(post_async(url)),
}


def paying(pay):
    return step(
        lambda: current_run().once("pay", pay),
        name="pay",
        autoretry_for=(Exception,),
        max_retries=2,
    )


@pytest.mark.parametrize("client", CLIENTS)
def test_a_refused_connection_after_a_redirect_proves_nothing(kit, client):
    with Receiver() as bank:
        bank.answer = lambda request: (303, {"Location": f"http://127.0.0.1:{free_port()}/"})
        run = kit.run(paying(lambda: CLIENTS[client](bank.url)))
    assert (len(bank.requests), run.state) == (1, "waiting")
    assert "may or may not have been sent" in run.reason


@pytest.mark.parametrize("client", ["urllib", "requests"])
def test_a_refused_first_connection_is_tried_again(kit, client):
    with Receiver() as bank:
        urls = iter([f"http://127.0.0.1:{free_port()}/", bank.url])
        run = kit.run(paying(lambda: CLIENTS[client](next(urls))))
    assert (len(bank.requests), run.output) == (1, 200)


def test_a_step_that_waits_for_another_sender_runs_only_once_more(site):
    site.flows("""
        @step(name="send")
        def send(name):
            mark(name)
            return current_run().once("key", lambda: (mark("sending"), hold("go"), 7)[-1])
    """)
    site.worker("-c2")
    first = site.call("send", "first")
    until(lambda: site.marks("sending"))
    second = site.call("send", "second")
    until(lambda: site.show(second).state == "waiting")
    timer = ("ZSCORE", "duly:timers", f"0 {second}")
    due = float(site.ledger.connection.call(*timer))
    until(lambda: float(site.ledger.connection.call(*timer)) > due + 1500)
    site.release("go")
    assert [site.wait(run).output for run in (first, second)] == [7, 7]
    assert (len(site.marks("second")), len(site.marks("sending"))) == (2, 1)
