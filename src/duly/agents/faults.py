"""Sorts a provider's errors by kind. pydantic-ai has read each provider's own codes and headers."""

from dataclasses import dataclass

from pydantic_ai import exceptions as kinds

from duly.agents import holds
from duly.agents.errors import ContextOverflow, ModelRefused, ModelUnavailable
from duly.agents.providers import Route
from duly.errors import DulyError
from duly.ledger.spend import Hold

# Overflows as llama.cpp and LM Studio word them, which pydantic-ai takes for any other refusal.
_OVERFLOWS = ("exceeds the available context size", "greater than the context length")


@dataclass
class Fault:
    """Why a call got no answer: a `hold` to wait out, or else an `error`."""

    hold: Hold | None = None
    error: DulyError | None = None
    may_be_billed: bool = False


def sort(error: kinds.ModelAPIError, route: Route) -> Fault:
    status, said = getattr(error, "status_code", None), _said(error)
    # A 403 is about one request or model, unless it is OpenRouter's word for a key's spending limit.
    no_quota = isinstance(error, kinds.ModelQuotaExceededError) or (
        status == 403 and "limit exceeded" in said.lower()
    )
    if isinstance(error, kinds.ModelRateLimitError) or (status == 402 and error.retry_after):
        return Fault(holds.rate_limit(route.model, error.retry_after))
    if no_quota or (isinstance(error, kinds.ModelAuthenticationError) and status != 403):
        cause = holds.NO_QUOTA if no_quota else holds.BAD_KEY
        return Fault(holds.pause(route.provider, cause, said, route.probe_every))
    too_large = status == 413 or any(words in said for words in _OVERFLOWS)
    if too_large or isinstance(error, kinds.ModelContextWindowExceededError):
        return Fault(
            error=ContextOverflow(
                f"The request is too large for {route.model}. Give it less at a time, as with "
                f"each(ask(...), batch=10), or choose a model with more context. It said: {said}"
            )
        )
    if isinstance(error, kinds.ModelRequestRejectedError):
        return Fault(error=ModelRefused(f"{route.model} refused the request: {said}"))
    if error.retry_after:  # overloaded, and it says for how long
        return Fault(holds.rate_limit(route.model, error.retry_after))
    unsent = getattr(error, "phase", None) in ("pool", "connect")
    at = f" at {route.base_url}" if route.base_url else ""
    return Fault(
        error=ModelUnavailable(f"{route.model}{at} gave no answer: {said}"),
        # After a gateway's timeout or a broken connection, the model may well have done the work.
        may_be_billed=status in (408, 504, 524) or (status is None and not unsent),
    )


def _said(error: kinds.ModelAPIError) -> str:
    body = error.body
    body = body.get("error", body) if isinstance(body, dict) else body
    return str((body.get("message") if isinstance(body, dict) else body) or error.message)[:1000]
