"""The tools that a prompt lists. A model is told of no others, and can call no others."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from duly.ai.loading import load_once
from duly.ai.preparation import PreparedPrompt
from duly.ai.tools.files import FileTools
from duly.ai.tools.search import SearchTools
from duly.ai.tools.skills import SkillTools
from duly.ai.tools.web import WebTools
from duly.ai.validation import MCP
from duly.config.imports import import_object
from duly.worker import commands


async def toolsets(
    prepared: PreparedPrompt, functions: list[Callable[..., Any]]
) -> list[AbstractToolset[object]]:
    async def exec(command: str) -> str:
        """Run a shell command in the job's folder, and return what it prints."""
        line = f"exec 2>&1\n{command}"
        result = await commands.arun(prompt.command(line, root, stdin="", inherit_secrets=False))
        result.check_size("It")
        return result.output + f"\n[exit status {result.status}]" * bool(result.status)

    prompt, root, settings = prepared.prompt, prepared.root, prepared.settings
    if not prompt.tools and not functions:
        return []
    files, web = FileTools(prompt.folder(root), root.resolve()), WebTools(settings.fetch_private)
    tools: list[Callable[..., Any]] = [files.read, files.write, files.edit, exec, web.fetch]
    tools += [SearchTools(prepared).search, SkillTools(prepared.skills, root.resolve()).skill]
    built_in = {tool.__name__: tool for tool in tools}
    listed, servers = list(functions), []
    for name in prompt.tool_names:
        if name.startswith(MCP):
            mcp = await load_once(import_module, "duly.ai.tools.mcp")
            servers.append(mcp.toolset(name.removeprefix(MCP), settings, files.folder))
        else:
            listed.append(built_in.get(name) or import_object(name, "tools"))
    return [FunctionToolset(listed), *servers]
