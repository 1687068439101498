"""Real processes, and clients that are not ours: curl, a generated one, Schemathesis and MCP's."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from duly.api import tokens
from duly.local.init import init
from duly.web import address
from support import until

ROOT = Path(__file__).parents[2]
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def serve(site):
    web = site.spawn("duly", "web", "--port", "0")
    return until(lambda: re.findall(r"ready: (\S+)", web.log.read_text()))[0]


def token(site, name, scope, **options):
    return tokens.create(site.ledger, tokens.Grant(name=name, scope=scope, **options))[0]


def test_an_answers_body_does_not_wait_for_its_head_to_be_acknowledged():
    with (
        address.listen("127.0.0.1", 0, fixed=True) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def follow_the_manual_with_curl(site, url):
    script = re.search(r"```sh\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.S)[1]
    script = re.sub(r"(?m)^curl.*", r"\g<0>; echo", script.replace("http://127.0.0.1:8040", url))
    env = site.env | {"PATH": PATH, "no_proxy": "*"}
    printed = subprocess.check_output(["sh", "-ec", script], cwd=site.root, env=env, text=True)
    started, *events, ended = printed.strip().split("\n")
    assert json.loads(started)["id"] == "count-1" and "event: end" in events
    assert json.loads(ended) == site.json("show", "count-1")
    assert json.loads(ended)["output"].endswith("lines in 3 files")


def use_a_generated_client(site, url, folder):
    document = httpx2.get(f"{url}/api/v1/openapi.json", trust_env=False).text
    (folder / "openapi.json").write_text(document)
    (folder / "config.json").write_text('{"post_hooks": []}')
    generate = "generate --path openapi.json --config config.json --meta none --fail-on-warning"
    command = [sys.executable, "-m", "openapi_python_client", *generate.split()]
    subprocess.run(command, cwd=folder, check=True)
    program = f"""
from duly_client import AuthenticatedClient
from duly_client.api.runs import get_run, list_runs, start_run, stream_run
from duly_client.models import StartRunBody

client = AuthenticatedClient({url!r}, {token(site, "generated", "run")!r}, httpx_args={{"trust_env": False}})
body = StartRunBody("example", {{"folder": "flows"}})
run = start_run.sync(client=client, body=body, idempotency_key="generated-1")
assert "event: end" in stream_run.sync(run.id, client=client)
assert list_runs.sync(client=client, limit=1).items[0].id == "generated-1"
print(get_run.sync(run.id, client=client, wait=30).output)
print(start_run.sync(client=client, body=StartRunBody("example", {{"folder": 7}})).field)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=folder, text=True)
    assert printed == "0 lines in 0 files\ninput.folder\n"


async def call_mcp_over_http(url, secret, mode):
    headers = {"authorization": f"Bearer {secret}"}
    async with (
        httpx2.AsyncClient(headers=headers, trust_env=False, timeout=60) as http,
        Client(streamable_http_client(f"{url}/api/v1/mcp", http_client=http), mode=mode) as client,
    ):
        assert "add_job" not in {x.name for x in (await client.list_tools()).tools}
        result = await client.call_tool("start_run", {"name": "example", "wait": 30})
        assert result.structured_content["data"]["state"] == "succeeded"


@pytest.mark.long
def test_curl_a_generated_client_and_an_mcp_client_each_start_and_follow_a_run(site, tmp_path):
    init(site.root)  # for its example
    site.worker()
    url = serve(site)
    follow_the_manual_with_curl(site, url)
    use_a_generated_client(site, url, tmp_path)
    secret = token(site, "claude", "run", agent=True)
    for mode in ("auto", "legacy"):
        asyncio.run(call_mcp_over_http(url, secret, mode))
    starts = [(x["by"], x["via"]) for x in site.json("audit", "example")]
    assert starts == [("claude", "mcp"), ("claude", "mcp"), ("generated", "api"), ("shop", "api")]

    body, headers = (
        {"name": "example", "input": {"folder": 7}},
        {"authorization": f"Bearer {token(site, 'app', 'run')}"},
    )
    refused = httpx2.post(f"{url}/api/v1/runs", json=body, headers=headers, trust_env=False)
    assert refused.json() == site.json("run", "example", "--input", '{"folder": 7}', status=2)
    assert site.json("runs", "--since", "soon", status=2)["field"] == "since"


@pytest.mark.long
def test_schemathesis_finds_no_5xx_and_no_answer_that_the_document_does_not_describe(
    site, tmp_path
):
    """For a fuller run, set API_EXAMPLES to 200 or so. No worker runs, so no job of its making does."""
    init(site.root)
    site.write("beat/jobs.toml", '[nightly]\nflow = "example"\nevery = "1d"\n')
    url, secret = serve(site), token(site, "fuzzer", "manage")
    ended = site.ledger.runs.cancel(run := site.duly("run", "nightly").stdout.strip(), "test")
    assert ended
    examples = os.environ.get("API_EXAMPLES")
    known = f'"path.run" = "{run}"\n"path.name" = "nightly"\n"query.wait" = 0'
    # So that the job is still there for the other operations.
    known += '\n[[operations]]\ninclude-operation-id = "remove_job"'
    known += '\nparameters = { "path.name" = "other" }\n[[operations]]'
    known += '\ninclude-operation-id = "start_run"\nparameters = { "body.name" = "example" }'
    (tmp_path / "schemathesis.toml").write_text(f"[parameters]\n{known}\n")
    checks = "not_a_server_error status_code_conformance content_type_conformance"
    checks += " response_schema_conformance"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{url}/api/v1/openapi.json"]
    command += ["-H", f"Authorization: Bearer {secret}", "--checks", ",".join(checks.split())]
    command += ["--exclude-operation-id", "stream_run", "--seed", "1", "-n", examples or "5"]
    command += [
        "--phases",
        "coverage,fuzzing" if examples else "fuzzing",
        "--request-timeout",
        "60",
    ]
    env = site.env | {"no_proxy": "*"}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    print(result.stdout)
    assert result.returncode == 0 and "Tested: 23" in result.stdout, result.stderr
