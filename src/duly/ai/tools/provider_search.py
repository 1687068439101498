"""A search by the model's own provider, as a call apart from the conversation.

As a tool call it is one checkpoint, with a reservation of its own. The pages that the provider
reads also stay out of the conversation, where they would be paid for again at every turn.
"""

import re
from dataclasses import replace

from pydantic_ai.exceptions import UserError
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelRequest
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.native_tools import WebSearchTool

from duly.ai.clients import client
from duly.ai.errors import ModelRefused, SearchRefused
from duly.ai.fallbacks import TierModel
from duly.ai.preparation import PreparedPrompt
from duly.ai.providers import routes

_TASK = (
    "Search the web once, and report briefly what the best results say, with their dates. Query: "
)
_MAX_SEARCHES, _MAX_SOURCES = 2, 12
_CAN_LIMIT_SEARCHES = {"anthropic", "openrouter"}
_SOURCE = re.compile(r'"ur[li]":"(https?://[^"\\]+)"')  # each provider cites in a form of its own


async def search(prepared: PreparedPrompt, query: str) -> str:
    assert prepared.tier
    settings, prompt = prepared.settings, prepared.prompt.model_copy(update={"deferred": False})
    try:
        able = routes(list(filter(settings.can_search, prepared.tier.models)), settings)
        limited = all(route.api in _CAN_LIMIT_SEARCHES for route in able)
        tool = WebSearchTool(max_uses=_MAX_SEARCHES if limited else None)
        apart = replace(prepared, prompt=prompt, instructions="")
        response = await TierModel(await client(able[0]), able, apart, None).request(
            [ModelRequest.user_text_prompt(_TASK + query)],
            None,
            ModelRequestParameters(native_tools=[tool]),
        )
    except (ModelRefused, UserError) as error:
        raise SearchRefused(
            f"The provider's own search failed: {error} An engine such as [search.brave] in "
            "policies/ would take its place."
        ) from None
    cited = _SOURCE.findall(ModelMessagesTypeAdapter.dump_json([response]).decode())
    sources = list(dict.fromkeys(cited))[:_MAX_SOURCES]
    return "\n".join([response.text or "", *(["", "Sources:", *sources] if sources else [])])
