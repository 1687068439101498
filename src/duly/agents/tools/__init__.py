"""The tools that a prompt lists. A model is told of no others, and can call no others."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from duly.agents.checks import MCP, imported
from duly.agents.loading import loaded
from duly.agents.prompts import Prompt
from duly.agents.rules import Rules
from duly.agents.tools.files import Folder
from duly.agents.tools.web import Web
from duly.runtime import commands


async def offered(
    prompt: Prompt, rules: Rules, functions: list[Callable[..., Any]]
) -> list[AbstractToolset[Any]]:
    async def exec(command: str) -> str:
        """Run a shell command in the job's folder, and return what it prints."""
        line = f"exec 2>&1\n{command}"
        ending = await commands.arun(prompt.command(line, root, stdin="", inherit_secrets=False))
        ending.check_size("It")
        return ending.output + f"\n[exit status {ending.status}]" * bool(ending.status)

    if not prompt.tools and not functions:
        return []
    root, settings = rules.root, rules.settings
    folder, web = Folder(prompt.folder(root), root.resolve()), Web(settings.fetch_private)
    tools: list[Callable[..., Any]] = [folder.read, folder.write, folder.edit, exec, web.fetch]
    built_in = {tool.__name__: tool for tool in tools}
    listed, servers = list(functions), []
    for name in prompt.tool_names:
        if name.startswith(MCP):
            mcp = await loaded(import_module, "duly.agents.tools.mcp")
            servers.append(mcp.toolset(name.removeprefix(MCP), settings, folder.path))
        else:
            listed.append(built_in.get(name) or imported(name, "tools"))
    return [FunctionToolset(listed), *servers]
