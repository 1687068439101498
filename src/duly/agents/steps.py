"""The steps that put a prompt to duly's own agent: that of prompt jobs, and those of `ask`."""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, Unpack

from celery.exceptions import TimeLimitExceeded

from duly import extras
from duly.agents.checks import check, imported
from duly.agents.errors import ModelUnavailable
from duly.agents.loading import loaded
from duly.agents.meter import Meter
from duly.agents.prompts import Prompt, message, tier_of
from duly.agents.shapes import Shape, shape_of
from duly.celery import registry
from duly.celery.steps import Step, StepOptions, step
from duly.celery.tasks import Chainable
from duly.errors import DefinitionError
from duly.ledger.values import as_one_value
from duly.policies.durations import in_words, seconds
from duly.policies.prompts import PROMPT_ARGUMENT
from duly.policies.steps import DEFAULT_TIME_LIMIT
from duly.runtime.context import current_attempt
from duly.stages import capsules

Function = Callable[..., Any]
_DEFAULTS: StepOptions = {
    "autoretry_for": (ModelUnavailable,),
    "retry_backoff": 10,
    "time_limit": "6h",  # only a last resort: a tier's limit is known once the step runs
}
_shapes: dict[str, Shape] = {}


def ask(
    prompt: str | None = None,
    *,
    prompt_file: str | None = None,
    model: str | None = None,
    fallbacks: Sequence[str] | None = None,
    returns: Any = str,
    tools: Sequence[str | Function] = (),
    thinking: str | None = None,
    max_tokens: int | None = None,
    max_turns: int | None = None,
    harmless: bool = False,
    **options: Unpack[StepOptions],
) -> Chainable:
    """Put a prompt to a model, with the value that comes in as its data, and give the answer.

    `model` is a tier or provider/model. The answer is validated as `returns`. docs/models.md has
    the rest, and a step's options are taken too.
    """
    if bool(prompt) == bool(prompt_file):
        raise DefinitionError("ask() takes exactly one of a prompt and a prompt_file.")
    if isinstance(tools, str):
        raise DefinitionError(f"ask() takes a list of tools. Write tools=[{tools!r}].")
    limit = options.get("time_limit")
    given = {
        "prompt": prompt,
        "prompt_file": prompt_file,
        "model": model,
        "fallbacks": fallbacks,
        "tools": [tool for tool in tools if isinstance(tool, str)],
        "thinking": thinking,
        "max_tokens": max_tokens,
        "max_turns": max_turns,
        "harmless": harmless,
    }
    spec = Prompt.parse(given, "ask()").model_dump(exclude_defaults=True)
    task = _step_for(returns, [tool for tool in tools if not isinstance(tool, str)], options)
    return task.s(**{PROMPT_ARGUMENT: spec | ({"timeout": seconds(limit)} if limit else {})})


def _step_for(returns: Any, functions: list[Function], options: StepOptions) -> Step[..., Any, Any]:
    """Only what cannot travel in a graph names the step, so that editing a prompt strands no run."""
    shape = shape_of(returns, functions, options)
    digest = hashlib.sha256(shape.words.encode()).hexdigest()[:6]
    plain = returns is str and not functions and not options
    name = options.get("name") or ("duly.ask" if plain else f"duly.ask_{digest}")
    if name in registry.tasks and _shapes.get(name) != shape:
        raise DefinitionError(
            f"ask(name={name!r}): another step has that name. Rename one."
            if "name" in options
            else "Two ask()s have different functions of the same name. Give each ask a `name`."
        )
    _shapes[name] = shape
    return _define(returns, functions, _DEFAULTS | options | {"name": name})


def _define(returns: Any, functions: list[Function], options: StepOptions) -> Step[..., Any, Any]:
    async def answer(*args: Any, duly_prompt: Prompt, **kwargs: Any) -> Any:
        return await _answer(duly_prompt, as_one_value(args, kwargs), returns, functions)

    answer.__annotations__["return"] = returns
    return step(answer, **options)


async def _answer(prompt: Prompt, data: Any, returns: Any, functions: list[Function]) -> Any:
    extras.require("ai", "Asking a model")
    prompt, meter, text = await asyncio.to_thread(prepare, prompt, data)
    tier = tier_of(prompt, meter.settings)
    assert tier is not None
    if returns is Any:
        returns = imported(prompt.returns, "returns") if prompt.returns else str
    agent = await loaded(import_module, "duly.agents.agent")
    # The engine enforces a limit that is known beforehand.
    limit = None if prompt.timeout else tier.timeout or DEFAULT_TIME_LIMIT
    try:
        async with asyncio.timeout(limit) as clock:
            return await agent.run(prompt, text, tier, meter, returns, functions)
    except TimeoutError:
        if not clock.expired():
            raise
        raise TimeLimitExceeded(f"ask passed its tier's limit of {in_words(limit or 0)}") from None


def prepare(prompt: Prompt, data: Any) -> tuple[Prompt, Meter, str]:
    """Check a prompt against the worker's settings. Return it in its capsule, with its message."""
    meter, current_attempt().conceals = Meter(), True
    unattended = meter.rules.is_unattended(meter.outermost["name"])
    check(prompt, meter.settings, meter.rules.root, unattended=unattended)
    if "rewind" in meter.outermost and (capsule := capsules.current()):
        prompt = prompt.model_copy(update=capsule.options(prompt.env))
    return prompt, meter, message(prompt, data, meter)


prompt = _define(Any, [], _DEFAULTS | {"name": "duly.prompt"})
_step_for(str, [], {})  # known to every worker, so that a step may return a plain ask()
