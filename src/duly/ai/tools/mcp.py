"""The tools of an MCP server that `policies/` names."""

import hashlib
import re
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TextIO

import httpx2
from fastmcp.client.transports import StdioTransport
from pydantic_ai import BinaryContent, RunContext
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset

from duly.ai.errors import AgentFailed, ModelUnavailable
from duly.ai.settings import AiSettings
from duly.config.files import expand
from duly.secrets import storable

_START_SECONDS = 60  # a server may first have to be downloaded
_CALL_SECONDS = 86_400  # in place of 5 minutes, so that the step's own time limit comes first
_MAX_NAME = 64  # the most that OpenAI takes


def toolset(name: str, settings: AiSettings, folder: Path) -> AbstractToolset[object]:
    server, where = settings.mcp[name], f"[mcp.{name}]"
    if server.url:
        url, headers = expand(server.url, where), _expanded(server.headers, where)
        remote = MCPToolset[object](
            url, id=name, headers=headers, init_timeout=_START_SECONDS, read_timeout=_CALL_SECONDS
        )
        return _Server(remote, name)
    program, *arguments = (expand(word, where) for word in server.command or ())
    stderr = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115  _Server closes it
    process = StdioTransport(
        program,
        arguments,
        env=_expanded(server.env, where),
        cwd=str(folder),
        keep_alive=False,
        log_file=stderr,  # on the worker's own it would bypass redaction
    )
    local = MCPToolset[object](
        process, id=name, init_timeout=_START_SECONDS, read_timeout=_CALL_SECONDS
    )
    return _Server(local, name, stderr)


def _expanded(table: Mapping[str, str], where: str) -> dict[str, str]:
    return {name: expand(text, where) for name, text in table.items()}


@dataclass
class _Server(WrapperToolset[object]):
    """Offers a server's tools as NAME_tool, so that none can shadow another tool."""

    name: str
    stderr: TextIO | None = None
    originals: dict[str, ToolsetTool[object]] = field(default_factory=dict)

    async def __aenter__(self) -> Self:
        try:
            return await super().__aenter__()
        except Exception as error:
            raise self._failure(error) from None

    async def __aexit__(self, *arguments: Any) -> bool | None:
        try:
            return await super().__aexit__(*arguments)
        finally:
            if self.stderr:
                self.stderr.close()

    def _failure(self, error: Exception) -> Exception:
        said, hint = str(error), "Check its `url` and `headers`."
        if self.stderr:
            with self.stderr:
                self.stderr.seek(0)
                said, hint = self.stderr.read().strip() or said, "Check its `command` and `env`."
        text = f"[mcp.{self.name}] did not start. {hint} It said: {storable(said, 600)}"
        is_down = isinstance(error.__cause__ or error, httpx2.TransportError)
        return ModelUnavailable(text) if is_down else AgentFailed(text)

    async def get_tools(self, ctx: RunContext[object]) -> dict[str, ToolsetTool[object]]:
        found, offered = await super().get_tools(ctx), {}
        for own in sorted(found, key=lambda own: (_plain(own) != own, own)):
            name = _plain(whole := f"{self.name}_{own}")
            if len(name) > _MAX_NAME or name in offered:
                name = f"{name[: _MAX_NAME - 9]}_{hashlib.sha256(whole.encode()).hexdigest()[:8]}"
            tool = self.originals[name] = found[own]
            offered[name] = replace(tool, toolset=self, tool_def=replace(tool.tool_def, name=name))
        return offered

    async def call_tool(
        self,
        name: str,
        tool_args: dict[str, Any],
        ctx: RunContext[object],
        tool: ToolsetTool[object],
    ) -> Any:
        original = self.originals[name]
        ctx = replace(ctx, tool_name=(own := original.tool_def.name))
        return _without_media(await super().call_tool(own, tool_args, ctx, original))


def _plain(name: str) -> str:
    """MCP allows dots in a name, and servers use slashes too. The providers refuse both."""
    return re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-])", "_", name)


def _without_media(result: object) -> object:
    """A result goes to the model as text, where an image's Base64 would only cost tokens."""
    if isinstance(result, BinaryContent):
        return f"[{result.media_type} is left out]"
    return list(map(_without_media, result)) if isinstance(result, list) else result
