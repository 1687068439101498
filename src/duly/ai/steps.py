"""The steps that put a prompt to duly's own agent: that of prompt jobs, and those of `ask`."""

import asyncio
import hashlib
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, Unpack

from celery.exceptions import TimeLimitExceeded
from pydantic import TypeAdapter

from duly import extras
from duly.ai import outages
from duly.ai.errors import ModelUnavailable
from duly.ai.loading import load_once
from duly.ai.preparation import prepare
from duly.ai.prompts import Prompt
from duly.ai.runners.step import outside_agent
from duly.ai.settings import PROMPT_ARGUMENT
from duly.ai.step_identity import StepIdentity, identity_of
from duly.celery import registry
from duly.celery.steps import Seconds, Step, StepOptions, step
from duly.celery.tasks import Chainable
from duly.config.durations import in_words, seconds
from duly.config.imports import import_object
from duly.errors import DefinitionError
from duly.graph import Node
from duly.graph.step_policy import DEFAULT_TIME_LIMIT
from duly.ledger.values import as_one_value
from duly.worker.attempt import current_function

__all__ = ["ask", "batch", "outside_agent", "prompt"]

Function = Callable[..., Any]
_DEFAULTS: StepOptions = {
    "autoretry_for": (ModelUnavailable,),
    "retry_backoff": 10,
    "time_limit": "6h",  # only a last resort: a tier's limit is known once the step runs
}
_identities: dict[str, StepIdentity] = {}


def ask(
    prompt: str | None = None,
    *,
    prompt_file: str | None = None,
    model: str | None = None,
    fallbacks: Sequence[str] | None = None,
    returns: Any = str,
    tools: Sequence[str | Function] = (),
    skills: Sequence[str] = (),
    thinking: str | None = None,
    max_tokens: int | None = None,
    max_turns: int | None = None,
    deferred: bool | Seconds = False,
    harmless: bool = False,
    **options: Unpack[StepOptions],
) -> Chainable:
    """Put a prompt to a model, with the value that comes in as its data, and give the answer.

    The options are those of a prompt job, but `returns` is a type and `tools` may hold functions. A
    step's options, such as `queue` and `time_limit`, are taken too.

    Call it at the top of a module, so that workers know its step. Open runs survive an edit of the
    prompt or the model. Changing its type, its functions or a step's option makes it another step,
    unless it has a `name`, which `duly_kit.replace` also needs.

    After a server error it is retried three times, and then until its time limit has passed since
    the first failure. With a `max_retries` of its own, it keeps to that.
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
        "skills": skills,
        "thinking": thinking,
        "max_tokens": max_tokens,
        "max_turns": max_turns,
        "deferred": deferred,
        "harmless": harmless,
    }
    spec = Prompt.parse(given, "ask()").model_dump(exclude_defaults=True)
    functions = [tool for tool in tools if not isinstance(tool, str)]
    if current_function() and not options and (returns is not str or functions):
        # No worker would know a step that was made now, so the general one imports what it needs.
        spec["tools"] = [*spec.get("tools", ()), *map(_path_of, functions)]
        spec |= {} if returns is str else {"returns": _path_of(returns)}
        return _general.s(**{PROMPT_ARGUMENT: spec})
    task = _step_for(returns, functions, options)
    return task.s(**{PROMPT_ARGUMENT: spec | ({"timeout": seconds(limit)} if limit else {})})


def _path_of(thing: Any) -> str:
    module, name = getattr(thing, "__module__", ""), getattr(thing, "__qualname__", "")
    if getattr(sys.modules.get(module), name, None) is not thing:
        raise DefinitionError(
            f"A worker cannot import {thing!r} by a name. Write this ask() at the top of the "
            "module, as in `rate = ask(...)`, and perform that."
        )
    return f"{module}:{name}"


def _load_answer(node: Node, text: bytes) -> Any:
    returns = node.kwargs[PROMPT_ARGUMENT].get("returns")
    return TypeAdapter(import_object(returns, "returns") if returns else Any).validate_json(
        text, by_name=True
    )


def _step_for(returns: Any, functions: list[Function], options: StepOptions) -> Step[..., Any, Any]:
    """The prompt is no part of the step's name, so open runs still find their step after an edit."""
    identity = identity_of(returns, functions, options)
    digest = hashlib.sha256(identity.text.encode()).hexdigest()[:6]
    plain = returns is str and not functions and not options
    name = options.get("name") or ("duly.ask" if plain else f"duly.ask_{digest}")
    if name in registry.tasks and _identities.get(name) != identity:
        raise DefinitionError(
            f"ask(name={name!r}): another step has that name. Rename one."
            if "name" in options
            else "Two ask()s have different functions of the same name. Give each ask a `name`."
        )
    _identities[name] = identity
    return _define(returns, functions, _DEFAULTS | options | {"name": name})


def _define(returns: Any, functions: list[Function], options: StepOptions) -> Step[..., Any, Any]:
    # An `ask` that says how often to retry, or for what, is taken at its word.
    patient = "max_retries" not in options and "dont_autoretry_for" not in options
    patient &= options["autoretry_for"] == _DEFAULTS["autoretry_for"]

    async def answer(*args: Any, duly_prompt: Prompt, **kwargs: Any) -> Any:
        data = as_one_value(args, kwargs)
        return await _answer(duly_prompt, data, returns, functions, patient=patient)

    answer.__annotations__["return"] = returns
    return step(answer, **options)


async def _answer(
    prompt: Prompt, data: Any, returns: Any, functions: list[Function], *, patient: bool
) -> Any:
    extras.require("ai", "Asking a model")
    prepared = await asyncio.to_thread(prepare, prompt, data)
    assert prepared.tier is not None
    if returns is Any:
        returns = import_object(prompt.returns, "returns") if prompt.returns else str
    agent = await load_once(import_module, "duly.ai.agent")
    # The engine enforces a prompt's own `timeout`. A tier's is known only now.
    limit = None if prompt.timeout else prepared.tier.timeout or DEFAULT_TIME_LIMIT
    try:
        async with asyncio.timeout(limit) as timeout:
            return await agent.run(prepared, returns, functions)
    except ModelUnavailable as error:
        if patient:
            await asyncio.to_thread(outages.snooze_while_allowed, error, prepared.time_limit)
        raise
    except TimeoutError:
        if not timeout.expired():
            raise
        raise TimeLimitExceeded(f"ask passed its tier's limit of {in_words(limit or 0)}") from None


@step(name="duly.batch", time_limit="1h", max_crashes=100)
async def batch(batch_id: str) -> str:
    """Take deferred calls through a provider's batch API."""
    submission = await load_once(import_module, "duly.ai.batches.submission")
    return str(await submission.advance(batch_id))


prompt = _general = _define(Any, [], _DEFAULTS | {"name": "duly.prompt"})
prompt.load_output = _load_answer
_step_for(str, [], {})  # known to every worker, so that a step may return a plain ask()
