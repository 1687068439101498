import asyncio
import json
import textwrap
from datetime import UTC, datetime

import pytest
from mcp import Client
from starlette.testclient import TestClient

from duly.api import mcp_server, tokens
from duly.api.caller import Caller, Service
from duly.api.http import Api
from duly.config.workspace import Workspace
from duly.operations.deployment import Deployment


class Served:
    """A workspace on the test kit, with its API and its MCP server."""

    def __init__(self, root, kit):
        self.root, self.kit, self.ledger = root, kit, kit.ledger
        kit.engine.workspace, kit.now = Workspace(root), datetime.now(UTC)
        self.write("policies/zone.toml", 'tz = "UTC"')
        self.jobs("")
        self.deployment = Deployment()
        self.deployment.engine, self.deployment.ledger = kit.engine, kit.ledger
        self.app = Api(self.deployment)
        self.client = TestClient(self.app, base_url="http://127.0.0.1/api/v1")
        self.manage = self.token("admin", "manage")

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(textwrap.dedent(text))

    def jobs(self, text):
        self.write("beat/jobs.toml", text)

    @property
    def file(self):
        return (self.root / "beat/jobs.toml").read_text()

    def token(self, name, scope, *flows, agent=False, **options):
        grant = tokens.Grant(name=name, scope=scope, flows=flows, agent=agent)
        return tokens.create(self.ledger, grant, **options)[0]

    def send(self, request, body=None, token=None, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers["authorization"] = f"Bearer {token or self.manage}"
        return self.client.request(*request.split(" ", 1), json=body, headers=headers)

    def __call__(self, request, body=None, token=None, status=None, **headers):
        response = self.send(request, body, token, **headers)
        assert response.status_code in ([status] if status else [200, 201]), response.text
        return response.json()

    def start(self, name, given=None, token=None, **options):
        return self("POST /runs", {"name": name, "input": given}, token, **options)

    def pages(self, request, token=None):
        found, cursor = [], ""
        while cursor is not None:
            page = self(request + f"&cursor={cursor}" * bool(cursor), token=token)
            found, cursor = found + page["items"], page["next"]
        return found

    def agent(self, talk, scope="manage", flows=(), **options):
        grant = tokens.Grant(name="claude", scope=scope, flows=flows)
        caller = Caller(Service(self.deployment), grant, is_agent=True)

        async def connected():
            async with Client(mcp_server.server(caller, **options)) as client:
                return await talk(client)

        return asyncio.run(connected())

    def tool(self, tool, /, **arguments):
        """Return a tool's `data`, or its `problem`."""
        result = self.agent(lambda client: client.call_tool(tool, arguments))
        return json.loads(result.content[0].text)["problem" if result.is_error else "data"]


@pytest.fixture
def api(tmp_path, kit, monkeypatch):
    (root := tmp_path / "served").mkdir()
    monkeypatch.chdir(root)
    monkeypatch.setattr("duly.config.watcher._SETTLE_SECONDS", 0)
    (root / ".duly" / "data").mkdir(parents=True)
    return Served(root, kit)
