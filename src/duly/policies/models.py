"""What `policies/` says about models: tiers, providers, prices, tool servers and OAuth clients."""

from fnmatch import fnmatch
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from duly.policies.base import Policy
from duly.policies.budgets import Amount, WorkspaceBudget
from duly.policies.durations import TimeLimit

Api = Literal["openai", "anthropic", "google", "openrouter"]
Url = Annotated[str, Field(pattern=r"^(https?://|\$\{)")]

# These tables keep their ${NAME}s until a worker uses them, so that jobs load with no key set.
READ_ON_USE = ("channels", "hooks", "providers", "mcp", "oauth")

# The providers that need no table, and the variables that may hold their keys.
KEY_NAMES: dict[str, tuple[str, ...]] = {
    "openai": ("OPENAI_API_KEY",),
    "anthropic": ("ANTHROPIC_API_KEY",),
    "google": ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    "openrouter": ("OPENROUTER_API_KEY",),
}

DEFAULT_TIER = "data"
_TIERS: dict[str, dict[str, Any]] = {
    "data": {
        "model": "google/gemini-3-flash-preview",
        "fallbacks": ["openrouter/google/gemini-3-flash-preview"],
        "timeout": "5m",
    },
    "bulk": {"model": "openrouter/deepseek/deepseek-chat-v3", "timeout": "15m"},
    "judgment": {
        "model": "anthropic/claude-sonnet-5-5",
        "fallbacks": ["openrouter/anthropic/claude-sonnet-5.5"],
        "timeout": "10m",
    },
}


class Tier(Policy):
    model: str
    fallbacks: list[str] = []
    timeout: TimeLimit | None = None
    max_tokens: PositiveInt | None = None

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys([self.model, *self.fallbacks]))


class Provider(Policy):
    base_url: Url | None = None
    api_key: str | None = Field(default=None, repr=False)
    api: Api | None = None  # its wire format: by default that of its name, or else OpenAI's
    probe_every: TimeLimit = 300  # while it is paused


class Price(Policy):
    """US dollars for a million tokens."""

    input: Amount = Field(allow_inf_nan=False)
    output: Amount = Field(allow_inf_nan=False)


class McpServer(Policy):
    command: Annotated[list[str], Field(min_length=1)] | None = None
    env: dict[str, str] = Field(default={}, repr=False)
    url: Url | None = None
    headers: dict[str, str] = Field(default={}, repr=False)

    @model_validator(mode="after")
    def _one_way_in(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("give it exactly one of `command` and `url`")
        return self


class OAuthClient(Policy):
    token_url: Url
    client_id: str
    client_secret: str | None = Field(default=None, repr=False)
    refresh_token: str = Field(repr=False)  # the first one; duly keeps those that follow it
    auth: Literal["post", "basic"] = "post"  # how the client's secret is sent


class ModelSettings(Policy):
    budget: WorkspaceBudget = Field(default_factory=WorkspaceBudget)
    tiers: dict[str, Tier] = Field(default={}, validate_default=True)
    deny_models: list[str] = ["*opus*", "*fable*", "*mythos*", "*gpt-*-pro*", "*/o?-pro*"]
    providers: dict[str, Provider] = {}
    prices: dict[str, Price] = {}
    mcp: dict[str, McpServer] = {}
    oauth: dict[str, OAuthClient] = {}
    fetch_private: list[str] = []  # HOST or HOST:PORT, which `fetch` may reach though not public

    @field_validator("tiers", mode="before")
    @classmethod
    def _over_the_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        tiers = _TIERS | given
        for name in _TIERS:
            if isinstance(own := given.get(name), dict):
                # Whoever names a model of their own has not agreed to send its work to ours.
                tiers[name] = _TIERS[name] | ({"fallbacks": []} if "model" in own else {}) | own
        return tiers

    def denial(self, model: str) -> str | None:
        """Return the pattern that keeps a model from unattended jobs, if one does."""
        return next((x for x in self.deny_models if fnmatch(model.lower(), x.lower())), None)
