"""The tools of an MCP server that `policies/` names."""

import os
from collections.abc import Mapping
from pathlib import Path

from fastmcp.client.transports import StdioTransport
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.toolsets import AbstractToolset

from duly.ai.settings import AiSettings
from duly.config.files import expand

_START_SECONDS = 60  # a server may first have to be downloaded


def toolset(name: str, settings: AiSettings, folder: Path) -> AbstractToolset[object]:
    """Its tools are offered as NAME_tool, so that none can shadow another tool."""
    server, where = settings.mcp[name], f"[mcp.{name}]"
    if server.url:
        url, headers = expand(server.url, where), _expanded(server.headers, where)
        return MCPToolset(url, headers=headers, init_timeout=_START_SECONDS).prefixed(name)
    program, *arguments = (expand(word, where) for word in server.command or ())
    process = StdioTransport(
        program,
        arguments,
        env=_expanded(server.env, where),
        cwd=str(folder),
        keep_alive=False,
        log_file=Path(os.devnull),  # its stderr would bypass redaction
    )
    return MCPToolset(process, init_timeout=_START_SECONDS).prefixed(name)


def _expanded(table: Mapping[str, str], where: str) -> dict[str, str]:
    return {name: expand(text, where) for name, text in table.items()}
