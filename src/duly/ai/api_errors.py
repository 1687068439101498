"""Decides what a provider's error means for a call: a cooldown, a retry, or a final failure."""

import re
from dataclasses import dataclass

from pydantic_ai import exceptions

from duly.ai import cooldowns
from duly.ai.errors import ContextOverflow, ModelRefused, ModelUnavailable
from duly.ai.providers import Route
from duly.budgets.accounts import Hold
from duly.errors import DulyError

# What pydantic-ai does not know to be too large: for the context of llama.cpp and of LM Studio, or
# for OpenAI's tokens a minute, which comes as a rate limit that no wait would end.
_OVERFLOWS = re.compile(
    r"exceeds the available context size|greater than the context length|^Request too large for"
)
# Signs that a quota or a key is not the whole provider's: Gemini's id of one model's quota,
# OpenRouter's credit that would still pay for a cheaper model, and a refusal by a provider behind it.
_ONE_MODEL = re.compile(r"PerDay\w*PerModel|can only afford|Provider returned error")
ERRORS = (exceptions.ModelAPIError, exceptions.UnexpectedModelBehavior, exceptions.UserError)


class UnusableReply(ModelRefused):
    """A reply that was paid for, and is no answer."""


@dataclass
class Failure:
    """Why a call got no answer: a `hold` to wait out, or else an `error`."""

    hold: Hold | None = None
    error: DulyError | None = None
    may_be_billed: bool = False


def classify(error: Exception, route: Route) -> Failure:
    if isinstance(error, exceptions.ModelAPIError):
        return _classify_api_error(error, route)
    if isinstance(error, exceptions.ContentFilterError):
        return Failure(error=UnusableReply(f"{route.model}: {error.message}"), may_be_billed=True)
    if isinstance(error, exceptions.UnexpectedModelBehavior):
        garbled = ModelUnavailable(f"{route.model} gave an unreadable reply: {error.message}")
        return Failure(error=garbled, may_be_billed=True)
    return Failure(error=ModelRefused(f"{route.model} cannot be used so: {error}"))


def _classify_api_error(error: exceptions.ModelAPIError, route: Route) -> Failure:
    status, message = getattr(error, "status_code", None), _message_of(error)
    # A 403 is about one request or model, unless OpenRouter means a key's spending limit.
    no_quota = isinstance(error, exceptions.ModelQuotaExceededError) or (
        status == 403 and "limit exceeded" in message.lower()
    )
    too_large = status == 413 or _OVERFLOWS.search(message)
    if too_large or isinstance(error, exceptions.ModelContextWindowExceededError):
        return Failure(
            error=ContextOverflow(
                f"The request is too large for {route.model}. Give it less at a time, as with "
                f"each(ask(...), batch=10), or choose a model with more context. It said: {message}"
            )
        )
    if isinstance(error, exceptions.ModelRateLimitError) or (status == 402 and error.retry_after):
        return Failure(cooldowns.rate_limit(route.model, error.retry_after))
    if no_quota or (isinstance(error, exceptions.ModelAuthenticationError) and status != 403):
        cause = cooldowns.NO_QUOTA if no_quota else cooldowns.BAD_KEY
        paused = route.model if _ONE_MODEL.search(str(error.body)) else route.provider
        return Failure(cooldowns.pause(paused, cause, message, route.probe_every))
    if isinstance(error, exceptions.ModelRequestRejectedError):
        return Failure(error=ModelRefused(f"{route.model} refused the request: {message}"))
    if error.retry_after:  # overloaded, and it says for how long
        return Failure(cooldowns.rate_limit(route.model, error.retry_after))
    unsent = getattr(error, "phase", None) in ("pool", "connect")
    at = f" at {route.base_url}" if route.base_url else ""
    return Failure(
        error=ModelUnavailable(f"{route.model}{at} gave no answer: {message}"),
        # After a gateway's timeout, a broken connection or an error within a reply, the model may
        # well have done the work.
        may_be_billed=error.in_stream or status in (408, 504, 524) or not (status or unsent),
    )


def _message_of(error: exceptions.ModelAPIError) -> str:
    body = error.body
    body = body.get("error", body) if isinstance(body, dict) else body
    return str((body.get("message") if isinstance(body, dict) else body) or error.message)[:1000]
