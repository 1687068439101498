"""The keys of a prompt job, and what `policies/` says of tiers, providers, prices and tool servers."""

from fnmatch import fnmatch
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from duly.ai.search_settings import SearchEngines
from duly.budgets.settings import Amount
from duly.config.base import ConfigModel
from duly.config.durations import TimeLimit, seconds
from duly.config.files import Url
from duly.config.settings import Settings
from duly.jobs.policy import JobPolicy

PROMPT_ARGUMENT = "duly_prompt"  # the keyword argument by which a step gets them
TOOLS = ("read", "write", "edit", "exec", "fetch")
SEARCH, SKILL = (
    "search",
    "skill",
)  # "all" leaves out the first, which has fees; `skills` bring the other
READING_TOOLS = ("read", "fetch", SEARCH, SKILL)
Api = Literal["openai", "responses", "anthropic", "google", "openrouter"]


def _flag_or_deadline(value: object) -> bool | float:
    if isinstance(value, bool):
        return value
    if (length := seconds(value)) <= 0:
        raise ValueError('write true, or a deadline such as "6h"')
    return length


def _level(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError('write a level, such as "off", "low" or "high"')
    return value


Deferred = Annotated[bool | float, BeforeValidator(_flag_or_deadline)]

# The providers that need no table, and the variables that may hold their keys.
KEY_NAMES: dict[str, tuple[str, ...]] = {
    "openai": ("OPENAI_API_KEY",),
    "anthropic": ("ANTHROPIC_API_KEY",),
    "google": ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    "openrouter": ("OPENROUTER_API_KEY",),
}

DEFAULT_TIER = "data"
_TIERS: dict[str, dict[str, object]] = {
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


class Tier(ConfigModel):
    model: str
    fallbacks: list[str] = []
    """Models to try next.

    A built-in tier loses its own when you set its `model`.
    """
    timeout: TimeLimit | None = None
    max_tokens: PositiveInt | None = None

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys([self.model, *self.fallbacks]))


class Provider(ConfigModel):
    base_url: Url | None = None
    api_key: str | None = Field(default=None, repr=False)
    api: Api | None = None
    """Its wire format. By default that of its name, or else Chat Completions.

    `openai` is Chat Completions. The provider named openai uses `responses`, and is asked not to
    store the conversation.
    """
    probe_every: TimeLimit = 300
    """How often it is tried while paused.

    A new key is tried at once.
    """


class Price(ConfigModel):
    """US dollars: for a million tokens, but for one `request` or `search`."""

    input: Amount = Field(allow_inf_nan=False)
    output: Amount = Field(allow_inf_nan=False)
    cache_read: Amount | None = Field(default=None, allow_inf_nan=False)
    """By default the price of `input`."""
    cache_write: Amount | None = Field(default=None, allow_inf_nan=False)
    """By default a quarter more than `input`."""
    request: Amount = Field(default=0, allow_inf_nan=False)
    search: Amount | None = Field(default=None, allow_inf_nan=False)


class McpServer(ConfigModel):
    command: Annotated[list[str], Field(min_length=1)] | None = None
    env: dict[str, str] = Field(default={}, repr=False)
    url: Url | None = None
    headers: dict[str, str] = Field(default={}, repr=False)

    @model_validator(mode="after")
    def _command_or_url(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("give it exactly one of `command` and `url`")
        return self


class AiSettings(Settings):
    expanded_on_use = ("providers", "mcp", "search")

    tiers: dict[str, Tier] = Field(default={}, validate_default=True)
    """Named choices of model, beside `data`, `bulk` and `judgment`."""
    deny_models: list[str] = ["*opus*", "*fable*", "*mythos*", "*gpt-*-pro*", "*/o?-pro*"]
    """Patterns of models that unattended jobs may not use. By default they are the dearest.

    It applies to fallbacks too, for every job or flow with a schedule or an `after`, even when that
    is run by hand. An outside agent that is given no model takes that of its own settings,
    unchecked.
    """
    providers: dict[str, Provider] = {}
    """Model providers and their addresses."""
    prices: dict[str, Price] = {}
    """A model's dollars for a million tokens, or for one `request` or `search`.

    These come before the provider's own figure and the bundled list. An OpenRouter model with no
    listed price is reserved at $15 and $75 for a million tokens in and out, and OpenRouter is told
    to charge no more.
    """
    mcp: dict[str, McpServer] = {}
    """MCP servers whose tools prompts may use.

    A job that lists `mcp:NAME` gets them as `NAME_tool`. Images and sound are left out of their
    results. A server that cannot be reached is waited for like a provider.
    """
    search: SearchEngines = {}
    """The search engine: `brave`, `tavily` or `searxng`.

    It gives eight results, and a wrong key, no credit or no connection fails the run. With no
    engine, each search is a further call to the job's model, whose provider searches.
    """
    fetch_private: list[str] = []
    """Private hosts that the tool `fetch` may reach. Write `HOST` or `HOST:PORT`."""

    @field_validator("tiers", mode="before")
    @classmethod
    def _merge_with_defaults(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        tiers = _TIERS | given
        for name in _TIERS:
            if isinstance(own := given.get(name), dict):
                # A user who picks a model has not agreed to send data to the default fallbacks.
                tiers[name] = _TIERS[name] | ({"fallbacks": []} if "model" in own else {}) | own
        return tiers

    def can_search(self, model: str) -> bool:
        """Whether a model's provider searches the web by itself. Chat Completions has no such tool."""
        own = self.providers.get(provider := model.partition("/")[0])
        return provider in KEY_NAMES and not (own and own.api == "openai")

    def denied_by(self, model: str) -> str | None:
        """Return the pattern that keeps a model from unattended jobs, if one does."""
        return next((x for x in self.deny_models if fnmatch(model.lower(), x.lower())), None)


class PromptOptions(ConfigModel):
    prompt: str | None = None
    """A prompt to put to a model.

    `{slot:FORMAT}` is expanded in the job's zone, and nothing else is.
    """
    prompt_file: str | None = None
    """A file that holds the prompt.

    Its path is from the workspace's root.
    """
    model: str | None = None
    """A tier, by default `data`, or `provider/model`."""
    fallbacks: list[str] | None = None
    """Models to try next, by default the tier's.

    `[]` is none. A model whose provider has no key is passed over.
    """
    tools: list[str] | Literal["all"] = []
    """The tools that the model may call. `"all"` is `read`, `write`, `edit`, `exec` and `fetch`.

    The others are `search`, `flows.module:function` and `mcp:NAME`. `fetch` gets the first 99 kB,
    and uses no proxy. A result of over 100,000 characters is an error. The run fails after five
    calls in a row that only repeat earlier ones and their results, or after twenty with the same
    arguments.
    """
    skills: Annotated[list[str], BeforeValidator(lambda x: [x] if isinstance(x, str) else x)] = []
    """Skills, by name or folder.

    A name is looked for under `skills/` and `.agents/skills/`, and a folder may hold 500. The model
    loads one with the tool `skill`. A skill brings no other tool, so its scripts need `exec`.
    """
    returns: str | None = None
    """A `module:Type` that the answer must fit. The model may correct it twice.

    By default the answer is text, without any reasoning that the server has left in it.
    """
    runner: Literal["duly", "claude", "openclaw"] = "duly"
    """The agent that runs the prompt.

    `claude` is Claude Code. It takes no `max_tokens`, and its `write` and `edit` need `read` or
    `exec`. With a list of tools it keeps only the model (Sonnet if none is named), login, `env` and
    deny rules of `~/.claude/settings.json`. With `"all"`, its own settings and servers apply. It
    gets no secrets but its login and the job's `env`, and attaches no `@path` if the job has data
    or a list of tools.

    `openclaw` starts a new session through OpenClaw's Gateway, and takes no `max_tokens`,
    `max_turns` or `returns`. Cancelling the run stops its turn, and a worker's crash does not.

    Neither takes `skills` or `deferred`. Each further try takes the next of the `fallbacks`. A bad
    key or a used-up quota fails the run that meets it, and pauses the later ones.
    """
    agent: str | None = None
    """Which of OpenClaw's agents runs it."""
    thinking: Annotated[str | None, BeforeValidator(_level)] = None
    """The level of reasoning, from `off` to `max`.

    Between are `minimal`, `low`, `medium`, `high` and `xhigh`.
    """
    max_tokens: PositiveInt | None = None
    """The longest reply: by default 8,192 tokens, or 20,000 with thinking.

    Thinking counts towards it. A reply that is cut off fails the run.
    """
    max_turns: PositiveInt | None = None
    """The most model calls, by default 50."""
    deferred: Deferred = False
    """`true` or a deadline, to use the provider's batch API.

    A batch is submitted five seconds after its latest call or a minute after its first, and holds
    up to 10,000 calls or 20 MB. A deadline counts from the step's start. If a run is cancelled or
    fails, the replies that it has paid for are kept for 30 days, for `duly retry`.
    """

    @property
    def tool_names(self) -> list[str]:
        return list(TOOLS if self.tools == "all" else dict.fromkeys(self.tools))


class PromptJob(JobPolicy, PromptOptions):
    work_keys = ("prompt", "prompt_file")
    synonyms = {"task": "prompt"}

    @property
    def has_prompt(self) -> bool:
        return bool(self.prompt or self.prompt_file)

    @property
    def calls_models(self) -> bool:
        """Whether duly's own agent runs it, which needs the `ai` extra."""
        return self.has_prompt and self.runner == "duly"

    @model_validator(mode="after")
    def _only_with_a_prompt(self) -> Self:
        given = sorted(self.model_fields_set & set(PromptOptions.model_fields))
        if given and not self.has_prompt:
            raise ValueError(f"`{given[0]}` is for a job with a prompt")
        return self


SETTINGS, JOB_OPTIONS = [AiSettings], [PromptJob]
