"""Which settings a job lacks. While it lacks any it is off: no clock, event or job starts it."""

from collections.abc import Iterator

from duly.agents.checks import MCP
from duly.agents.prompts import Prompt, tier_of
from duly.celery import registry
from duly.celery.flows import Flow
from duly.celery.steps import Step
from duly.errors import DefinitionError, UsageError, suggest
from duly.graph import Graph
from duly.policies.jobs import JobPolicy
from duly.policies.models import KEY_NAMES, READ_ON_USE
from duly.policies.needs import is_set, unset
from duly.policies.prompts import PROMPT_ARGUMENT, PromptOptions
from duly.policies.settings import Settings


def is_off(name: str, lacks: list[str]) -> UsageError:
    return UsageError(
        f"Job {name!r} is off: it needs {', '.join(lacks)}, in the environment or .env."
    )


def _tasks(policy: JobPolicy) -> list[str]:
    sources = policy.hydrate.values() if isinstance(policy.hydrate, dict) else ()
    return [*sources, *filter(None, [policy.flow])]


def _either(ways: list[list[str]]) -> list[str]:
    """Given what each way lacks, return what all do. Any one of them is enough."""
    return [" or ".join(dict.fromkeys(" and ".join(way) for way in ways))] if all(ways) else []


class Needs:
    """Works out what jobs lack. It remembers flows, so make one for each reading of the jobs."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._flows: dict[str, tuple[list[str], list[PromptOptions]]] = {}

    def declared(self, policy: JobPolicy) -> list[str]:
        """Return what is unset of the `needs` of a job and of its steps."""
        needs = [*policy.needs, *(x for name in _tasks(policy) for x in self._task(name)[0])]
        return list(dict.fromkeys(name for need in needs for name in self._unset(need)))

    def lacks(self, policy: JobPolicy) -> list[str]:
        """Return those, and what is unset of its capsule, env, channels, hook and its models' keys."""
        found = self.declared(policy) + unset([policy.capsule, policy.env])
        found += unset([self._settings.channels.get(name) for name in policy.deliver])
        found += self._settings.hooks[policy.on].lacks() if policy.on else []
        prompts = [prompt for name in _tasks(policy) for prompt in self._task(name)[1]]
        for prompt in [*prompts, policy] if policy.prompt or policy.prompt_file else prompts:
            found += self._of_prompt(prompt)
        return list(dict.fromkeys(found))

    def _unset(self, need: str) -> list[str]:
        if " or " in need:
            return _either([self._unset(way) for way in need.split(" or ")])
        kind, _, name = need.partition(".")
        if not name:
            return [] if is_set(need) else [need]
        tables = {
            f"{table}.{key}": value
            for table in READ_ON_USE
            for key, value in getattr(self._settings, table).items()
        }
        if need not in tables:
            error = DefinitionError(
                f"it needs a table [{kind}.{name}] in policies/.{suggest(need, tables)}"
            )
            error.option = "needs"
            raise error
        return unset(tables[need])

    def _task(self, name: str) -> tuple[list[str], list[PromptOptions]]:
        """Return the needs and the prompts of a step, or of all the steps that a flow leads to."""
        if not isinstance(flow := registry.tasks.get(name), Flow):
            return list(flow.policy.needs) if isinstance(flow, Step) else [], []
        if name not in self._flows:
            needs, prompts = self._flows[name] = [], []  # before the walk: it may call itself
            for node in (position.node for position in Graph(flow.chain).positions):
                inner, own = self._task(node.step), node.kwargs.get(PROMPT_ARGUMENT)
                needs += list(inner[0])
                prompts += [Prompt.model_validate(own)] if own else list(inner[1])
        return self._flows[name]

    def _of_prompt(self, prompt: PromptOptions) -> Iterator[str]:
        for server in (x.removeprefix(MCP) for x in prompt.tool_names if x.startswith(MCP)):
            yield from unset(self._settings.mcp.get(server))
        # An outside agent has a login of its own.
        if prompt.runner == "duly" and (tier := tier_of(prompt, self._settings)):
            yield from _either([self._of_provider(x.partition("/")[0]) for x in tier.models])

    def _of_provider(self, name: str) -> list[str]:
        own, keys = self._settings.providers.get(name), KEY_NAMES.get(name, ())
        if own and (own.api_key or own.base_url):
            return unset(own)
        return [] if any(map(is_set, keys)) else list(keys[:1])
