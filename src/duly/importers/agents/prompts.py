"""A runner's prompt, models and tools, as those of duly's own runner."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatch
from pathlib import Path
from urllib.parse import urlsplit

from duly.importers.entry import Entry, fingerprint, slug
from duly.secrets import looks_secret

ALL_TOOLS = ("read", "write", "edit", "exec", "fetch", "search")
_BUILT_IN = {"openai": "api.openai.com", "anthropic": "api.anthropic.com"}
_BUILT_IN |= {"google": "generativelanguage.googleapis.com", "openrouter": "openrouter.ai"}
_SAME_PROVIDER = {"gemini": "google", "claude": "anthropic", "x-ai": "xai", "grok": "xai"}
_SAME_PROVIDER |= {"openai-api": "openai", "lm-studio": "lmstudio"}
# A subscription's login works only in the program that made it.
_LOGINS = {"openai-codex": "openai", "codex": "openai", "claude-cli": "anthropic"}
_LOGINS |= {"claude-code": "anthropic", "google-gemini-cli": "google"}
_LOGINS |= {"xai-oauth": "xai", "xai-grok": "xai"}
_MAKERS = {"claude-": "anthropic", "gpt-": "openai", "gemini-": "google", "deepseek-": "deepseek"}
# Only providers with one address. Others have one for each region or plan, which the user gives.
_ADDRESSES = {
    "deepseek": "https://api.deepseek.com",
    "groq": "https://api.groq.com/openai/v1",
    "huggingface": "https://router.huggingface.co/v1",
    "lmstudio": "http://localhost:1234/v1",
    "nvidia": "https://integrate.api.nvidia.com/v1",
    "mistral": "https://api.mistral.ai/v1",
    "ollama": "http://localhost:11434/v1",
    "poe": "https://api.poe.com/v1",
    "xai": "https://api.x.ai/v1",
}
_THINKING = ("off", "minimal", "low", "medium", "high", "xhigh", "max")
_SENDS = re.compile(r"(?i)send|notify|message|telegram|discord|slack|whatsapp|feishu|发送|推送")
_CALLS_RUNNER = re.compile(
    r"(?<![\w./-])(openclaw|hermes|nanobot) (agent|config|cron|doctor|gateway|message|status)\b"
)
_FULL_PATH = re.compile(r"""(?:^|(?<=[\s`"'(]))~?/[\w.-]+/[\w./-]*\w""")

# Gives the options that a runner's settings have for a provider: `base_url`, and perhaps `api`.
ProviderSettings = Callable[[str], Mapping[str, str | None]]


def prompt(text: str, entry: Entry) -> str:
    if found := re.search(r"\$\(\s*date\b[^)\n]*\)|`date\b[^`\n]*`", text):
        form = re.search(r"""date\s+["']?\+["']?([^"')`]+)""", found[0])
        entry.notes.append(
            f"Nothing expands the {found[0]} in its prompt, here as before. The model is told the "
            f"date, and duly fills in {{slot:{form[1] if form else '%Y-%m-%d'}}} if you write that."
        )
    if "{slot:" in text:
        entry.notes.append("duly will expand the {slot:...} in its prompt, which was left alone.")
    named = dict.fromkeys(re.findall(r"\$\{?([A-Z][A-Z0-9_]+)", text))
    for name in (name for name in named if looks_secret(name, "its value")):
        entry.notes.append(f'Its shell gets {name} only if you add env.{name} = "${{{name}}}".')
    return text


def note_what_it_counts_on(entry: Entry) -> None:
    """Point out what a prompt seems to ask for, and only its old runner could do."""
    options = entry.options
    if "runner" in options or not (text := options.get("prompt")):
        return
    if not entry.channels and _SENDS.search(text):
        entry.notes.append(
            "It delivers nowhere, and duly has no tool that sends messages. If its prompt counts "
            "on one, give it a channel in `deliver`, which sends its last reply."
        )
    if called := _CALLS_RUNNER.search(text):
        entry.notes.append(f"Its prompt calls `{called[0]}`, so reword it before {called[1]} goes.")
    if "exec" not in options["tools"] and {"read", "write", "edit"} & set(options["tools"]):
        inside = os.path.expanduser(options.get("cwd") or "\0")
        paths = (Path(os.path.expanduser(x)) for x in _FULL_PATH.findall(text))
        if outside := next((x for x in paths if not x.is_relative_to(inside)), None):
            entry.notes.append(
                f"Its file tools reach {outside} only if `cwd` is a folder above it."
            )


def model(provider: str | None, name: str, entry: Entry, settings: ProviderSettings) -> str | None:
    """Return duly's name for a model, and have the entry bring its provider if duly lacks that."""
    given = provider or next((x for start, x in _MAKERS.items() if name.startswith(start)), "")
    own = {key: value for key, value in settings(given).items() if value}
    if not (given or own):
        entry.notes.append(f"The provider of its model {name!r} is not known, so it is left out.")
        return None
    given = given.replace("_", "-")
    if given in _LOGINS:
        entry.notes.append(f"It used a subscription, {given}, and now pays by an API key.")
        given, own = _LOGINS[given], {}
    given = _SAME_PROVIDER.get(given, given)
    provider = _provider_name(given, _host(own.get("base_url", "")))
    if provider == "openrouter" and name in ("auto", "free"):  # its own routers
        name = f"openrouter/{name}"
    elif provider in ("openai", "anthropic", "google", "deepseek"):
        name = name.removeprefix(f"{provider}/")
    if provider not in _BUILT_IN:
        if given == "anthropic" or own.get("base_url", "").rstrip("/").endswith("/anthropic"):
            own["api"] = "anthropic"
        entry.providers[provider] = _provider_table(provider, own)
    # OpenRouter writes claude-sonnet-4.5 where Anthropic has claude-sonnet-4-5.
    return f"{provider}/{name.replace('.', '-') if provider == 'anthropic' else name}"


def _provider_name(given: str, host: str) -> str:
    """A server of the user's own must not get the key of the provider that it is named after."""
    name = slug(given.removeprefix("custom:") or "custom")
    if not host or (name not in ("custom", *_BUILT_IN) and name.isascii()):
        return name if name.isascii() else f"custom-{fingerprint(name)[:6]}"
    official = (x for x, domain in _BUILT_IN.items() if f".{host}".endswith(f".{domain}"))
    return next(official, None) or slug(re.sub(r"^(api|www)\.", "", host))


def _host(url: str) -> str:
    try:
        return urlsplit(url).netloc.rpartition("@")[2]
    except ValueError:
        return ""


def _provider_table(provider: str, own: Mapping[str, str]) -> dict[str, object]:
    prefix = re.sub(r"^(?=\d)", "PROVIDER_", re.sub(r"[^A-Z0-9]+", "_", provider.upper()))
    url = own.get("base_url", "")
    if not re.fullmatch(r"https?://[^@?$\s]+", url):  # it is missing, or may hold a secret
        url = _ADDRESSES.get(provider) or f"${{{prefix}_BASE_URL}}"
    if provider == "ollama" and not url.rstrip("/").endswith("/v1"):
        url = f"{url.rstrip('/')}/v1"
    is_local = re.match(r"(localhost|127\.0\.0\.1)(:|$)", _host(url))
    key = {} if is_local else {"api_key": f"${{{prefix}_API_KEY}}"}
    return {**own, "base_url": url, **key}


def thinking(level: str | None, entry: Entry) -> str | None:
    word = (level or "").strip().lower()
    word = "off" if word == "none" else word
    if word and word not in _THINKING:
        entry.notes.append(f"duly has no thinking level {level!r}, so the model's default applies.")
    return word if word in _THINKING else None


def matching(names: Iterable[str], known: Mapping[str, str]) -> set[str]:
    """`known` has, by a pattern for a runner's tools, those of duly's that do the same."""
    return {tool for name in names for x in _same(name, known) for tool in x.split()}


def _same(name: str, known: Mapping[str, str]) -> list[str]:
    name = name.strip().lower()
    return [x for key, x in known.items() if fnmatch(name, key) or fnmatch(key, name)]


def tools(
    allowed: list[str] | None, known: Mapping[str, str], withheld: set[str], entry: Entry
) -> list[str]:
    """Never widen a list. `withheld` are duly's tools for what the runner's settings forbid."""
    found = set(ALL_TOOLS) if allowed is None else matching(allowed, known)
    if missing := [x.strip() for x in allowed or () if x.strip() and not _same(x, known)]:
        entry.notes.append(
            f"duly has no tool for {', '.join(missing)}, so it runs without. `tools` can also name "
            'a function, or "mcp:SERVER".'
        )
    if lost := [tool for tool in ALL_TOOLS if tool in found & withheld]:
        entry.notes.append(f"It has no {', '.join(lost)}, as its runner's settings forbid that.")
    entry.may_lack_search = found >= set(ALL_TOOLS)
    return [tool for tool in ALL_TOOLS if tool in found - withheld]
