"""Decides what a provider's error means for a call: a cooldown, a retry, or a final failure."""

from dataclasses import dataclass

from pydantic_ai import exceptions

from duly.ai import cooldowns
from duly.ai.errors import ContextOverflow, ModelRefused, ModelUnavailable
from duly.ai.providers import Route
from duly.errors import DulyError
from duly.ledger.spend import Hold

# How llama.cpp and LM Studio report a context overflow, which pydantic-ai does not recognise.
_OVERFLOWS = ("exceeds the available context size", "greater than the context length")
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
    if isinstance(error, exceptions.ModelRateLimitError) or (status == 402 and error.retry_after):
        return Failure(cooldowns.rate_limit(route.model, error.retry_after))
    if no_quota or (isinstance(error, exceptions.ModelAuthenticationError) and status != 403):
        cause = cooldowns.NO_QUOTA if no_quota else cooldowns.BAD_KEY
        return Failure(cooldowns.pause(route.provider, cause, message, route.probe_every))
    too_large = status == 413 or any(words in message for words in _OVERFLOWS)
    if too_large or isinstance(error, exceptions.ModelContextWindowExceededError):
        return Failure(
            error=ContextOverflow(
                f"The request is too large for {route.model}. Give it less at a time, as with "
                f"each(ask(...), batch=10), or choose a model with more context. It said: {message}"
            )
        )
    if isinstance(error, exceptions.ModelRequestRejectedError):
        return Failure(error=ModelRefused(f"{route.model} refused the request: {message}"))
    if error.retry_after:  # overloaded, and it says for how long
        return Failure(cooldowns.rate_limit(route.model, error.retry_after))
    unsent = getattr(error, "phase", None) in ("pool", "connect")
    at = f" at {route.base_url}" if route.base_url else ""
    return Failure(
        error=ModelUnavailable(f"{route.model}{at} gave no answer: {message}"),
        # After a gateway's timeout or a broken connection, the model may well have done the work.
        may_be_billed=status in (408, 504, 524) or (status is None and not unsent),
    )


def _message_of(error: exceptions.ModelAPIError) -> str:
    body = error.body
    body = body.get("error", body) if isinstance(body, dict) else body
    return str((body.get("message") if isinstance(body, dict) else body) or error.message)[:1000]
