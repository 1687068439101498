"""Tells `duly simulate` what a prompt would take and cost."""

from duly import extras
from duly.ai.errors import ModelUnavailable
from duly.ai.prompts import Prompt, instructions, tier_of
from duly.ai.settings import PROMPT_ARGUMENT, AiSettings
from duly.config.snapshot import Snapshot
from duly.graph import Node
from duly.graph.step_policy import DEFAULT_TIME_LIMIT
from duly.simulate.extensions import PaidCall

_SECONDS, _DATA_TOKENS, _REPLY_TOKENS = 30, 4000, 1000


def estimate(node: Node, config: Snapshot) -> PaidCall | None:
    if PROMPT_ARGUMENT not in node.kwargs:
        return None
    prompt = Prompt.model_validate(node.kwargs[PROMPT_ARGUMENT])
    tier = tier_of(prompt, settings := config.settings.of(AiSettings))

    def price() -> float | None:
        if not tier or not extras.is_installed("ai"):
            return None
        from duly.ai import prices

        tokens_in = len(instructions(prompt, config.root)) // 4 + _DATA_TOKENS
        tokens_out = min(_REPLY_TOKENS, tier.max_tokens or _REPLY_TOKENS)
        usual = prices.of_tokens(tier.model, tokens_in, tokens_out, settings)
        return usual and usual * (prices.BATCH_SHARE if prompt.deferred else 1)

    limit = None if prompt.timeout else (tier and tier.timeout) or DEFAULT_TIME_LIMIT
    return PaidCall(tier.model if tier else node.name, _SECONDS, price, limit, ModelUnavailable)


ESTIMATORS = [estimate]
