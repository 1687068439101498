"""The protocol's reference server over stdio, and one made with its Python SDK over HTTP."""

import sys

import pytest

from support import free_port
from support.provider import Reply, calls

SERVER = """
import sys
import uvicorn
from mcp.server.mcpserver import MCPServer
from starlette.responses import Response

server = MCPServer("notes")

@server.tool(name="notes.find")
def find(word: str) -> list[str]:
    if not word:
        raise ValueError("give a word")
    return [word, word.upper()]

app = server.sse_app() if sys.argv[2] == "sse" else server.streamable_http_app()

async def guarded(scope, receive, send):
    known = scope["type"] != "http" or (b"authorization", b"Bearer made-up-token") in scope["headers"]
    await (app if known else Response(status_code=401))(scope, receive, send)

uvicorn.run(guarded, host="127.0.0.1", port=int(sys.argv[1]))
"""


@pytest.mark.parametrize(
    "model",
    ["openai/gpt-5.6-terra", "anthropic/claude-sonnet-5-5", "google/gemini-3-flash-preview"],
)
def test_each_provider_takes_the_reference_servers_tools(home, provider, model):
    home.settings('[mcp.all]\ncommand = ["mcp-server-everything", "stdio"]')
    home.job('tools = ["mcp:all"]', model)
    asked = {"all_echo": {"message": "Hi"}, "all_get-sum": {"a": "x"}, "all_get-tiny-image": {}}
    provider.script = [Reply("", list(asked.items()))]
    assert (home.run().error, provider.refusals) == (None, [])
    echo, refusal, image = provider.requests[-1].results
    assert echo == "Echo: Hi" and "expected number" in refusal and "[image/png is left" in image


@pytest.mark.parametrize("path", ["mcp", "sse"])
def test_a_server_over_http_gets_its_headers_and_is_waited_for(home, provider, serve, path):
    port = free_port()
    table = f'[mcp.far]\nurl = "http://127.0.0.1:{port}/{path}"\n'
    home.settings(table + 'headers.Authorization = "Bearer made-up-token"')
    home.job('tools = ["mcp:far"]')
    provider.script = [calls("far_notes_find", word="tea"), calls("far_notes_find", word="")]
    run = home.start()
    assert run.state == "waiting"
    serve(sys.executable, home.write("server.py", SERVER), port, path, ready="Uvicorn running")
    assert home.kit.show(run).output == "Done."
    found, failed = provider.requests[-1].results
    assert found == '["tea","TEA"]' and "Error" in failed
    home.settings(table)
    assert "[mcp.far] did not start. Check its `url` and `headers`" in home.run().error
