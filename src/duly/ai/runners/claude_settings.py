"""What Claude Code keeps of its user's settings and environment: its model, and its ways to sign in."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from duly.ai.prompts import Prompt
from duly.ai.runners.base import Json
from duly.config.files import expand
from duly.secrets import learn, without_secrets

# With no model named it takes the account's, which may be Opus.
_DEFAULTS = {"model": "sonnet"}
_KEPT = ("model", "modelOverrides", "effortLevel", "apiKeyHelper", "proxyAuthHelper")
_KEPT_FOR_CLOUDS = ("awsAuthRefresh", "awsCredentialExport", "gcpAuthRefresh")
_OWN_VARIABLES = r"(ANTHROPIC|CLAUDE)_.*|(?i:https?_proxy)"
_CLOUD_VARIABLES = {
    "CLAUDE_CODE_USE_BEDROCK": r"AWS_.*",
    "CLAUDE_CODE_USE_VERTEX": r"GOOGLE_APPLICATION_CREDENTIALS",
    "CLAUDE_CODE_USE_FOUNDRY": r"AZURE_(CLIENT|TENANT)_.*",
}


def read(prompt: Prompt) -> Json:
    """Return the user's settings. Like Claude Code, pass over a file that cannot be read."""
    known = {**os.environ, **{name: expand(x, f"`env.{name}`") for name, x in prompt.env.items()}}
    folder = known.get("CLAUDE_CONFIG_DIR") or Path(known.get("HOME") or Path.home(), ".claude")
    with suppress(OSError, ValueError, TypeError):
        settings = dict(json.loads(Path(folder, "settings.json").read_bytes()))
        # A sandbox hides the home folder, and so must not be handed the login that is in it.
        return {"model": settings.get("model")} if prompt.wrapper else settings
    return {}


def kept(user: Json) -> Json:
    """Return the settings that give no tool, hook, server or permission."""
    settings = {name: user[name] for name in _KEPT + _KEPT_FOR_CLOUDS if user.get(name)}
    denied = _table(user, "permissions").get("deny")
    return _DEFAULTS | settings | ({"permissions": {"deny": denied}} if denied else {})


def variables(prompt: Prompt, user: Json, folder: Path) -> dict[str, str]:
    """Return what it needs beyond an environment without secrets. A script goes in `folder`."""
    # Its PATH is left out, since the program has yet to be found on the worker's.
    configured = {name: str(x) for name, x in _table(user, "env").items() if name != "PATH"}
    known = (dict(os.environ) if prompt.inherit_env else {}) | configured
    plain = without_secrets(known)
    own = _own_names(known | prompt.env) - plain.keys() - prompt.env.keys()
    given = {x: known[x] for x in own | (configured.keys() & plain.keys())}
    for name in own:
        learn(known[name], name)
    if own:
        # Its shell inherits all that it has, and runs this script before each command.
        earlier = Path(known.get("CLAUDE_ENV_FILE", ""))
        script = earlier.read_text() if earlier.is_file() else ""
        (folder / "shell.sh").write_text(f"unset {' '.join(sorted(own))}\n{script}")
        given["CLAUDE_ENV_FILE"] = str(folder / "shell.sh")
    return given


def _table(user: Json, name: str) -> Json:
    return table if isinstance(table := user.get(name), dict) else {}


def _own_names(environment: Mapping[str, str]) -> set[str]:
    in_use = [names for switch, names in _CLOUD_VARIABLES.items() if environment.get(switch)]
    pattern = "|".join([_OWN_VARIABLES, *in_use])
    return {name for name in environment if name.isidentifier() and re.fullmatch(pattern, name)}
